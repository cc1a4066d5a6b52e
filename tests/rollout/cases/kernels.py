"""vLLM's own selectors on a pretended card. Needs a cold process, since vLLM settles on its platform once."""

# ruff: noqa: E402

import importlib
import json
import os
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from swift_rl.environment import configure_libraries

configure_libraries()
# With no device visible, vLLM uses Triton without asking for a driver. The cubins stand in for nvcc.
os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_HAS_FLASHINFER_CUBIN="1")
for extension in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"):
    sys.modules[f"vllm.{extension}"] = ModuleType(extension)  # The real ones link to the driver.

for query in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
    setattr(torch.ops._C, query, lambda _: True)

import vllm.platforms
from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability


class Card(NonNvmlCudaPlatform):
    capability = 90
    get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(*divmod(cls.capability, 10)))
    get_device_name = classmethod(lambda *_: "a pretended card")
    get_device_total_memory = classmethod(lambda *_: 80 * 2**30)
    is_integrated_gpu = classmethod(lambda *_: False)
    is_pin_memory_available = classmethod(lambda _: False)
    import_kernels = classmethod(lambda _: None)


vllm.platforms.current_platform = Card()
with patch("torch.cuda.is_available", lambda: True):
    import swift_rl.rollout.vllm  # noqa: F401

import triton
from vllm import EngineArgs
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.kernels.linear.cute_dsl import _ll_router_common, ll_bf16, skinny_gemm, skinny_gemm_plans
from vllm.model_executor.layers.fused_moe import config as moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.oracle.unquantized import select_unquantized_moe_backend
from vllm.model_executor.models.vision import get_vit_attn_backend
from vllm.utils import flashinfer as flashinfer_probes
from vllm.v1.attention import selector
from vllm.v1.attention.backends.fa_utils import get_flash_attn_version

from swift_rl.rollout.vllm import core, kernels, models  # noqa: F401  (core, for what it imports before a start)

FLASHINFER_ATTENTION = "vllm.v1.attention.backends.flashinfer"
CARDS = [80, 89, 90, 100, 120]
MODEL = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
VISION_MODEL = {"architectures": ["Qwen3VLForConditionalGeneration"], "model_type": "qwen3_vl", "dtype": "bfloat16"}
TESTED = {
    "attention": "FLASH_ATTN",
    "attention with wide heads": "TRITON_ATTN",
    "attention in the towers": "FLASH_ATTN",
    "experts": "TRITON",
    "delta net": "triton",
    "router warm-up": False,
    "skinny products": False,
    "FlashInfer's norms": False,
    "fused all-reduce": False,
    "warm-ups": False,
    "extensible cache": False,
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives what vLLM chooses, as it would while an engine starts."""

    def start(card, ours=True, installed=True, driver=(13, 2), model=MODEL, **keywords):
        (tmp_path / "config.json").write_text(json.dumps(model))
        monkeypatch.setattr(Card, "capability", card)
        cuda = SimpleNamespace(is_available=lambda: True, get_device_capability=lambda: divmod(card, 10))
        monkeypatch.setattr(kernels, "torch", SimpleNamespace(cuda=cuda))
        monkeypatch.setattr(kernels, "_driver_cuda_version", lambda: driver)
        forget_probes()
        arguments = {"model": str(tmp_path), "skip_tokenizer_init": True, "tensor_parallel_size": 2} | keywords
        with ExitStack() as stack:
            for name in () if installed else ("flashinfer", "cutlass", "quack"):
                stack.enter_context(pytest.MonkeyPatch.context()).setitem(sys.modules, name, None)
            stack.enter_context(kernels.untested_kernels_hidden(arguments) if ours else nullcontext())
            models.register_classes(tmp_path)
            arguments = kernels.with_tested_kernels(arguments) if ours else arguments
            config = EngineArgs(distributed_executor_backend="external_launcher", **arguments).create_engine_config()
            with set_current_vllm_config(config):
                return choices(config)

    monkeypatch.setenv("RANK", "0")
    return start


def forget_probes():
    sys.modules.pop(FLASHINFER_ATTENTION, None)
    selector._cached_get_attn_backend.cache_clear()
    _ll_router_common._cutedsl_available = skinny_gemm._cutedsl_available = None
    for probe in vars(flashinfer_probes).values():
        if callable(getattr(probe, "cache_clear", None)):
            probe.cache_clear()


def choices(config):
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import _resolve_gdn_prefill_backend
    from vllm.models.qwen3_5.nvidia.model import Qwen3_5RMSNorm

    experts = moe.FusedMoEConfig(
        num_experts=128,
        experts_per_token=8,
        hidden_dim=2048,
        intermediate_size=768,
        num_local_experts=128,
        num_logical_experts=128,
        activation=MoEActivation.SILU,
        device="cpu",
        routing_method=moe.RoutingMethodType.Renormalize,
        moe_parallel_config=moe.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=torch.bfloat16,
        moe_backend=config.kernel_config.moe_backend,
    )
    kernel = config.kernel_config
    return {
        "attention": attention(128),
        "attention with wide heads": attention(512),
        "attention with sinks": attention(64, has_sink=True),
        "attention in the towers": get_vit_attn_backend(80, torch.bfloat16).name,
        "FlashAttention": get_flash_attn_version(head_size=128),
        "experts": select_unquantized_moe_backend(experts)[0].name,
        "delta net": _resolve_gdn_prefill_backend(config)[1],
        "router warm-up": Card.has_device_capability(90) and ll_bf16.is_available(),
        "skinny products": bool(skinny_gemm_plans.get_skinny_gemm_plan(4096, 4096)),
        "FlashInfer's norms": Qwen3_5RMSNorm(8).use_flashinfer,
        "fused all-reduce": config.compilation_config.pass_config.fuse_allreduce_rms,
        "warm-ups": kernel.enable_jit_warmup or kernel.enable_cutedsl_warmup or kernel.enable_flashinfer_autotune,
        "extensible cache": config.cache_config.enable_extensible_kv_cache,
    }


def attention(head_size, **layer):
    return selector.get_attn_backend(head_size, torch.bfloat16, "auto", **layer).get_name()


def on(card):
    hopper = card == 90
    return TESTED | {"FlashAttention": 2 + hopper, "attention with sinks": "FLASH_ATTN" if hopper else "TRITON_ATTN"}


def test_hiding_flashinfer_unbinds_the_all_reduce_in_qwen3_5(start):
    """vLLM binds it as it imports the model, so this test is the first."""
    name = "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm"
    assert not {name, FLASHINFER_ATTENTION} & sys.modules.keys()
    importlib.import_module("flashinfer.comm")  # As Megatron-Core does.
    start(90)
    assert sys.modules[name].flashinfer_trtllm_fused_allreduce_norm is None
    assert importlib.import_module("flashinfer").comm.allreduce_fusion  # Others can import it afterwards.


def test_left_alone_vllm_picks_kernels_that_hiding_flashinfer_cutlass_and_fa4_avoids(start):
    def departures(card):
        return {choice for choice, kernel in start(card, ours=False).items() if kernel != on(card)[choice]}

    assert departures(100) == on(100).keys() - {"attention in the towers"}
    assert departures(90) >= {"experts", "delta net", "attention with wide heads"}
    assert departures(120) >= {"experts", "delta net", "attention with sinks"}
    assert "FlashInfer's norms" in departures(80)


@pytest.mark.parametrize("installed", [True, False])
@pytest.mark.parametrize("card", CARDS)
def test_our_choice_is_the_tested_one(start, card, installed):
    assert start(card, installed=installed) == on(card)


@pytest.mark.parametrize(("card", "backend"), [(89, "FLASH_ATTN"), (100, "TRITON_ATTN"), (120, "TRITON_ATTN")])
def test_a_driver_that_cannot_compile_flash_attention_gets_tritons(start, card, backend):
    chosen = start(card, driver=(13, 0), model=VISION_MODEL)
    assert chosen["attention"] == chosen["attention in the towers"] == backend


def test_flash_attention_2_is_ptx_of_the_release_that_we_name():
    cuobjdump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    library = Path(vllm.__file__).parent / "vllm_flash_attn/_vllm_fa2_C.abi3.so"
    with subprocess.Popen([cuobjdump, "-ptx", library], stdout=subprocess.PIPE, text=True) as dump:
        version = next(line.split()[1] for line in dump.stdout if line.startswith(".version"))
        dump.kill()
    major, minor = kernels._FLASH_ATTENTION_CUDA
    assert version == f"{major - 4}.{minor}"  # CUDA 13 writes PTX 9.


@pytest.mark.parametrize(
    ("keywords", "changed"),
    [
        ({"attention_backend": "TRITON_ATTN"}, {"attention": "TRITON_ATTN"}),
        ({"attention_config": {"backend": "TRITON_ATTN"}}, {"attention": "TRITON_ATTN"}),
        ({"moe_backend": "triton", "gdn_prefill_backend": "triton"}, {}),
        ({"enable_flashinfer_autotune": False}, {}),
        ({"enable_flashinfer_autotune": True}, {"warm-ups": True}),
        ({"kernel_config": {"enable_jit_warmup": True}}, {"warm-ups": True}),
        ({"enable_extensible_kv_cache": True}, {"extensible cache": True}),
    ],
)
def test_a_users_setting_changes_only_itself(start, keywords, changed):
    assert start(100, **keywords) == on(100) | changed


def test_a_users_attention_is_not_given_twice(start):
    assert start(120, driver=(13, 0), attention_backend="TRITON_ATTN")["attention"] == "TRITON_ATTN"


@pytest.mark.parametrize(
    ("keywords", "choice", "kernel"),
    [
        ({"moe_backend": "flashinfer_cutlass"}, "experts", "FLASHINFER_CUTLASS"),
        ({"kernel_config": {"moe_backend": "flashinfer_cutlass"}}, "experts", "FLASHINFER_CUTLASS"),
        ({"gdn_prefill_backend": "flashinfer"}, "delta net", "flashinfer"),
        ({"additional_config": {"gdn_prefill_backend": "cutedsl"}}, "delta net", "cutedsl"),
        ({"attention_config": {"backend_per_kind": {"full_attention": "FLASHINFER"}}}, "attention", "FLASHINFER"),
        ({"attention_config": {"flash_attn_version": 4}}, "FlashAttention", 4),
    ],
)
def test_a_user_can_ask_for_an_untested_kernel(start, keywords, choice, kernel):
    assert start(100, **keywords)[choice] == kernel


def test_a_users_environment_can_ask_for_flashinfer(start, monkeypatch):
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "1")
    chosen = start(90)
    assert (chosen["FlashInfer's norms"], chosen["experts"], chosen["delta net"]) == (True, "TRITON", "triton")


@pytest.mark.parametrize(
    ("keywords", "own_experts"),
    [
        ({"model": MODEL | {"kv_lora_rank": 512}}, False),
        ({"model": MODEL | {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}}, True),
        ({"kv_cache_dtype": "fp8"}, False),
    ],
)
def test_latent_attention_and_quantised_models_keep_vllms_choice(start, keywords, own_experts):
    theirs, ours = start(100, ours=False, **keywords), start(100, **keywords)
    assert ours["attention"] == theirs["attention"] == "FLASHINFER"
    assert (ours["experts"] == theirs["experts"]) == own_experts


def test_our_own_fp8_gets_the_tested_kernels_on_hopper(start):
    assert start(90, quantization=kernels.FP8_WEIGHTS, kv_cache_dtype="fp8") == on(90)


def test_a_router_in_float32_needs_no_cute(start, tmp_path, monkeypatch):
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

    def router():
        with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
            return GateLinear(64, 8, out_dtype=torch.float32, params_dtype=torch.float32)

    start(90)
    monkeypatch.setattr(parallel_state, "_TP", SimpleNamespace(rank_in_group=0, world_size=1))
    with kernels.untested_kernels_hidden({"model": tmp_path}):
        built = router()
    assert built(torch.ones(40, 64, dtype=torch.bfloat16))[0].shape == (40, 8)
    assert router().allow_bf16x3_router_gemm
