"""The engine's one owner: it knows whether vLLM is awake and which weights it holds, and it clears every cache."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from swift_rl.cluster.world import join_process_group
from swift_rl.config import GuardConfig, ModelConfig, SamplingConfig, TemplateConfig, VllmConfig
from swift_rl.config.inputs import Dtype
from swift_rl.data import ChatTemplate
from swift_rl.data.moonshot import has_moonshot_tokenizer
from swift_rl.data.tokenizer import corrected_tokenizer_files
from swift_rl.errors import UsageError
from swift_rl.hub import resolve_model
from swift_rl.models import WeightStream, copy_model_files
from swift_rl.records import Completion, Floats, Likeliest, TokenIds
from swift_rl.rollout import speculation
from swift_rl.rollout.follow_ups import Admission, FollowUps
from swift_rl.rollout.generation import EngineError, Generation, Request, StopRules
from swift_rl.rollout.repetition import LoopDetector
from swift_rl.rollout.vllm.arguments import engine_arguments, speculates, without_speculation
from swift_rl.rollout.vllm.core import Scoring, VllmCore
from swift_rl.rollout.vllm.media import MediaCachesDisagree
from swift_rl.rollout.vllm.models import is_hybrid

logger = logging.getLogger(__name__)

_ONE_GREEDY_TOKEN = SamplingConfig(max_completion_length=1, temperature=0.0)


class IncompleteSync(EngineError):
    """A sync did not overwrite every tensor of the engine."""


class Engine:
    """vLLM in this process. Under torchrun, each run of `vllm_tensor_parallel_size` ranks forms one engine, and those
    ranks must all make the same calls.

    With `load_weights=False` the weights on the disk are not used, and a `sync` must come first. `progress` is called
    whenever the engine gets somewhere. With a `policy_temperature`, log-probabilities are the ones that a trainer
    computes: the model's at that temperature, before penalties, top-k and top-p. With `keep_paused_kv_cache`, a
    `sync` to a higher version leaves the prefix cache to the requests that say which version they `began_under`.
    """

    has_cheap_seeds = True
    """A seed for each request costs no time."""

    def __init__(
        self,
        model: str | Path,
        config: VllmConfig | None = None,
        guard: GuardConfig | None = None,
        *,
        dtype: Dtype | None = None,
        seed: int = 0,
        load_weights: bool = True,
        kv_cache_bytes: int | None = None,
        template: ChatTemplate | None = None,
        progress: Callable[[], None] = lambda: None,
        policy_temperature: float | None = None,
        keep_paused_kv_cache: bool = False,
    ) -> None:
        config, self.guard, self._progress = config or VllmConfig(), guard or GuardConfig(), progress
        if policy_temperature is not None and not 0 < policy_temperature < math.inf:
            raise UsageError(f"policy_temperature must be a number above 0, not {policy_temperature}")
        model_dir = resolve_model(str(model), ModelConfig())
        self._template = template or ChatTemplate.load(model_dir, TemplateConfig())
        join_process_group()
        self.ranks = config.vllm_tensor_parallel_size
        self.replica = dist.get_rank() // self.ranks
        self.events: Counter[str] = Counter()
        """How often each guard has acted."""
        dtype = dtype or ("bfloat16" if torch.cuda.is_available() else "float32")
        arguments = partial(
            engine_arguments,
            model_dir,
            dtype=dtype,
            seed=(seed + self.replica) % 2**32,
            kv_cache_memory_bytes=kv_cache_bytes,
        )
        if media := self._template.media:
            limits = {"video": 0} | (config.vllm_limit_mm_per_prompt or {})  # No memory is set aside for videos.
            arguments = partial(arguments, limit_mm_per_prompt=limits, **media.engine_options)
        # vLLM always loads a tokenizer, and uses it for the words around a picture.
        if (media or has_moonshot_tokenizer(model_dir)) and corrected_tokenizer_files(model_dir):
            self._tokenizer_folder = TemporaryDirectory(prefix="swift_rl-tokenizer-")
            copy_model_files(model_dir, Path(self._tokenizer_folder.name), dtype)
            arguments = partial(arguments, tokenizer=self._tokenizer_folder.name)
        if config.uses_fp8 and not torch.cuda.is_available():
            logger.info("note: --vllm_quantization, --vllm_kv_cache_dtype: not used: FP8 takes a GPU")
        if speculates(config) and not self._may_speculate(model_dir, arguments(config)):
            config = without_speculation(config)
        # No sync reaches a draft model, so its weights have to come from the disk.
        self._core = VllmCore(
            arguments(config, load_format="auto" if load_weights or speculates(config) else "dummy"),
            self._template.unusable_token_ids if self.guard.ban_unusable_tokens else lambda vocab_size: (),
            decode_burst=config.vllm_decode_burst,
            fused_decoding=config.vllm_fused_decoding,
            policy_temperature=policy_temperature,
        )
        self.context_length = self._core.context_length
        self.stop_token_ids: Collection[int] = self._template.stop_token_ids(self.guard.stop_on_template_tokens)
        self.banned_token_ids = self._core.banned_token_ids
        """Never sampled. Whoever compares log-probabilities with the engine's must leave them out too."""
        self._loops = LoopDetector(lambda token: self._template.text_of([token]), self.guard.repetition_min_tokens)
        self._batch_numbers, self._generating, self._keeps_kv_cache = count(), False, keep_paused_kv_cache
        self._seeds = np.random.default_rng([seed % 2**32, self.replica])
        self.state: Literal["awake", "half awake", "asleep"] = "awake"
        self.weights_version = 0 if load_weights else None

    @property
    def weights_version(self) -> int | None:
        """What the last `sync` called its weights; None while the engine has none."""
        return self._core.weights.version

    @weights_version.setter
    def weights_version(self, version: int | None) -> None:
        self._core.weights.version = version

    def generate(
        self,
        requests: Sequence[Request],
        sampling: SamplingConfig | None = None,
        *,
        weights_version: int | None = None,
        on_finished: Callable[[int, Completion], None] = lambda index, completion: None,
        cancelled: Callable[[], bool] = lambda: False,
        follow_ups: FollowUps | None = None,
    ) -> list[Completion]:
        """A completion for each request, in order. `on_finished` hears of each as soon as it is complete.

        Refuses to run on other weights than `weights_version`, if that is given. At the rollout timeout, or once
        `cancelled`, unfinished completions are returned as they are. `follow_ups` adds requests to the running batch.
        """
        sampling = sampling or SamplingConfig()
        self._check(requests, 0)
        done = self._run(self._seeded(requests), sampling, weights_version, on_finished, cancelled, follow_ups)
        return [done.completions[index] for index in range(len(requests))]

    def score(self, sequences: Sequence[Sequence[int] | TokenIds]) -> list[Floats]:
        """For each sequence, the model's own log-probability of every token but the first, given those before it."""
        self._check_idle()
        with self._core.tempering.lifted():
            done = self._run([Request(token_ids) for token_ids in sequences], _ONE_GREEDY_TOKEN, scoring=Scoring())
        scores = [done.prompt_logprobs.get(index, np.empty(0, np.float32)) for index in range(len(sequences))]
        for index, (sequence, values) in enumerate(zip(sequences, scores, strict=True)):
            if len(values) != len(sequence) - 1:
                cause = (
                    "--rollout_timeout ran out" if done.completions[index].finish_reason == "timeout" else "vLLM erred"
                )
                raise EngineError(f"Sequence {index} has {len(sequence)} tokens but got {len(values)} scores: {cause}")
        return scores

    def likeliest(self, requests: Sequence[Request], count: int, temperature: float) -> list[Likeliest]:
        """After each token of a prompt but the last: the `count` likeliest, or with 0 the one that follows. The engine
        needs a `policy_temperature` already."""
        self._check(requests, 0)
        self._core.tempering.set(temperature)
        done = self._run(requests, _ONE_GREEDY_TOKEN, scoring=Scoring(likeliest=count))
        columns = slice(1, None) if count else slice(1)
        tables = (done.likeliest[index] for index in range(len(requests)))
        return [Likeliest(token_ids[:, columns], logprobs[:, columns]) for token_ids, logprobs in tables]

    def sleep(self, level: int) -> None:
        """Level 1 frees the KV cache and moves the weights to the host; 2 frees both; 0 does nothing."""
        if level not in (0, 1, 2):
            raise UsageError(f"The sleep level must be 0, 1 or 2, not {level}")
        if level == 0 or self.state == "asleep":
            return
        if not self._core.can_sleep:
            raise UsageError("This engine was built with sleep_level 0, so it cannot sleep")
        self._wake_to("awake")  # vLLM ignores a request to sleep while it is half awake.
        if level == 2:
            self.weights_version = None
        self._core.sleep(level)
        self.state = "asleep"

    def sync(self, weights: WeightStream, version: int = 0, *, prove: bool | None = None) -> None:
        """Takes a whole model's tensors under their Hugging Face names, waking only the weights' memory for it.

        Raises unless they overwrite every tensor of the engine. `prove` overrules `guard.verify_weights` on that.
        """
        prove = self.guard.verify_weights if prove is None else prove
        self._wake_to("half awake")
        earlier, self.weights_version = self.weights_version, None
        if prove:
            self._core.weights.poison()
        self._load(weights)
        if self._keeps_kv_cache and earlier is not None and earlier < version:
            self._core.clear_media_caches()
        else:
            self.clear_caches()
        if prove and (missed := self._core.weights.unwritten()):
            raise IncompleteSync(f"The weight sync left these tensors of the engine unwritten: {summarise(missed)}")
        self.weights_version = version

    def wake(self) -> None:
        """Takes back all memory. After level-2 sleep, `sync` comes first."""
        self._wake_to("awake")

    def differing_tensors(self, weights: WeightStream) -> list[str]:
        """Which of these tensors the engine does not hold. If any, it then needs a `sync`."""
        self._wake_to("half awake")
        names = self._core.weights.differing(weights, self._load)
        self.clear_caches()
        if names:
            self.weights_version = None
        return names

    def clear_caches(self) -> None:
        if not self._core.clear_caches():
            raise EngineError("vLLM could not clear its prefix cache, because requests still hold parts of it")

    def serve(self, guard: GuardConfig, stop_token_ids: Collection[int], policy_temperature: float) -> None:
        """Takes up another trainer's settings, and waits for its weights. It needs a `policy_temperature` already."""
        self.guard, self.stop_token_ids, self.weights_version = guard, stop_token_ids, None
        self._loops = LoopDetector(lambda token: self._template.text_of([token]), guard.repetition_min_tokens)
        self._core.tempering.set(policy_temperature)
        self.events.pop("mm_cache_retries", None)

    def from_all_ranks[T](self, value: T) -> list[T]:
        """The value of each of the engine's ranks."""
        return self._core.from_all_ranks(value)

    def _may_speculate(self, model_dir: Path, arguments: dict[str, Any]) -> bool:
        if not speculation.is_available():
            logger.info("note: --vllm_speculative_config: not used: vLLM speculates only on a GPU")
            return False
        if not (self.guard.probe_speculation and is_hybrid(model_dir)):
            return True
        logger.info("Probing speculative decoding, which can corrupt the state of a hybrid model")
        fault = speculation.probe(
            arguments, self.guard.watchdog_timeout or GuardConfig().watchdog_timeout, self._progress
        )
        if fault:
            logger.warning("Speculative decoding is off: %s. --probe_speculation false keeps it on regardless", fault)
            self.events["speculation_disabled"] += 1
        return fault is None

    def _check_idle(self) -> None:
        if self._generating:
            raise UsageError("The engine cannot be used from inside `on_finished`, since its batch is still running")

    def _wake_to(self, state: Literal["half awake", "awake"]) -> None:
        self._check_idle()
        if self.state == "asleep":
            self._core.wake("weights")
            self.state = "half awake"
        if self.state == "half awake" and state == "awake":
            self._core.wake("kv_cache")
            self.state = "awake"

    def _run(
        self,
        requests: Sequence[Request],
        sampling: SamplingConfig,
        weights_version: int | None = None,
        on_finished: Callable[[int, Completion], None] = lambda index, completion: None,
        cancelled: Callable[[], bool] = lambda: False,
        follow_ups: FollowUps | None = None,
        scoring: Scoring | None = None,
    ) -> Generation:
        self._check_idle()
        if self.state != "awake":
            raise EngineError(f"The engine is {self.state}: call wake() before using it")
        if self.weights_version is None:
            raise EngineError("The engine holds no weights: call sync() before using it")
        if weights_version not in (None, self.weights_version):
            raise EngineError(f"The engine holds version {self.weights_version} of the weights, not {weights_version}")
        deadline = time.monotonic() + (self.guard.rollout_timeout or math.inf)
        try:
            generation = self._submit(requests, sampling, scoring)
        except MediaCachesDisagree as error:
            if not self.guard.retry_mm_cache:
                raise
            logger.warning("vLLM's media caches disagreed (%s); trying again with empty ones", error)
            self.events["mm_cache_retries"] += 1
            generation = self._submit(requests, sampling, scoring)

        def add(more: Sequence[Request], first_index: int) -> None:
            self._check(more, first_index)
            with self._cleaning_up(generation):
                generation.add(self._seeded(more), first_index, sampling)

        admit = None
        if follow_ups:
            admission = Admission(follow_ups, generation, len(requests), on_finished, add, self._core.from_all_ranks)
            admit, on_finished = admission.admit, admission.on_finished
        self._generating = True
        try:
            generation.run(on_finished, self._progress, lambda: time.monotonic() > deadline or cancelled(), admit)
        finally:
            self._generating = False
            generation.close()
        return generation

    def _seeded(self, requests: Sequence[Request]) -> Sequence[Request]:
        """vLLM would draw from global generators, and ranks whose other code draws from them would part ways."""
        return [replace(r, seed=int(self._seeds.integers(2**63))) if r.seed is None else r for r in requests]

    def _check(self, requests: Sequence[Request], first_index: int) -> None:
        for index, request in enumerate(requests, first_index):
            if flaw := self._flaw(request):
                raise UsageError(f"The engine rejected request {index}: {flaw}")

    def _flaw(self, request: Request) -> str | None:
        """What vLLM would accept, and then ignore or die of in the middle of a step."""
        if not isinstance(request, Request):
            return f"it is a {type(request).__name__}, not a Request"
        for kind, items in (request.media or {}).items():
            places = np.count_nonzero(np.asarray(request.token_ids) == self._core.placeholder_id(kind))
            if places > (given := len(items) if isinstance(items, list) else 1):
                return f"it has {places} placeholder tokens for {given} {kind}(s); give one each, which vLLM expands"
        if (embeds := request.prompt_embeds) is None:
            return None
        if not isinstance(embeds, Tensor):
            return f"prompt_embeds must be a torch.Tensor, not a {type(embeds).__name__}"
        width = self._core.embedding_width
        if embeds.ndim != 2 or embeds.shape[1] != width or not len(embeds):
            return f"prompt_embeds must have the shape [tokens, {width}], not {list(embeds.shape)}"
        if not embeds.is_floating_point() or not embeds.isfinite().all():
            return "prompt_embeds must hold finite floating-point numbers"
        return "media need token_ids, not prompt_embeds" if request.media else None

    def _submit(self, requests: Sequence[Request], sampling: SamplingConfig, scoring: Scoring | None) -> Generation:
        loops = self._loops if self.guard.stop_repetition else None
        rules = StopRules(self.stop_token_ids, loops, self._template.text_of)
        version = self.weights_version if self._keeps_kv_cache else None
        generation = Generation(self._core, str(next(self._batch_numbers)), rules, scoring, version)
        with self._cleaning_up(generation):
            generation.add(requests, 0, sampling, head_start=True)
        return generation

    @contextmanager
    def _cleaning_up(self, generation: Generation) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # The sender has noted the rejected request's media as delivered, but the receiver never got them.
            generation.close()
            self.clear_caches()
            raise

    def _load(self, weights: WeightStream) -> None:
        """vLLM's loaders rarely say which tensor they choked on."""
        in_hand, all_sent = None, False

        def stream() -> WeightStream:
            nonlocal in_hand, all_sent
            for name, tensor in weights:
                self._progress()
                in_hand = f"{name} of shape {list(tensor.shape)}"
                yield name, tensor
                in_hand = None
            all_sent = True

        try:
            self._core.weights.load(stream())
        except (AssertionError, KeyError, RuntimeError, ValueError) as error:
            self.weights_version = None
            if all_sent:
                raise IncompleteSync(f"vLLM could not finish the weight sync: {error}") from error
            if in_hand is None:
                raise
            raise EngineError(f"The engine cannot load {in_hand}: {error!r}") from error


def summarise(names: Sequence[str], shown: int = 8) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
