"""One batch of requests from start to end: the loop that steps the engine and decides when each completion is over."""

import sys
from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, cast

import numpy as np
from torch import Tensor

from swift_rl.config import SamplingConfig
from swift_rl.errors import SwiftRLError, UsageError
from swift_rl.media import Item, text_positions
from swift_rl.records import NOT_BEGUN, Completion, FinishReason, Floats, Likeliest, Prompt, TokenIds
from swift_rl.rollout.repetition import FIRST_CHECK, LoopDetector
from swift_rl.rollout.vllm.core import Output, Scoring, VllmCore
from swift_rl.rollout.vllm.routes import RouteLog

_STEPS_BETWEEN_DEADLINE_CHECKS = 4
_MOST_IDLE_STEPS = 100


class EngineError(SwiftRLError, RuntimeError):
    """The engine cannot give a right answer in the state that it is in."""


@dataclass(frozen=True, eq=False)
class Request:
    """One completion to sample, from either `token_ids` or `prompt_embeds`."""

    token_ids: Sequence[int] | TokenIds | None = None
    prompt_embeds: Tensor | None = None
    """[tokens, hidden size]. The engine must have been built with `enable_prompt_embeds`."""
    media: dict[str, Any] | None = None
    """vLLM's `multi_modal_data`, such as `{"image": [picture]}`, for the placeholders among `token_ids`."""
    seed: int | None = None
    logprobs: bool = False
    """Whether to return each sampled token's log-probability, after temperature, penalties, top-k and top-p."""
    sampling: SamplingConfig | None = None
    """In place of the batch's."""
    expanded_ids: TokenIds | None = None
    """What `token_ids` must become when the engine expands their placeholders."""
    positions: np.ndarray | None = None
    """[tokens, 3]: the M-RoPE positions of the expanded ids, in place of vLLM's own."""
    items: tuple[Item, ...] = field(default=(), kw_only=True)
    """The files behind `media`, which are what travels to a server."""
    resumed: Completion | None = field(default=None, kw_only=True)
    """An earlier answer that a timeout cut. The completion begins with its tokens, and keeps their
    log-probabilities and routes."""
    began_under: int | None = field(default=None, kw_only=True)
    """The version of the weights that wrote the first `resumed` token, whose KV cache an engine may have kept."""
    engine: int | None = field(default=None, kw_only=True)
    """Which of a generator's engines must take it, if that matters."""

    @classmethod
    def of(cls, prompt: Prompt) -> "Request":
        if not (media := prompt.media):
            return cls(prompt.token_ids)
        return cls(
            media.unexpanded_ids,
            media=media.for_engine(),
            expanded_ids=prompt.token_ids,
            positions=media.positions,
            items=media.items,
        )

    def continued(self, sampling: SamplingConfig) -> tuple["Request", SamplingConfig]:
        """As the engine must see it: with the resumed tokens at the end of the prompt."""
        if self.resumed is None or not len(tokens := self.resumed.token_ids):
            return self, sampling
        if self.token_ids is None or (self.logprobs and self.resumed.logprobs is None):
            raise ValueError("a resumed request needs token_ids, and the log-probabilities that it asks for")
        if (left := sampling.max_completion_length - len(tokens)) < 1:
            raise ValueError(f"its {len(tokens)} resumed tokens leave no room for more")
        longer = replace(self, token_ids=np.concatenate([self.token_ids, tokens]))
        if self.expanded_ids is not None:
            longer = replace(longer, expanded_ids=np.concatenate([self.expanded_ids, tokens]))
        if self.positions is not None:
            later = text_positions(len(tokens), int(self.positions.max()) + 1)
            longer = replace(longer, positions=np.concatenate([self.positions, later]))
        return longer, replace(sampling, max_completion_length=left)

    def as_vllm_prompt(self) -> dict[str, Any]:
        if (self.token_ids is None) == (self.prompt_embeds is None):
            raise ValueError("give either token_ids or prompt_embeds")
        if self.prompt_embeds is not None:
            return {"prompt_embeds": self.prompt_embeds.detach().cpu()}
        token_ids = np.asarray(self.token_ids)
        if token_ids.ndim != 1 or not len(token_ids) or token_ids.dtype.kind not in "iu" or token_ids.min() < 0:
            raise ValueError("token_ids must be a flat list of one or more ids, none of them negative")
        return {"prompt_token_ids": token_ids.tolist()} | ({"multi_modal_data": self.media} if self.media else {})


def _checked_seed(seed: object) -> int | None:
    if seed is None:
        return None
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**63:
        raise ValueError("a seed must be a whole number from 0 to 2**63 - 1")
    return int(seed)


@dataclass(frozen=True)
class StopRules:
    token_ids: Collection[int]
    loops: LoopDetector | None
    decode: Callable[[list[int]], str]


class _Running:
    """A request that is under way. `next_check` is the length at which it next needs a look."""

    __slots__ = ("index", "logprobs", "next_check", "next_loop_check", "resumed", "routes", "stop_words", "tokens")

    def __init__(self, index: int, request: Request, stop_words: Sequence[str], check_loops: bool) -> None:
        self.index, self.resumed = index, request.resumed or NOT_BEGUN
        self.tokens = array("i", self.resumed.token_ids.tolist())
        earlier = self.resumed.logprobs
        self.logprobs: list[float] | None = ([] if earlier is None else earlier.tolist()) if request.logprobs else None
        self.routes: RouteLog | None = None
        self.stop_words = stop_words
        self.next_loop_check = FIRST_CHECK if check_loops else sys.maxsize
        self.next_check = 1 if stop_words else self.next_loop_check


class Generation:
    """`completions` and, with a `scoring`, `prompt_logprobs` and `likeliest` go by the index of their request.

    The weights' `version` is needed if the prefix cache also holds what earlier ones wrote.
    """

    def __init__(
        self, core: VllmCore, name: str, rules: StopRules, scoring: Scoring | None = None, version: int | None = None
    ) -> None:
        self._core, self._name, self._rules, self._scoring, self._version = core, name, rules, scoring, version
        self._running: dict[str, _Running] = {}
        self._early_outputs: list[Output] = []
        self.completions: dict[int, Completion] = {}
        self.prompt_logprobs: dict[int, Floats] = {}
        self.likeliest: dict[int, Likeliest] = {}

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def add(
        self, requests: Sequence[Request], first_index: int, sampling: SamplingConfig, head_start: bool = False
    ) -> None:
        """With a `head_start`, the GPU takes its first step while the requests after that step's are prepared."""
        prepared: dict[tuple[int, ...], Any] = {}
        tokens = 0
        for index, request in enumerate(requests, first_index):
            if head_start and tokens >= self._core.tokens_per_step:
                self._early_outputs, head_start = self._core.step()[0], False
            request_id, own = f"{self._name}-{index}", request.sampling or sampling
            # The members of a group differ only in their seed, so their prompt is checked and processed once.
            shared = request.token_ids, request.prompt_embeds, request.media, request.resumed, own
            kind = (*map(id, shared), request.logprobs)
            try:
                seed = _checked_seed(request.seed)
                if kind not in prepared:
                    whole, rest = request.continued(own)
                    prepared[kind] = self._core.prepare(
                        whole.as_vllm_prompt(),
                        rest,
                        self._rules.token_ids,
                        whole.positions,
                        expanded_ids=whole.expanded_ids,
                        logprobs=request.logprobs,
                        scoring=self._scoring,
                    )
                    is_cached = self._version is not None and request.resumed is not None
                    tokens += 0 if is_cached else len(prepared[kind].prompt_token_ids or ())
            except ValueError as error:
                raise UsageError(f"The engine rejected request {index}: {error}") from error
            self._core.submit(request_id, prepared[kind], seed, self._cache_salt(request))
            check_loops = self._rules.loops is not None
            self._running[request_id] = _Running(index, request, own.stop_words, check_loops)

    def run(
        self,
        on_finished: Callable[[int, Completion], None],
        progress: Callable[[], None],
        is_over: Callable[[], bool],
        admit: Callable[[], bool] | None = None,
    ) -> None:
        """Steps the engine until every request has finished or `is_over`.

        `admit` is called between steps, may `add` requests, and says whether it may have more later.
        """
        running, steps, last_useful_step = self._running, 0, 0
        interval = 1 if self._core.bursts and not admit else _STEPS_BETWEEN_DEADLINE_CHECKS
        self._take(self._early_outputs, on_finished)
        while running or admit:
            if not running or (steps % interval == 0 and steps):
                if self._core.any_rank(is_over()):
                    self._take(self._core.land(), on_finished)
                    self._core.abort(list(running))
                    for request_id in list(running):
                        on_finished(*self._finish(request_id, "timeout"))
                    break
                if admit and not admit():
                    admit = None
                if not running:
                    progress()  # Whoever is being waited for has a time limit of their own.
                    continue
            steps += 1
            outputs, ran_model = self._core.step()
            if outputs or ran_model:
                progress()
                last_useful_step = steps
            elif self._core.is_paused or not self._core.is_busy:
                state = "is asleep or half awake" if self._core.is_paused else "has lost them"
                raise EngineError(f"{len(running)} requests are unfinished, but vLLM {state}")
            elif steps - last_useful_step > _MOST_IDLE_STEPS:
                raise EngineError("The KV cache is too small for the next request, which vLLM would never start")
            self._take(outputs, on_finished)

    def close(self) -> None:
        """Leaves nothing in the engine, so that its caches can be cleared."""
        self._core.abort(list(self._running))
        self._running.clear()
        while self._core.is_busy and not self._core.is_paused:
            self._core.step()

    def _cache_salt(self, request: Request) -> str | None:
        """Only requests that began under the same weights share blocks, so a new one never reads an older block."""
        if self._version is None:
            return None
        return str(self._version if request.began_under is None else min(request.began_under, self._version))

    def _take(self, outputs: list[Output], on_finished: Callable[[int, Completion], None]) -> None:
        for output in outputs:
            if (request := self._running.get(output.request_id)) is None:
                continue  # A token that was in flight when we ended its request.
            request.tokens.extend(output.token_ids)
            if request.logprobs is not None:
                request.logprobs += output.logprobs
            if output.routes is not None:
                request.routes = request.routes or RouteLog()
                request.routes.add(output.routes)
            if output.prompt_logprobs is not None:
                self.prompt_logprobs[request.index] = output.prompt_logprobs
            if output.likeliest is not None:
                self.likeliest[request.index] = output.likeliest
            if (output.finish_reason is not None or len(request.tokens) >= request.next_check) and (
                reason := self._reason_to_end(request, output)
            ):
                self._core.abort([] if output.finish_reason else [output.request_id])
                on_finished(*self._finish(output.request_id, reason))

    def _reason_to_end(self, request: _Running, output: Output) -> FinishReason | None:
        """Tokens may come several at a time. The completion still ends where it would have had they come singly."""
        if (reason := output.finish_reason) not in (None, "stop", "length"):
            raise EngineError(f"vLLM ended request {request.index} with the reason {reason!r}")
        if request.stop_words and self._cut_after_stop_word(request, len(output.token_ids)):
            reason = "stop"
        while self._rules.loops is not None and request.next_loop_check <= len(request.tokens) - (reason == "stop"):
            if (next_length := self._rules.loops.check(request.tokens[: request.next_loop_check])) is None:
                del request.tokens[request.next_loop_check :]
                return "repetition"
            request.next_loop_check = next_length
        request.next_check = 1 if request.stop_words else request.next_loop_check
        return cast(FinishReason | None, reason)

    def _cut_after_stop_word(self, request: _Running, new_tokens: int) -> bool:
        tokens = request.tokens
        reach = max(len(word.encode()) for word in request.stop_words) + 1  # A token has at least one byte.
        for end in range(len(tokens) - new_tokens + 1, len(tokens) + 1):
            tail = self._rules.decode(tokens[max(0, end - reach) : end].tolist())
            if any(word in tail for word in request.stop_words):
                del tokens[end:]
                return True
        return False

    def _finish(self, request_id: str, reason: FinishReason) -> tuple[int, Completion]:
        request = self._running.pop(request_id)
        tokens = np.array(request.tokens, np.int32)
        logprobs = None if request.logprobs is None else np.array(request.logprobs[: len(tokens)], np.float32)
        if logprobs is not None and len(logprobs) != len(tokens):
            raise EngineError(f"vLLM gave {len(logprobs)} log-probabilities for {len(tokens)} tokens")
        routes = request.resumed.routes
        if request.routes:  # The engine has routed the resumed tokens again, perhaps with other weights.
            earlier, routes = routes, request.routes.finish(len(tokens) - len(request.resumed.token_ids))
            if earlier is not None:
                routes[: len(earlier)] = earlier[: len(routes)]
        self.completions[request.index] = Completion(tokens, reason, logprobs, routes=routes)
        return request.index, self.completions[request.index]
