"""What each patch of vLLM relies on. A GPU's classes cannot be built here, so their source is read."""

import ast
import gc
import inspect
import re
import weakref
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from vllm import SamplingParams
from vllm.distributed.aux_output_connector import worker as routes_worker
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
from vllm.distributed.device_communicators.pynccl_wrapper import ncclUniqueId
from vllm.model_executor.models.registry import _VLLM_MODELS
from vllm.model_executor.models.transformers.base import Base
from vllm.sampling_params import SamplingType
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.core_client import InprocClient
from vllm.v1.outputs import LogprobsLists, LogprobsTensors
from vllm.v1.request import Request
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import ExecuteModelState, GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample import logprob
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

from swift_rl.rollout import EngineError
from swift_rl.rollout.vllm import allocator, nccl
from swift_rl.rollout.vllm.bursts import _BurstOutput
from tests import tiny
from tests.rollout.helpers import build

# A method stands with its first parameters, in order.
BURSTS = {
    AsyncScheduler: "schedule(throttle_prefills) _update_request_with_output(request,new_token_ids,is_stale) "
    "num_lookahead_tokens max_num_active_reqs max_num_scheduled_tokens max_model_len running waiting requests",
    Request: "append_output_token_ids(token_ids) num_computed_tokens num_output_placeholders num_in_flight_tokens",
    GPUModelRunner: "sample_tokens(grammar_output) sample(hidden_states,input_batch,grammar_output) "
    "postprocess_sampled(idx_mapping,sampled_tokens,num_sampled,num_rejected,query_start_loc) uses_inputs_embeds "
    "execute_model_state cudagraph_manager block_tables req_states model_state attn_groups kv_cache_config",
    ModelCudaGraphManager: "run_fullgraph(desc)",
    DefaultModelState: "prepare_attn(input_batch,cudagraph_mode,block_tables,slot_mappings,attn_groups,"
    "kv_cache_config) preprocess_state(input_batch,block_tables,kv_cache_config,num_computed_tokens) "
    "prepare_inputs_embeds(scheduled_encoder_inputs,input_batch,req_states) prepare_inputs(input_batch,req_states)",
    BlockTables: "compute_slot_mappings(idx_mapping,query_start_loc,positions,num_tokens_padded) "
    "block_sizes num_blocks input_block_tables",
    RequestState: "last_sampled_tokens num_computed_tokens",
    ExecuteModelState: "input_batch",
    InputBatch: "req_ids num_reqs num_reqs_after_padding num_tokens num_tokens_after_padding idx_mapping "
    "idx_mapping_np "
    "input_ids positions seq_lens seq_lens_cpu_upper_bound query_start_loc is_prefilling_np has_structured_output_reqs",
    SamplerOutput: "sampled_token_ids logprobs_tensors num_sampled num_rejected",
}


def calls(function):
    return set(re.findall(r"\bself\.([\w.]+)\(", inspect.getsource(function)))


@pytest.mark.parametrize(
    ("owner", "member"),
    [
        pytest.param(owner, member, id=f"{owner.__name__}.{member.partition('(')[0]}")
        for owner, members in BURSTS.items()
        for member in members.split()
    ],
)
def test_bursts_rely_on(owner, member):
    name, *parameters = re.findall(r"\w+", member)
    if parameters:
        assert list(inspect.signature(getattr(owner, name)).parameters)[1:][: len(parameters)] == parameters
    else:
        source = "".join(inspect.getsource(base) for base in owner.__mro__ if base.__module__.startswith("vllm"))
        assert re.search(rf"^(    |\s+self\.){name}(: | = |,$)", source, re.MULTILINE)


def test_bursts_rely_on_the_runner_calling_what_they_wrap():
    assert "cudagraph_manager.run_fullgraph" in calls(GPUModelRunner.execute_model)
    assert {"sample", "postprocess_sampled"} <= calls(GPUModelRunner.sample_tokens)
    assert "self.masked_token_ids" in inspect.getsource(GPUModelRunner.sample)


def test_bursts_rely_on_the_shape_of_a_runner_s_output():
    assert not inspect.isabstract(_BurstOutput)
    assert LogprobsLists._fields == ("logprob_token_ids", "logprobs", "sampled_token_ranks", "cu_num_generated_tokens")
    assert LogprobsTensors._fields[:3] == ("logprob_token_ids", "logprobs", "selected_token_ranks")


def test_bursts_rely_on_repeating_all_that_a_step_prepares():
    prepared = {name for name in calls(GPUModelRunner.execute_model) if name.startswith("model_state.")}
    repeated = "preprocess_state prepare_attn prepare_inputs_embeds prepare_inputs dummy_inputs_embeds"
    assert prepared == {f"model_state.{name}" for name in repeated.split()}


def test_our_logprobs_rely_on_a_function_that_vllm_looks_up_in_its_module():
    assert list(inspect.signature(logprob.compute_token_logprobs).parameters) == ["logits", "token_ids"]
    assert "compute_token_logprobs(logits, logprob_token_ids)" in inspect.getsource(logprob.compute_topk_scores)
    assert "compute_topk_scores(" in inspect.getsource(Sampler.__call__)


def test_landing_relies_on_how_vllm_decides_to_schedule():
    assert "self.scheduler.should_schedule()" in inspect.getsource(EngineCore.step_with_batch_queue)


def test_our_draw_relies_on_the_last_stage_of_vllms_sampler():
    names = "self processed_logits expanded_idx_mapping idx_mapping_np pos top_k top_p use_fused_sampler"
    assert list(inspect.signature(Sampler._sample_random).parameters) == names.split()
    assert "_sample_random" in calls(Sampler.sample)
    last_stage = inspect.getsource(Sampler._sample_random)
    assert all(words in last_stage for words in ("temperature.gpu", "seeds.gpu", "apply_temperature=False"))


@pytest.mark.parametrize(("free", "emptied"), [(39, 3), (41, 1)])
def test_the_trainers_cache_is_kept_only_while_the_engine_has_room(free, emptied, monkeypatch):
    module = ast.parse(Path(find_spec("vllm.device_allocator.cumem").origin).read_text())  # An import needs a driver.
    methods = {node.name: ast.unparse(node) for node in ast.walk(module) if isinstance(node, ast.FunctionDef)}
    assert all("torch.accelerator.empty_cache()" in methods[step] for step in ("sleep", "wake_up"))
    readings, seen = iter([20, 50, free, 11, 41]), []  # The engine takes 30 of 100.
    monkeypatch.setattr(allocator, "_free_and_total", lambda: (next(readings), 100))
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: seen.append(None))
    cache = allocator.TrainerCache()
    for phase in (cache.while_falling_asleep, cache.while_waking, cache.while_falling_asleep):
        with phase():
            torch.accelerator.empty_cache()
    assert len(seen) == emptied


def test_tempering_relies_on_a_gpu_sampling_from_compute_logits():
    assert "model_state.compute_sample_logits" in calls(GPUModelRunner.sample)
    assert ".compute_logits(" in inspect.getsource(DefaultModelState.compute_sample_logits)


def test_a_server_s_weights_rely_on_a_communicator_that_joins_by_nccl_s_id():
    assert list(inspect.signature(nccl.uid_init_process_group).parameters)[1:] == ["rank", "world_size", "device"]
    assert list(inspect.signature(PyNcclCommunicator.broadcast).parameters) == ["self", "tensor", "src", "stream"]
    assert "ncclCommAbort" in inspect.getsource(PyNcclCommunicator.destroy)
    assert len(bytes(ncclUniqueId().internal)) == 128


def test_the_plain_warm_up_relies_on_where_the_runner_gets_its_options():
    assert "SamplingParams.for_sampler_warmup()" in inspect.getsource(GPUModelRunner._dummy_sampler_run)


def test_unpadded_prompts_rely_on_the_table_of_drafts_doing_nothing_else():
    uses = [
        line.strip() for line in inspect.getsource(AsyncScheduler.schedule).splitlines() if "dynamic_sd_lookup" in line
    ]
    assert uses == [
        "(self.num_spec_tokens > 0 and self.dynamic_sd_lookup is None)",
        "if self.dynamic_sd_lookup is not None and len(num_scheduled_tokens) > 0:",
        "num_spec_tokens_to_schedule = self.dynamic_sd_lookup[",
    ]


def test_a_late_seed_relies_on_only_the_sampling_type_being_cached():
    params = SamplingParams()
    assert (params.sampling_type, list(vars(params))) == (SamplingType.RANDOM, ["sampling_type"])
    params.seed = 1
    assert params.sampling_type == SamplingType.RANDOM
    vars(params).clear()
    assert params.sampling_type == SamplingType.RANDOM_SEED


def test_routes_on_every_rank_rely_on_the_group_serving_no_other_purpose():
    uses = re.findall(r"get_tp_group\(\)(\.\w+)?", inspect.getsource(routes_worker))
    assert set(uses) == {".is_first_rank"}


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "Qwen2ForCausalLM"])
def test_native_classes_are_registered_because_vllm_would_take_transformers(architecture):
    assert _VLLM_MODELS[architecture][0] == "transformers"


def test_transformers_classes_are_left_as_the_trainer_needs_them(tmp_path):
    assert "_decorate_cls_for_torch_compile" in calls(Base._decorate_for_torch_compile)
    folder = tiny.save_model(tmp_path)
    decoder = type(AutoModelForCausalLM.from_pretrained(folder).model)
    before = decoder.__init__, decoder.__call__, decoder.__bases__
    engine = build(folder, engine_kwargs={"model_impl": "transformers"})
    assert isinstance(engine._core.model, Base)
    assert (decoder.__init__, decoder.__call__, decoder.__bases__) == before


def test_detaching_the_finalizer_keeps_the_process_group_when_an_engine_is_dropped(tmp_path):
    assert "weakref.finalize(self, self.engine_core.shutdown)" in inspect.getsource(InprocClient.__init__)
    client = weakref.ref(build(tiny.save_model(tmp_path))._core._core)
    gc.unfreeze()
    gc.collect()
    assert client() is None
    assert torch.distributed.is_initialized()


def test_a_partial_load_relies_on_marking_what_it_leaves_out(tmp_path):
    engine = build(tiny.save_model(tmp_path))
    some = [("model.norm.weight", torch.ones(64))]
    engine.sync(some, prove=False)
    engine._core.weights._is_rearranged = True
    with pytest.raises(EngineError, match=r"could not finish the weight sync: .* did not load"):
        engine.sync(some, prove=False)
