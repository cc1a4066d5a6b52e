"""Measures what merging an adapter into bfloat16 weights loses, for docs/lora.md. Takes a model's name.

It adds a random adapter of the default shape, and computes in float32 on a CPU. A row has the size of B's entries, the
share of weights that merging changes, the adapter's effect, and the gap that merging adds. The last two are mean
changes of a token's log-probability. Adam moves an entry of B by up to about --lr in a step.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

RANK, SCALE, TOKENS = 8, 4, 256

torch.set_grad_enabled(False)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16).float()
text = (Path(__file__).parents[1] / "LICENSE").read_text()
tokens = AutoTokenizer.from_pretrained(sys.argv[1])(" ".join(text.split()), return_tensors="pt").input_ids[:, :TOKENS]
weights = {name: weight for name, weight in model.named_parameters() if name.endswith("_proj.weight")}


def logprobs(replaced: dict[str, torch.Tensor]) -> torch.Tensor:
    logits = torch.func.functional_call(model, replaced, (tokens,)).logits[0, :-1].float()
    return logits.log_softmax(-1).gather(1, tokens[0, 1:, None])


base = logprobs({})
for size in (1e-5, 1e-4, 1e-3):
    torch.manual_seed(0)
    exact = {}
    for name, weight in weights.items():
        outputs, inputs = weight.shape
        down = torch.empty(RANK, inputs).uniform_(-1, 1) * inputs**-0.5
        exact[name] = weight + SCALE * size * torch.randn(outputs, RANK).sign() @ down
    rounded = {name: weight.bfloat16().float() for name, weight in exact.items()}
    changed = sum((rounded[name] != weights[name]).sum() for name in weights) / sum(map(torch.numel, weights.values()))
    trainer = logprobs(exact)
    effect, gap = (trainer - base).abs().mean(), (trainer - logprobs(rounded)).abs().mean()
    print(f"| {size:.0e} | {changed:.1%} | {effect:.4f} | {gap:.4f} |")
halved = logprobs({name: weight.bfloat16() for name, weight in model.named_parameters()})
print(f"bfloat16 arithmetic alone: {(halved - base).abs().mean():.4f}")
