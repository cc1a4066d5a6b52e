"""The estimate against the peaks that were measured, and what it tells a run that does not fit."""

import logging
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from swift_rl.config import RewardConfig, parse_args
from swift_rl.dry_run.sizes import verdict
from swift_rl.errors import SwiftRLError, UsageError
from swift_rl.planning.footprint import GIB
from swift_rl.planning.forecast import gpu_of_size
from swift_rl.planning.remedies import find_remedies
from swift_rl.rewards import Scorer
from swift_rl.run.job import Job
from swift_rl.run.memory import out_of_memory_explained, plan_run
from tests.dry_run.forecasts import forecast
from tests.models.shapes import QWEN2_5_1_5B, QWEN2_5_3B, QWEN2_5_7B, QWEN3_30B_A3B, architecture_of

SMOLLM2 = QWEN2_5_1_5B | {"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
SMOLLM2 |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
SHAPES = {"135M": SMOLLM2, "1.5B": QWEN2_5_1_5B, "3B": QWEN2_5_3B, "7B": QWEN2_5_7B, "30B": QWEN3_30B_A3B}
WORKLOADS = {  # The model, the batch, the cap, the context, the prompts' range and the card.
    "ragged": ("1.5B", 256, 1024, 2048, (158, 350), 141),
    "sums": ("135M", 128, 64, 2048, (40, 40), 141),
    "long": ("1.5B", 256, 256, 2560, (2048, 2048), 141),
    "memory": ("3B", 16, 256, 8448, (7936, 7936), 76),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: architecture_of(tmp_path_factory.mktemp(name), shape) for name, shape in SHAPES.items()}


def benchmark(models, name, flags=""):
    model, batch, cap, context, prompts, gigabytes = WORKLOADS[name]
    flags += f" --beta 0 --global_batch_size {batch} --max_completion_length {cap} --vllm_max_model_len {context}"
    return forecast(models[model], flags, gigabytes=gigabytes, prompts=prompts)


@pytest.mark.parametrize(
    ("name", "flags", "level", "measured_gib"),
    [
        ("ragged", "", 0, 74),
        ("ragged", "--sleep_level 2", 2, 62),
        ("long", "", 0, 69),
        ("memory", "--share_prompts false", 2, 57),
        ("sums", "", 0, 8),
    ],
)
def test_the_peaks_that_an_h200_had_are_foreseen(models, name, flags, level, measured_gib):
    found = benchmark(models, name, flags)
    plan, peak = found.plan, found.estimate.highest_peak / GIB
    assert (plan.sleep_level, plan.offload_model, plan.offload_optimizer) == (level, False, False)
    assert measured_gib < peak < max(measured_gib + 4, 1.15 * measured_gib)


def test_each_phase_holds_what_the_turns_leave_there(models):
    def held(flags):
        phases = forecast(models["1.5B"], flags).estimate.phases
        names = ("weights", "gradients", "optimizer state", "engine weights", "KV cache")
        return ["".join(name[0] for name in names if items[name]) for items in phases.values()]

    assert held("--sleep_level 0") == ["wgoeK", "wgoeK", "wgoeK"]
    assert held("--sleep_level 2") == ["woeK", "woe", "wgo"]
    assert held("--sleep_level 1 --offload_model true --offload_optimizer true") == ["eK", "we", "wgo"]


def test_the_plan_makes_room_for_a_sync_with_both_copies_of_the_weights(models):
    flags = "--tensor_model_parallel_size 4 --sequence_parallel --expert_model_parallel_size 8 --beta 0"
    found = forecast(models["30B"], f"{flags} --offload_model true --max_length 512", ranks=8, gigabytes=114)
    assert found.plan.offload_optimizer and not found.estimate.shortfall
    rollout = found.estimate.peak("rollout")
    assert rollout + found.size.optimizer < found.estimate.available  # For the rollout alone, it could have stayed.


def test_a_large_rollout_leaves_a_margin_beside_the_cache(models):
    flags = "--beta 0 --global_batch_size 8192 --max_completion_length 16000"
    estimate = forecast(models["7B"], flags, ranks=8).estimate
    assert 2 * GIB < estimate.available - estimate.peak("rollout") < 5 * GIB


def test_stale_samples_get_more_seats_but_no_more_cache(models):
    flags = "--global_batch_size 256 --max_completion_length 1024 --max_staleness"
    fresh, stale = (forecast(models["1.5B"], f"{flags} {bound}") for bound in (0, 2))
    assert (fresh.sequences, stale.sequences) == (272, 400) and fresh.plan.kv_cache_bytes == stale.plan.kv_cache_bytes


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--max_staleness 0", "nothing pauses"),
        ("--async_generate --vllm_mode server --vllm_server_host a", "a server empties"),
        ("--async_generate --vllm_enable_prefix_caching false", "it needs vLLM's prefix cache"),
        ("--async_generate --vllm_engine_kwargs {enable_prefix_caching:false}", "it needs vLLM's prefix cache"),
        ("--async_generate --sleep_level 1", "the engine sleeps"),
        ("--async_generate", None),
    ],
)
def test_a_kv_cache_that_cannot_be_kept_is_noted(models, flags, reason):
    notes = " ".join(forecast(models["1.5B"], f"--keep_paused_kv_cache true {flags}").notes)
    assert f"--keep_paused_kv_cache: not used: {reason}" in notes if reason else not notes


def test_the_plan_makes_room_for_reward_models(models):
    small, large = (forecast(models["1.5B"], "--beta 0", reward_model_bytes=size * GIB) for size in (10, 48))
    assert (small.plan.sleep_level, large.plan.sleep_level) == (0, 2)
    assert large.estimate.phases["reward"]["reward models"] == 48 * GIB and not large.estimate.shortfall
    assert "reward needs" in forecast(models["1.5B"], "--beta 0", reward_model_bytes=60 * GIB).estimate.problems[0]


@pytest.mark.parametrize(
    ("model", "flags", "ranks", "cheapest"),
    [
        ("1.5B", "--vllm_gpu_memory_utilization 0.05", 1, "--vllm_gpu_memory_utilization none"),
        ("7B", "--use_distributed_optimizer false", 8, "--use_distributed_optimizer true"),
        ("7B", "--sleep_level 0 --beta 0", 4, "--sleep_level 2"),
        ("7B", "--beta 0", 1, "--optimizer_cpu_offload true"),
        ("1.5B", "--max_tokens_per_pack 1000000 --global_batch_size 2048", 1, "--max_tokens_per_pack none"),
    ],
)
def test_the_cheapest_remedy_comes_first(models, model, flags, ranks, cheapest):
    found = forecast(models[model], flags, ranks=ranks)
    assert found.estimate.shortfall
    assert str(find_remedies(found)[0]) == cheapest


def test_what_needs_more_gpus_and_what_nothing_helps(models):
    *_, last = find_remedies(forecast(models["30B"], "--beta 0 --global_batch_size 64", ranks=2))
    assert str(last).startswith("4 GPUs and --")
    assert find_remedies(forecast(models["30B"], gigabytes=2)) == []


FLAGS = [
    *("--beta 0", "--sleep_level 0", "--sleep_level 1", "--offload_model false", "--offload_optimizer false"),
    *("--vllm_gpu_memory_utilization 0.1", "--vllm_gpu_memory_utilization 0.95", "--bf16 false"),
    *("--max_completion_length 16000", "--max_tokens_per_pack 65536", "--tensor_model_parallel_size 2"),
    *("--pipeline_model_parallel_size 2", "--use_distributed_optimizer false", "--tuner_type lora"),
]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.sampled_from(["1.5B", "7B", "30B"]),
    st.lists(st.sampled_from(FLAGS), max_size=4).map(" ".join),
    st.sampled_from([2, 8]),
    st.sampled_from([16, 24, 80]),
)
def test_every_remedy_is_accepted_and_fits_as_typed(models, model, flags, ranks, gigabytes):
    flags += " --global_batch_size 256"
    try:
        found = forecast(models[model], flags, ranks=ranks, gigabytes=gigabytes)
    except UsageError:
        assume(False)
    assert bool(found.estimate.problems) == bool(found.estimate.shortfall)
    for remedy in find_remedies(found):
        typed = forecast(models[model], f"{flags} {remedy.flags}", ranks=remedy.forecast.ranks, gigabytes=gigabytes)
        assert typed.estimate == remedy.forecast.estimate
        assert found.estimate.shortfall and not typed.estimate.shortfall


def test_a_run_warns_at_the_start(models, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("swift_rl"), "propagate", True)
    found = forecast(models["7B"], "--beta 0 --gpu_memory_gb 141")
    inputs = SimpleNamespace(scorer=Scorer(RewardConfig(), {}, tokenizer=None))
    job = SimpleNamespace(**vars(found), dtype="bfloat16", inputs=inputs)
    job.forecast = lambda ranks, gpu: Job.forecast(job, ranks, gpu)
    world = SimpleNamespace(device=torch.device("cuda"), size=1, is_main=True, gather=lambda own: [own])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (170 * GIB, 180 * GIB))
    assert plan_run(job, world).gpu.free < 141 * GIB and not caplog.messages[1:]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (78 * GIB, 180 * GIB))
    plan_run(job, world)
    assert re.search(r"not fit: .*training needs 1\d\d.\d GiB of 78.0.*\n  --optimizer_cpu_offload true", caplog.text)


def explained(found, phase, error):
    with pytest.raises(SwiftRLError) as caught, out_of_memory_explained(found, 3, SimpleNamespace(phase_name=phase)):
        raise error
    assert str(caught.value).startswith(f"rank 3 ran out of GPU memory in phase '{phase}': ")
    return str(caught.value)


OUT_OF_MEMORY = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def test_running_out_of_memory_names_the_dry_runs_flags(models):
    found = forecast(models["7B"], "--beta 0")
    wrapped = SwiftRLError("The engine cannot load a tensor")
    wrapped.__cause__ = OUT_OF_MEMORY
    message = explained(found, "sync", wrapped)
    assert "Tried to allocate 2.00 GiB" in message
    assert re.findall(r"\n  (.*) \(", message) == [str(remedy) for remedy in find_remedies(found)]


@pytest.mark.parametrize(
    ("flags", "phase", "error", "first"),
    [
        ("", "train", OUT_OF_MEMORY, "--sleep_level 2"),
        ("--sleep_level 2", "train", RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), "--max_tokens_per_pack 8192"),
        ("--sleep_level 2", "rollout", OUT_OF_MEMORY, "--offload_optimizer true"),
        (
            "--vllm_gpu_memory_utilization 0.6",
            "starting the engine",
            ValueError("Free memory on device cuda:0 on startup is less than desired GPU memory utilization (0.6)."),
            "--vllm_gpu_memory_utilization none",
        ),
        (
            "--vllm_gpu_memory_utilization 0.04",
            "starting the engine",
            ValueError("No available memory for the cache blocks. Try increasing `gpu_memory_utilization`"),
            "--vllm_gpu_memory_utilization none",
        ),
    ],
)
def test_an_estimate_that_was_too_low_still_gets_flags_for_that_phase(models, flags, phase, error, first):
    found = benchmark(models, "ragged", flags)
    assert not found.estimate.shortfall
    assert re.search(r"\n  (.*) \(", explained(found, phase, error))[1] == first


@pytest.mark.parametrize("share", [0.03, 0.5, 0.8])
def test_a_share_that_vllm_finds_too_small_is_dropped_even_if_the_estimate_thinks_it_ample(models, share):
    found = benchmark(models, "sums", f"--vllm_gpu_memory_utilization {share}")
    assert not found.estimate.shortfall
    message = explained(found, "starting the engine", ValueError("No available memory for the cache blocks."))
    assert re.findall(r"\n  (.*) \(", message)[:1] == ["--vllm_gpu_memory_utilization none"]


def test_other_errors_pass(models):
    with pytest.raises(KeyError), out_of_memory_explained(forecast(models["7B"]), 0, None):
        raise KeyError("memory")


def test_vllm_still_words_its_memory_errors_as_we_expect():
    from importlib.metadata import distribution

    from swift_rl.run.memory import _OUT_OF_MEMORY

    files = (
        distribution("vllm").locate_file(f"vllm/v1/{name}.py") for name in ("worker/utils", "core/kv_cache_planning")
    )
    source = re.sub(r'"\s+f?"', "", "".join(file.read_text() for file in files)).lower()
    assert [sign for sign in _OUT_OF_MEMORY[2:] if sign not in source] == []


@pytest.mark.parametrize(
    ("name", "flags", "needless"),
    [
        ("ragged", "", None),
        ("ragged", "--sleep_level 2 --offload_optimizer true", "--sleep_level 2 --offload_optimizer true:"),
        ("ragged", "--sleep_level 1 --vllm_gpu_memory_utilization 0.7", "without it and --vllm_gpu_memory_utilization"),
        ("memory", "--sleep_level 2", None),
    ],
)
def test_memory_flags_that_only_cost_time_are_named(models, name, flags, needless):
    note = benchmark(models, name, flags).needless_savings
    assert needless in note if needless else note is None


def test_a_fit_within_the_estimate_s_error_says_so(models):
    verdicts = [verdict(forecast(models["7B"], ranks=8, gigabytes=size)) for size in range(70, 90)]
    kinds = ["tight" if "error" in heading else heading.partition(":")[0] for heading, _ in verdicts]
    assert list(dict.fromkeys(kinds)) == ["It does not fit", "tight", "It fits"] and kinds.count("tight") <= 2
    assert "leaves more room" in verdicts[kinds.index("tight")][1][0]


@pytest.mark.parametrize("flags", ["", "--sleep_level 2 --offload_optimizer true"])
def test_a_job_without_rollouts_has_no_phase_of_an_engine(models, flags):
    flags += " --tuner_type lora --expert_model_parallel_size 8 --max_length 2048"
    grpo = forecast(models["30B"], flags, ranks=8)
    sft = replace(grpo, config=parse_args(f"--rlhf_type sft --model m --dataset d {flags}".split()))
    assert list(sft.estimate.phases) == ["training", "saving"] and not sft.estimate.host
    assert sft.estimate.phases["saving"]["tensors in transit"] == grpo.estimate.phases["sync"]["tensors in transit"]
    for gigabytes in (12, 14, 16):
        assert not any("sleep" in str(remedy) for remedy in find_remedies(replace(sft, gpu=gpu_of_size(gigabytes))))
