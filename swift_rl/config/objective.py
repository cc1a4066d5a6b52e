"""The flags of batches, rewards and the loss."""

# ruff: noqa: RUF009  (`option` returns a dataclass field)

from dataclasses import dataclass
from typing import Literal, get_args

from swift_rl.config.options import DERIVED, Section, option
from swift_rl.config.reward_models import settle_plugins
from swift_rl.errors import UsageError

type LossType = Literal[
    "grpo",
    "bnpo",
    "dr_grpo",
    "dapo",
    "cispo",
    "sapo",
    "fipo",
    "real",
    "sigmoid",
    "hinge",
    "ipo",
    "kto",
    "apo_zero_unpaired",
]
_ALL = get_args(LossType.__value__)
LOSS_TYPES = {"grpo": _ALL[:8], "dpo": _ALL[8:11], "kto": _ALL[11:]}
"""By --rlhf_type, its default first."""
type RolloutCorrection = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]


@dataclass(frozen=True, kw_only=True)
class BatchConfig(Section):
    """Batch sizes and run length"""

    global_batch_size: int = option(16, "Completions, or a dataset's rows, in one optimizer step over all ranks.", ge=1)
    micro_batch_size: int = option(
        1, "Only takes part in the batch checks: passes are packed by tokens, see --max_tokens_per_pack.", ge=1
    )
    num_generations: int = option(8, "Completions for each prompt. Training without a teacher needs 2 or more.", ge=1)
    num_generations_eval: int = option(
        DERIVED, "Completions for each validation prompt.", ge=1, follows="num_generations"
    )
    steps_per_generation: int = option(DERIVED, "Optimizer steps that one rollout feeds.", ge=1, shown="1")
    generation_batch_size: int = option(
        DERIVED,
        "Completions in one rollout: another way to give --steps_per_generation.",
        ge=1,
        shown="--global_batch_size x --steps_per_generation",
    )
    num_train_epochs: int | None = option(
        None, "Passes over the dataset.", alias="max_epochs", ge=1, shown="1, unless --train_iters is given"
    )
    train_iters: int | None = option(
        None, "Optimizer steps. With --num_train_epochs too, the run ends at whichever comes first.", ge=1
    )

    def _resolve(self) -> None:
        if self.steps_per_generation is DERIVED:
            rollout = self.global_batch_size if self.generation_batch_size is DERIVED else self.generation_batch_size
            self._set("steps_per_generation", max(1, rollout // self.global_batch_size))
        if self.generation_batch_size is DERIVED:
            self._set("generation_batch_size", self.global_batch_size * self.steps_per_generation)

    @property
    def prompts_per_rollout(self) -> int:
        return self.generation_batch_size // self.num_generations

    def total_steps(self, rows: int) -> int:
        """Optimizer steps in a run over `rows` training prompts."""
        if self.train_iters and not self.num_train_epochs:
            return self.train_iters
        steps = max(1, rows * self.num_generations * (self.num_train_epochs or 1) // self.global_batch_size)
        return min(steps, self.train_iters or steps)


@dataclass(frozen=True, kw_only=True)
class GrpoConfig(Section):
    """Advantages and loss"""

    loss_type: LossType = option(
        "grpo",
        "The policy loss, and how its tokens are averaged. dpo takes sigmoid, hinge or ipo; kto the last two.",
        shown="grpo, sigmoid or kto",
    )
    beta: float = option(
        0.04,
        "Weight of the KL term; at 0 no reference model is loaded. Under dpo and kto it scales the log-ratios, and "
        "under gkd it goes from the forward KL at 0 to the reverse KL at 1.",
        ge=0,
        shown="0.04, but 0.1 for dpo and kto, and 0.5 for gkd",
    )
    epsilon: float = option(0.2, "The probability ratio is clipped at 1 minus this.", ge=0)
    epsilon_high: float = option(
        DERIVED, "The ratio is clipped at 1 plus this; under cispo, at this itself.", ge=0, follows="epsilon"
    )
    delta: float | None = option(None, "Ceiling on the ratio in the term that is otherwise unclipped.", gt=0)
    importance_sampling_level: Literal["token", "sequence", "sequence_token"] = option(
        "token", "One ratio for each token, one for each completion (GSPO), or the latter with token gradients."
    )
    advantage_estimator: Literal["grpo", "rloo", "reinforce_plus_plus"] = option(
        "grpo", "How a reward is compared with the others of its group."
    )
    scale_rewards: Literal["group", "batch", "none", "gdpo"] = option(
        "group", "Whose standard deviation divides the advantages; gdpo scales each reward function on its own."
    )
    kl_in_reward: bool = option(False, "Charge the KL term to the reward instead of the loss.")
    overlong_filter: bool = option(False, "Truncated completions carry no loss.")
    dynamic_sample: bool = option(False, "Draw new prompts in place of groups whose rewards are all equal.")
    max_resample_times: int = option(3, "Most extra rollouts that --dynamic_sample draws for one batch.", ge=0)
    skip_solved_prompts: bool = option(False, "Draw a prompt less often while its groups' rewards are all equal.")
    top_entropy_quantile: float = option(
        1.0, "Share of the tokens, the most uncertain first, that carry the policy loss.", gt=0, le=1
    )
    tau_pos: float = option(1.0, "sapo: steepness of the gate where the advantage is positive.", gt=0)
    tau_neg: float = option(1.05, "sapo: steepness of the gate elsewhere.", gt=0)
    real_tau: float = option(0.5, "real: temperature of a completion's score.", gt=0)
    fipo_decay_rate: float = option(32.0, "fipo: distance in tokens at which a later token counts half.", gt=0)
    fipo_clip_range: float = option(0.2, "fipo: how far a token's weight may stray from 1; 0 means freely.", ge=0)
    fipo_clip_high_only: bool = option(True, "fipo: weights never fall below 1.")
    fipo_safety_threshold: float = option(
        4.0, "fipo: past this ratio, a token with a negative advantage weighs between 0.8 and 1.", gt=0
    )
    rollout_importance_sampling_mode: RolloutCorrection | None = option(
        None,
        "Correct the loss for the difference between the engine's probabilities and the trainer's.",
        shown="token_truncate with FP8 rollouts or stale samples, otherwise none",
    )
    rollout_importance_sampling_threshold: float = option(2.0, "Where that correction truncates or masks.", gt=0)
    off_policy_sequence_mask_delta: float | None = option(
        None, "Mask a completion with a negative advantage once its mean log-probability has fallen by more than this."
    )

    def _resolve(self) -> None:
        if self.loss_type == "real":
            self._set("scale_rewards", "none")
        if self.scale_rewards == "gdpo":
            self._set("kl_in_reward", False)

    @property
    def kl_term(self) -> Literal["loss", "reward"] | None:
        """What the divergence from the reference model is charged to. None if no reference is needed."""
        return None if not self.beta else "reward" if self.kl_in_reward else "loss"


@dataclass(frozen=True, kw_only=True)
class RewardConfig(Section):
    """Rewards"""

    reward_funcs: tuple[str, ...] = option((), "Reward functions, built in or from a plugin.")
    reward_model: tuple[str, ...] = option((), "Reward models: folders, hub ids, or a judge's OpenAI-compatible URL.")
    reward_model_plugin: tuple[str, ...] = option(
        (), "How each reward model scores: `default`, `genrm` or a plugin's name.", shown="default, but genrm for a URL"
    )
    reward_model_max_length: int | None = option(
        None, "Most tokens that a local reward model reads of one input.", ge=2, shown="its context"
    )
    reward_weights: tuple[float, ...] = option((), "Weight of each function, then of each model.", shown="1 each")
    external_plugins: tuple[str, ...] = option(
        (), "Python files that register rewards, schedulers, environments and tools.", alias="custom_register_path"
    )
    reward_timeout: float = option(600.0, "Seconds that one call of a reward function may take; 0 means any.", ge=0)
    repetition_reward: float | None = option(None, "Fixed total reward for a completion that was stopped in a loop.")
    cosine_min_len_value_wrong: float = option(-0.5, "cosine: score of the shortest wrong answer.")
    cosine_max_len_value_wrong: float = option(0.0, "cosine: score of the longest wrong answer.")
    cosine_min_len_value_correct: float = option(1.0, "cosine: score of the shortest correct answer.")
    cosine_max_len_value_correct: float = option(0.5, "cosine: score of the longest correct answer.")
    cosine_max_len: int = option(512, "cosine: tokens in the longest answer.", ge=1, follows="max_completion_length")
    repetition_n_grams: int = option(3, "repetition: words in each phrase that is counted.", ge=1)
    repetition_max_penalty: float = option(-1.0, "repetition: score of a text that is nothing but repeats.", le=0)
    soft_max_length: int = option(
        512, "soft_overlong: the length that scores -1.", ge=1, follows="max_completion_length"
    )
    soft_cache_length: int | None = option(
        None, "soft_overlong: how many tokens before --soft_max_length the penalty begins.", ge=1
    )

    def _resolve(self) -> None:
        self._set("reward_model_plugin", settle_plugins(self.reward_model, self.reward_model_plugin))
        count = len(self.reward_funcs) + len(self.reward_model)
        if not self.reward_weights:
            self._set("reward_weights", (1.0,) * count)
        if len(self.reward_weights) != count:
            raise UsageError(
                f"--reward_weights needs one weight for each of --reward_funcs and --reward_model: "
                f"got {len(self.reward_weights)} for {count}"
            )
