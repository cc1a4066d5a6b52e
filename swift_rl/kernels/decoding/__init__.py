"""A decoder layer's kernels for one new token of each request.

Such a step is hundreds of kernels of a few microseconds, so what counts is how many there are and how soon each gets
going. Each is launched while its predecessor still runs (`chain`). A product leaves its sum in parts, one for each
stretch of the inputs, and the next kernel adds them up.
"""

from swift_rl.kernels.decoding.attention import PagedCache, attend
from swift_rl.kernels.decoding.heads import HeadNorms, Rope, split_heads
from swift_rl.kernels.decoding.linear import gated_product, product_parts
from swift_rl.kernels.decoding.norm import add_and_norm
from swift_rl.kernels.decoding.sampling import draw, logprobs_of
from swift_rl.kernels.decoding.stretches import Stretches, cut

__all__ = [
    "HeadNorms",
    "PagedCache",
    "Rope",
    "Stretches",
    "add_and_norm",
    "attend",
    "cut",
    "draw",
    "gated_product",
    "logprobs_of",
    "product_parts",
    "split_heads",
]
