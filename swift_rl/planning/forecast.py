"""A job's memory plan and estimate, as a function of its flags: `replace` gives those of any other flags."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from swift_rl.backends.layout import other_communicators, teacher_layout, trainer_groups
from swift_rl.config import Config
from swift_rl.models import CausalModel, Model
from swift_rl.models.lora_start import LoraStart
from swift_rl.planning.causal_footprint import causal_footprint
from swift_rl.planning.footprint import GIB, GRAPH_SIZE_STEP, Footprint, engine_sequences
from swift_rl.planning.memory import Estimate, Gpu, MemoryPlan, estimate_memory, plan_memory

_FREE_SHARE = 0.975
"""What the driver and a process's CUDA context leave of a card: about 78 GiB of an "80 GB" one."""
_COMMUNICATOR_BYTES = 3 * GIB // 4
"""The middle of what others report. It depends on the links between the cards."""


def gpu_of_size(gigabytes: float) -> Gpu:
    """Cards are sold by a figure that is close to their GiB."""
    return Gpu(free=int(gigabytes * GIB * _FREE_SHARE), total=int(gigabytes * GIB))


def context_length(config: Config, architecture: Model, prompt_bound: int | None = None) -> int:
    """`prompt_bound` is a length that no prompt of the data exceeds."""
    asked, most = config.vllm.vllm_max_model_len, architecture.context_length
    if not config.rolls_out:
        return min(most, config.template.max_length or most)
    cap = max(config.sampling.max_completion_length, config.eval_sampling.max_completion_length)
    room = config.conversation.most_tokens(cap) or most
    return min(most, asked or (config.template.max_length or prompt_bound or most) + room)


@dataclass(frozen=True)
class Forecast:
    config: Config
    architecture: Model
    lora: LoraStart | None
    element_bytes: int
    ranks: int
    gpu: Gpu | None
    """None on a CPU, which has a plan but no estimate."""
    first_lengths: tuple[int, ...]
    """Of the prompts by which the KV cache is sized."""
    more_lengths: tuple[int, ...] = ()
    """Of further prompts. They sharpen the estimate, and leave the plan as a run would make it."""
    reward_model_bytes: int = 0
    """What reward models take on a GPU while they score."""
    prompt_bound: int | None = None
    connected: int = 0
    """The communicators that had taken their memory when `gpu` was measured."""
    teacher: Model | None = None

    @property
    def context(self) -> int:
        return context_length(self.config, self.architecture, self.prompt_bound)

    @property
    def sequences(self) -> int:
        return engine_sequences(self.config, self.ranks)

    @property
    def longest_prompt(self) -> int:
        return max(self.first_lengths + self.more_lengths)

    @property
    def own_tokens(self) -> int:
        """What follows a prompt: a completion at its cap, or a long conversation."""
        if not self.config.rolls_out:
            return 0
        return min(self.config.conversation.likely_tokens(self.config.sampling.max_completion_length), self.context)

    @property
    def longest_sequence(self) -> int:
        return min(self.longest_prompt + self.own_tokens, self.context)

    @property
    def communicators(self) -> int:
        layout = self.config, self.architecture, self.ranks
        return len(trainer_groups(*layout)) + other_communicators(*layout)

    @cached_property
    def colocated_size(self) -> Footprint:
        return self._footprint(self.config, self.architecture, self.lora)

    @cached_property
    def size(self) -> Footprint:
        size, config = self.colocated_size, self.config
        if not config.colocates:
            copies = 2 if config.rolls_out else 1  # What goes to a server is copied into a bucket first.
            size = replace(size, in_transit=copies * size.in_transit)
            size = replace(size, engine_weights=0, engine_workspace=0, kv_per_token=0)
        if self.teacher:
            size = replace(size, **self._teacher_bytes(self.teacher))
        elif config.objective == "gkd" and not config.teacher.servers:  # The student's own weights teach.
            size = replace(size, teacher_outputs=self._teacher_bytes(self.architecture)["teacher_outputs"])
        nccl = (self.communicators - self.connected) * _COMMUNICATOR_BYTES
        return replace(size, reward_models=self.reward_model_bytes, communicators=nccl)

    def _footprint(self, config: Config, model: Model, lora: LoraStart | None) -> Footprint:
        if isinstance(model, CausalModel):
            return causal_footprint(config, model, self.element_bytes, self.ranks, self.context, lora)
        return Footprint.of(config, model, self.element_bytes, self.ranks, lora)

    def _teacher_bytes(self, teacher: Model) -> dict[str, Any]:
        config, parallel = self.config, self.config.parallel
        layout = parallel if isinstance(teacher, CausalModel) else teacher_layout(parallel, teacher)
        size = self._footprint(
            replace(config, parallel=layout, trainer=replace(config.trainer, deepspeed=None)), teacher, None
        )
        rows = teacher.config.vocab_size // parallel.tensor_model_parallel_size
        rows += config.batch.global_batch_size * parallel.ranks_per_replica // self.ranks * self.longest_sequence
        outputs = rows * teacher.config.hidden_size * self.element_bytes * (config.objective == "gkd")
        return {"teacher": size.weights - size.reference, "teacher_outputs": outputs}

    @cached_property
    def plan(self) -> MemoryPlan:
        config = self.config
        sharing = config.batch.num_generations if config.vllm.vllm_enable_prefix_caching else 1
        tokens = max(self.first_lengths) // sharing + self.own_tokens + 2 * GRAPH_SIZE_STEP
        # Stale samples take more seats but no more cache, since most of them are early in their completions.
        sequences = engine_sequences(config, self.ranks, rollouts=1)
        return plan_memory(
            config,
            self.size,
            device_bytes=self.gpu.free if self.gpu else None,
            total_bytes=self.gpu.total if self.gpu else None,
            rollout_tokens=sequences * (min(tokens, self.context) + self.size.state_tokens),
            context_length=self.context,
        )

    @cached_property
    def packs(self) -> tuple[int, int]:
        """The fewest and the most tokens in a pack. A sequence that exceeds the budget is a pack of its own."""
        config, batch = self.config, self.config.batch
        completions = batch.global_batch_size // (self.ranks // config.parallel.ranks_per_replica)
        prompts = -(-completions // batch.num_generations) if config.trainer.share_prompts else completions
        step = prompts * self.longest_prompt + completions * self.own_tokens
        if config.supervised.packing:
            step = completions * (config.supervised.packing_length or self.context)
        elif config.objective in ("dpo", "rm"):
            step *= 2
        return min(self.first_lengths + self.more_lengths), max(min(self.plan.pack.tokens, step), self.longest_sequence)

    @cached_property
    def estimate(self) -> Estimate:
        assert self.gpu is not None
        return estimate_memory(
            self.config, self.size, self.plan, self.gpu, packs=self.packs, context_length=self.context
        )

    @property
    def notes(self) -> list[str]:
        """On flags that do not pay, or cannot work."""
        return list(filter(None, [self.needless_savings, self._unkept_cache]))

    @property
    def _unkept_cache(self) -> str | None:
        flags, vllm = self.config.generation, self.config.vllm
        caches = vllm.vllm_engine_kwargs.get("enable_prefix_caching", vllm.vllm_enable_prefix_caching)
        reasons = {
            "nothing pauses without --max_staleness": not flags.max_staleness,
            "a server empties its KV cache with each update": flags.is_remote,
            "it needs vLLM's prefix cache": not caches,
            "the engine sleeps during training, unless --sleep_level is 0": self.plan.sleep_level,
        }
        reason = next((reason for reason, holds in reasons.items() if holds), None)
        return f"--keep_paused_kv_cache: not used: {reason}" if flags.keep_paused_kv_cache and reason else None

    @property
    def needless_savings(self) -> str | None:
        """A note on flags that spend time to save memory, if the job would fit as well without them."""
        if not (self.gpu and self.config.colocates):
            return None
        names = "sleep_level", "offload_model", "offload_optimizer"
        unset: dict[str, Any] = dict.fromkeys((*names, "vllm_gpu_memory_utilization"))
        free = replace(self, config=replace(self.config, vllm=replace(self.config.vllm, **unset)))
        needless = [name for name in names if getattr(self.plan, name) and not getattr(free.plan, name)]
        if not needless or free.estimate.shortfall or free.plan.recompute_above < free.packs[1]:
            return None
        flags = " ".join(f"--{name} {self.settings[name]}" for name in needless)
        share = " and --vllm_gpu_memory_utilization" * bool(self.config.vllm.vllm_gpu_memory_utilization)
        return f"{flags}: every step spends time on this, and by the estimate the job fits without it{share}"

    @property
    def settings(self) -> dict[str, str]:
        """The plan, as the flags that would ask for it."""
        plan = self.plan
        values = {
            "sleep_level": plan.sleep_level,
            "offload_model": plan.offload_model,
            "offload_optimizer": plan.offload_optimizer,
            "max_tokens_per_pack": plan.pack.tokens,
        }
        shown = list(values) if self.config.colocates else ["max_tokens_per_pack"]
        return {name: str(values[name]).lower() for name in shown}
