"""The plain records that pass down one step: prompt -> completion -> sample."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from swift_rl.media import Media, text_positions

type TokenIds = NDArray[np.int32]
type Floats = NDArray[np.float32]
type Routes = NDArray[np.unsignedinteger]
"""[tokens, layers, visits]: the experts of every token of a prompt and its completion but the last, or of a
conversation's passages, one after the other."""
type FinishReason = Literal["stop", "length", "repetition", "timeout"]


@dataclass(frozen=True, eq=False)
class Prompt:
    """One dataset row, tokenised once for both the engine and the trainer."""

    id: str
    """Where the row came from, such as `train.jsonl:17`."""
    token_ids: TokenIds
    messages: list[dict[str, Any]] = field(default_factory=list)
    columns: dict[str, Any] = field(default_factory=dict)
    """The row's other columns, exactly as the file has them."""
    media: Media | None = None
    row: int | None = field(default=None, kw_only=True)
    """Its index among the rows that it was drawn from."""
    teacher_view: "Prompt | None" = field(default=None, kw_only=True)
    """What a teacher reads in its place."""

    @cached_property
    def digest(self) -> bytes:
        """The same for prompts that the model cannot tell apart, on whichever rank."""
        digest = blake2b(self.token_ids.tobytes(), digest_size=16)
        for item in self.media.items if self.media else ():
            digest.update(item.file)
            digest.update(repr(item.form).encode())
        return digest.digest()

    def spliced(self, length: int, added: TokenIds | None = None) -> "Prompt":
        """Its first `length` tokens, which hold all its media, and then the ids of some text. Without its row."""
        added = np.empty(0, np.int32) if added is None else added
        if media := self.media:
            short = media.unexpanded_ids[: len(media.unexpanded_ids) - (len(self.token_ids) - length)]
            places = text_positions(len(added), media.positions[:length].max() + 1)
            positions = np.concatenate([media.positions[:length], places])
            media = replace(media, unexpanded_ids=np.concatenate([short, added]), positions=positions)
        return Prompt(self.id, np.concatenate([self.token_ids[:length], added]), media=media)


@dataclass(frozen=True, eq=False)
class Passage:
    """Turns that extend each other: one sequence, exactly as the engine saw it."""

    prompt: Prompt | None
    """How it begins, if not with the sample's own prompt."""
    token_ids: TokenIds
    """What follows the prompt, up to the last predictor."""
    predictors: NDArray[np.int64]
    """The places, counted from the prompt's start, after which a token that carries loss was sampled."""


@dataclass(frozen=True, eq=False)
class Trajectory:
    """How a conversation went. Only its passages matter to an update."""

    passages: tuple[Passage, ...]
    """A new one begins where history was rewritten. Their predictors, in order, predict the completion's tokens."""
    id: str = ""
    messages: list[dict[str, Any]] = field(default_factory=list)
    replies: list[list[int]] = field(default_factory=list)
    """The ids that were sampled in each turn."""
    infos: dict[str, Any] = field(default_factory=dict)
    """The scheduler's `rollout_infos`."""
    events: dict[str, int] = field(default_factory=dict)
    """How often each guard acted."""


@dataclass(frozen=True, eq=False)
class Completion:
    """What the engine sampled for one request, or in all the turns of a conversation."""

    token_ids: TokenIds
    """The tokens that carry loss, with the stop token if one was sampled. A request has none only after a timeout."""
    finish_reason: FinishReason
    logprobs: Floats | None = None
    """The engine's log-probability of each token, if the request asked for them."""
    trajectory: Trajectory | None = None
    routes: Routes | None = field(default=None, kw_only=True)
    """The engine's, if it was built to report them."""

    @property
    def truncated(self) -> bool:
        return self.finish_reason != "stop"


NOT_BEGUN = Completion(np.empty(0, np.int32), "timeout", np.empty(0, np.float32))


@dataclass(frozen=True, eq=False)
class Group:
    """A prompt's completions, while they wait for a later rollout. One that ended by a timeout is only paused."""

    prompt: Prompt
    completions: tuple[Completion, ...]
    policy_versions: tuple[tuple[int, ...], ...]
    """For each completion."""
    began: int | None = None
    """The step whose rollout sampled its first token."""

    @classmethod
    def new(cls, prompt: Prompt, size: int) -> "Group":
        return cls(prompt, (NOT_BEGUN,) * size, ((),) * size)

    @property
    def is_whole(self) -> bool:
        return all(completion.finish_reason != "timeout" for completion in self.completions)


@dataclass(frozen=True, eq=False)
class TokenScores:
    """One model's view of a completion, a value per token.

    A reward model has its score in place of `logprobs`. A `Distillation` has its loss there, and in place of `entropy`
    the part of it that is cross-entropy.
    """

    logprobs: Floats
    entropy: Floats | None = None


class Likeliest(NamedTuple):
    """A teacher's likeliest tokens at each of a completion's places, as [tokens, k]."""

    token_ids: TokenIds
    logprobs: Floats


@dataclass(frozen=True)
class Distillation:
    """Asks a pass for each token's divergence from the teacher, plus some of its cross-entropy."""

    beta: float
    """0 is KL(teacher, student) and 1 the reverse. Between them lies the generalised Jensen-Shannon divergence."""
    top_k: int | None = None
    cross_entropy_weight: float = 0.0
    likeliest: Sequence[Likeliest] | None = None
    """For each sample of the pass, if the teacher is elsewhere."""
    views: Sequence["Sample"] | None = None
    """Each sample of the pass as the teacher reads it, if the rows give it prompts of its own."""


@dataclass(eq=False)
class Sample:
    """A completion and its prompt. Each phase of the step fills in its own fields."""

    prompt: Prompt
    completion: Completion
    text: str = ""
    """The completion without its stop token; for rewards and logs only."""
    rewards: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    """One value per reward function; NaN where it gave no score."""
    advantage: float = 0.0
    old_logprobs: Floats | None = None
    """The policy's, before this rollout's updates. None while the policy is still that one."""
    old_routes: Routes | None = field(default=None, kw_only=True)
    """Those that gave `old_logprobs`, under --router_replay_mode R2."""
    ref_logprobs: Floats | None = None
    policy_versions: tuple[int, ...] = field(default=(), kw_only=True)
    """Of the weights that wrote the completion, in order. A dataset's completion has none."""
    is_stale: bool = field(default=False, kw_only=True)
    """Whether its group began in an earlier rollout. Versions cannot say, since they may start again at a resume."""
    weights: Floats | None = field(default=None, kw_only=True)
    """Of the tokens of a dataset's completion."""
    teacher_view: "Sample | None" = field(default=None, kw_only=True)
    """The same completion after the teacher's own prompt."""
    teacher_tag: str = field(default="", kw_only=True)
    teacher_logprobs: Floats | None = field(default=None, kw_only=True)
    """Infinite where the teacher has nothing to add. A NaN is a broken teacher's, and is passed on."""
