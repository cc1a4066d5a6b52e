"""How many bytes a model takes on one rank, in Megatron and in the engine. Arithmetic only."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise

from swift_rl.backends.layout import SYNC_BUCKET_BYTES, layers_per_stage
from swift_rl.config import Config, ParallelConfig
from swift_rl.models import Architecture
from swift_rl.models.lora_start import LoraStart, has_reference_model
from swift_rl.models.mixers import DeltaNet, Mixer

GIB = 2**30
_BUCKET_COPIES = 4
"""At most: as it is sent, gathered, joined and broadcast."""
LOGIT_CHUNK_BYTES = GIB
_UNEVEN_ROUTING = 1.25
"""An allowance for a rank whose experts get more than their share of tokens."""
_PREFILL_TOKENS = 16384
"""The most that vLLM computes at a time, on large GPUs."""
_ENCODER_WORKSPACE_BYTES = 5 * GIB // 2
"""For as many tokens of pictures, in an encoder of Qwen2.5-VL's size."""
_MOST_SEQUENCES = 1024
_STALE_ROLLOUTS = 1.5
"""A rollout's new requests then find seats beside the paused ones, and its longest completion begins at once."""
_BLOCK_ALIGNMENT = 64
GRAPH_SIZE_STEP = 16
"""vLLM captures CUDA graphs for multiples of this."""
PROBES = 8
"""Short extra completions that each engine samples with log-probabilities, for the trainer to check."""


@dataclass(frozen=True)
class Footprint:
    """Bytes on the rank that needs the most."""

    weights: int
    reference: int
    """The part of `weights` that is the reference model's."""
    gradients: int
    optimizer: int
    output_layer: int
    activations_per_token: int
    """For each token of a pack, wherever that token is computed."""
    recomputed_per_token: int
    """The same if every layer is recomputed."""
    flagged_per_token: int
    """The same with what --recompute_granularity asks for."""
    in_transit: int
    """What a sync gathers and copies at a time."""
    engine_weights: int
    engine_workspace: int
    kv_per_token: int
    shared_key_cost: float
    """As in `PackBudget`."""
    sequence_cost: float = 0.0
    """As in `PackBudget`."""
    logits_per_token: int = 0
    """What it takes to spare the backward pass from computing them again. 0 where that cannot be had."""
    state_tokens: int = 0
    """What a sequence's recurrent state takes of the KV cache."""
    least_tokens: int = 0
    """Of the KV cache. With recurrent layers, vLLM refuses to start without a block for each sequence."""
    host_optimizer: int = 0
    """Adam's state under --optimizer_cpu_offload."""
    whole_weights: int = 0
    """Under ZeRO-3: what is loaded before the ranks divide it."""
    reward_models: int = 0
    """What they take while they score, and give back afterwards."""
    teacher: int = 0
    teacher_outputs: int = 0
    """In GKD: its output layer, and its hidden states for a step."""
    communicators: int = 0
    """NCCL's, without those that existed when the free memory was measured."""

    @classmethod
    def of(
        cls, config: Config, architecture: Architecture, element_bytes: int, ranks: int, lora: LoraStart | None = None
    ) -> "Footprint":
        model, parallel, flags = architecture.config, config.parallel, config.trainer
        stages, engine_ranks = layers_per_stage(parallel, architecture), config.vllm.vllm_tensor_parallel_size
        dense, experts = _own_parameters(architecture, parallel, stages)
        towers = trained_towers = 0
        if vision := architecture.vision:
            towers = sum(vision.sizes().values())
            trained_towers = sum(vision.sizes(encoder=not flags.freeze_vit, aligner=not flags.freeze_aligner).values())

        held = dense + experts + towers
        reference = held * has_reference_model(config, lora)
        trained, trained_experts = dense + trained_towers, experts
        embedding = model.vocab_size * model.hidden_size
        output_gradient = embedding // parallel.tensor_model_parallel_size
        if lora:  # Tensor parallelism does not divide an adapter.
            of_experts, output_gradient = lora.adapter.expert_parameter_count, 0
            trained = (lora.adapter.parameter_count - of_experts) * max(stages) // sum(stages)
            trained_experts = of_experts * max(stages) // sum(stages) // parallel.expert_model_parallel_size
            held += trained + trained_experts
            reference += lora.reference_adapter.parameter_count if lora.reference_adapter else 0

        def per_token(method: str | None, layers: int | None) -> int:
            return int(_live_activations(architecture, parallel, stages, method, layers or 1) * element_bytes)

        state = _optimizer_bytes(config, element_bytes, ranks // len(stages), trained, trained_experts)
        on_host = config.optimizer.optimizer_cpu_offload
        is_gathered = parallel.tensor_model_parallel_size * len(stages) > 1
        largest = max(embedding * is_gathered, 3 * max(map(sum, architecture.layer_parameter_counts))) * element_bytes
        bucket = 0
        if is_gathered or parallel.expert_model_parallel_size > 1:
            bucket = min(SYNC_BUCKET_BYTES, architecture.parameter_count * element_bytes)
        outer, inner = _layer_activations(architecture, parallel)
        workspace = engine_workspace(config, ranks, outer + inner // engine_ranks, model.vocab_size, element_bytes)
        mixers = [layer.mixer for layer in architecture.layers]
        slots = cache_slots(mixers)
        kv_per_token = sum(count * mixer.cached(engine_ranks) for mixer, count in slots.items()) * element_bytes
        states, kept = [4 * net.state for net in architecture.delta_nets], len(mixers) * (outer + inner)
        block, groups = _state_blocks(slots, element_bytes, engine_ranks)
        logits = model.vocab_size * element_bytes // parallel.tensor_model_parallel_size
        keeps_logits = element_bytes == 2 and config.objective not in ("gkd", "rm")
        return cls(
            weights=(held + reference) * element_bytes,
            reference=reference * element_bytes,
            gradients=(trained + trained_experts) * 4,
            optimizer=0 if on_host else state,
            host_optimizer=state if on_host else 0,
            output_layer=LOGIT_CHUNK_BYTES + output_gradient * (4 + 2 * element_bytes),
            logits_per_token=logits * keeps_logits,
            activations_per_token=per_token(None, None),
            recomputed_per_token=per_token("uniform", 1),
            flagged_per_token=per_token(flags.recompute_method, flags.recompute_num_layers),
            in_transit=max(largest, _BUCKET_COPIES * bucket),
            engine_weights=(architecture.parameter_count + towers) * element_bytes // engine_ranks,
            engine_workspace=max(workspace, _ENCODER_WORKSPACE_BYTES if vision else 0),
            kv_per_token=kv_per_token,
            shared_key_cost=sum(mixer.keys_and_values() for mixer in mixers) / kept,
            sequence_cost=sum(states) / (kept * element_bytes),
            # A prefix cache has two copies of a state at times, a last block is partly empty, and one is never used.
            state_tokens=(2 * groups + 2) * block,
            least_tokens=block * engine_sequences(config, ranks),
        )


def engine_sequences(config: Config, ranks: int, rollouts: float | None = None) -> int:
    """How many sequences an engine runs at a time, or would if it had seats for so many `rollouts`."""
    engines = max(1, ranks // config.vllm.vllm_tensor_parallel_size)
    rollouts = rollouts or (_STALE_ROLLOUTS if config.generation.max_staleness else 1)
    share = math.ceil(rollouts * config.batch.generation_batch_size / engines) + PROBES
    return config.vllm.vllm_max_num_seqs or min(share + -share % GRAPH_SIZE_STEP, _MOST_SEQUENCES)


def engine_workspace(config: Config, ranks: int, layer_elements: int, vocabulary: int, element_bytes: int) -> int:
    """One layer of the longest prefill, and each sequence's logits with the sampler's two copies in float32."""
    logits = engine_sequences(config, ranks) * vocabulary * (element_bytes + 8)
    return _PREFILL_TOKENS * layer_elements * element_bytes + logits


def cache_slots[Kind](layers: Iterable[Kind]) -> dict[Kind, int]:
    """How many layers of each kind the KV cache has room for. vLLM fills each kind up to whole groups of one size."""
    counts = Counter(layers)
    fewest, most = min(counts.values()), max(counts.values())
    group = most if most < 1.5 * fewest else fewest
    return {kind: count + -count % group for kind, count in counts.items()}


def _state_blocks(slots: dict[Mixer, int], element_bytes: int, ranks: int) -> tuple[int, int]:
    """The tokens in a block of the KV cache, which vLLM makes as large as a layer's state; and a state's blocks."""
    if not (net := next((mixer for mixer in slots if isinstance(mixer, DeltaNet)), None)):
        return 0, 0
    state = 4 * net.state + sum(net.convolved) * (net.kernel_size - 1) * element_bytes
    token = max(mixer.cached(ranks) for mixer in slots) * element_bytes
    block = math.ceil(state / ranks / token / _BLOCK_ALIGNMENT) * _BLOCK_ALIGNMENT
    return block, math.ceil(slots[net] / (sum(slots.values()) - slots[net]))


def _own_parameters(architecture: Architecture, parallel: ParallelConfig, stages: list[int]) -> tuple[int, int]:
    """The language model's parameters on one rank: those outside the experts, and the experts'."""
    model, counts = architecture.config, architecture.layer_parameter_counts
    by_stage = [counts[start:end] for start, end in pairwise(accumulate(stages, initial=0))]
    dense = architecture.parameter_count - sum(inside for _, inside in counts)
    if len(stages) > 1:  # Each end holds an embedding, tied or not.
        embedding, ends = model.vocab_size * model.hidden_size, (0, len(stages) - 1)
        dense = max(sum(outside for outside, _ in own) + embedding * (n in ends) for n, own in enumerate(by_stage))
    experts = max(sum(inside for _, inside in own) for own in by_stage)
    return dense // parallel.tensor_model_parallel_size, experts // parallel.expert_model_parallel_size


def _optimizer_bytes(config: Config, element_bytes: int, stage_ranks: int, dense: float, experts: float) -> int:
    optimizer, parallel = config.optimizer, config.parallel
    if optimizer.use_distributed_optimizer:
        dense /= stage_ranks // parallel.tensor_model_parallel_size
        experts /= stage_ranks // parallel.expert_model_parallel_size
    master_bytes = 0 if element_bytes == 4 else 2 if optimizer.is_lean else 4
    return int((dense + experts) * (sum(optimizer.moment_bytes.values()) + master_bytes))


def _live_activations(
    architecture: Architecture, parallel: ParallelConfig, stages: list[int], method: str | None, layers: int
) -> float:
    """The elements that a rank keeps for each token of a pack. `method` and `layers` say what is recomputed."""
    tensor_ranks, context_ranks = parallel.tensor_model_parallel_size, parallel.context_parallel_size
    outer, inner = _layer_activations(architecture, parallel)
    outer_ranks = tensor_ranks if parallel.sequence_parallel else 1
    per_layer = (outer / outer_ranks + inner / tensor_ranks) / context_ranks
    layer_input = architecture.config.hidden_size / outer_ranks / context_ranks
    if context_ranks > 1:  # Attention keeps the other ranks' keys and values too.
        per_layer += max(layer.mixer.keys_and_values(tensor_ranks) for layer in architecture.layers)

    def of_stage(count: int, packs: int) -> float:
        run = min(layers, count)
        # The layers that are being recomputed exist in full, beside about one layer's worth of their gradients.
        if method == "uniform":
            return packs * -(-count // run) * layer_input + (run + 1) * per_layer
        if method == "block":
            return packs * (run * layer_input + (count - run) * per_layer) + 2 * per_layer
        return packs * count * per_layer

    # A stage has a pack under way for itself and for each stage after it.
    return max(of_stage(count, len(stages) - stage) for stage, count in enumerate(stages))


def _layer_activations(architecture: Architecture, parallel: ParallelConfig) -> tuple[int, int]:
    """The elements that one token keeps in the layer that keeps the most: around its two parts, and inside them."""
    hidden, layers = architecture.config.hidden_size, set(architecture.layers)
    load = _UNEVEN_ROUTING if parallel.expert_model_parallel_size > 1 else 1
    around = 4 * (1 + any(layer.norms_outputs for layer in layers))
    return around * hidden, max(layer.mixer.activations + layer.mlp.activations(hidden, load) for layer in layers)
