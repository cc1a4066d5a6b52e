"""What the cases share. Importing this imports vLLM."""

import os
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from swift_rl.cluster.world import join_process_group
from swift_rl.config import SamplingConfig, VllmConfig
from swift_rl.rollout import Engine, Request
from tests import tiny

LETTERS = range(len(tiny.SPECIAL), len(tiny.SPECIAL) + len(tiny.CHARACTERS))
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


def build(
    folder,
    guard=None,
    *,
    load_weights=True,
    kv_cache_bytes=2**26,
    engine_kwargs=None,
    policy_temperature=None,
    keep_paused_kv_cache=False,
    **vllm,
):
    config = VllmConfig(**{"vllm_max_num_seqs": 64, "vllm_engine_kwargs": engine_kwargs or {}} | vllm)
    return Engine(
        folder,
        config,
        guard,
        load_weights=load_weights,
        kv_cache_bytes=kv_cache_bytes,
        policy_temperature=policy_temperature,
        keep_paused_kv_cache=keep_paused_kv_cache,
    )


def greedy(length, **more):
    return SamplingConfig(max_completion_length=length, temperature=0.0, **more)


def ids(text):
    return [LETTERS[tiny.CHARACTERS.index(character)] for character in text]


def random_prompts(lengths, seed=0):
    random = np.random.default_rng(seed)
    return [random.choice(LETTERS, length).tolist() for length in lengths]


def weights(folder, **changes):
    """The folder's tensors as a stream. A change of None leaves that tensor out."""
    tensors = load_file(folder / "model.safetensors") | changes
    return ((name, tensor) for name, tensor in tensors.items() if tensor is not None)


def tokens_of(completions):
    return [completion.token_ids.tolist() for completion in completions]


@torch.no_grad()
def reference(model, prompt, completion, temperature=1.0, banned=()):
    return tiny.plain_logprobs(model, prompt, completion, temperature, banned).cpu().numpy()


def gaps(engine, model, prompts, completions, temperature=1.0):
    """Between the engine's log-probability of each sampled token and that of transformers."""
    banned = engine.banned_token_ids
    pairs = zip(prompts, completions, strict=True)
    return np.abs(
        np.concatenate([c.logprobs - reference(model, p, c.token_ids, temperature, banned) for p, c in pairs])
    )


def guards(engine, **changes):
    return patch.object(engine, "guard", replace(engine.guard, **changes))


def without_stop_ids(engine):
    return patch.object(engine, "stop_token_ids", frozenset())


@contextmanager
def scripted(engine, script):
    """Makes the model all but certain that the token at position `n` of any sequence is `script[n]`."""
    model, script = engine._core.model, torch.tensor(script)

    def state_position(_module, _args, kwargs, hidden):
        hidden[:, 0] = kwargs["positions"] + 1
        return hidden

    def favour(_module, args, logits):
        wanted = script[args[1][:, 0].long().clamp(max=len(script) - 1)]
        return torch.zeros_like(logits).scatter_(1, wanted[:, None], 50.0)

    with (
        model.register_forward_hook(state_position, with_kwargs=True),
        model.logits_processor.register_forward_hook(favour),
    ):
        yield


@contextmanager
def accepted_drafts(engine):
    """Yields a list that gets, for each output of each step, the number of tokens beyond the first."""
    step, counts = engine._core.step, []

    def counting_step():
        outputs, ran_model = step()
        counts.extend(max(0, len(output.token_ids) - 1) for output in outputs)
        return outputs, ran_model

    with patch.object(engine._core, "step", counting_step):
        yield counts


@contextmanager
def in_lumps(core, size):
    """Tokens arrive `size` at a time, as they do on a GPU with bursts or accepted drafts."""
    step = core.step

    def several_steps():
        lumps, ran_model = {}, False
        for _ in range(size):
            outputs, ran = step()
            ran_model |= ran
            for output in outputs:
                if first := lumps.get(output.request_id):
                    tokens, logprobs = first.token_ids + output.token_ids, first.logprobs + output.logprobs
                    output = first._replace(token_ids=tokens, logprobs=logprobs, finish_reason=output.finish_reason)
                lumps[output.request_id] = output
        return list(lumps.values()), ran_model

    with patch.object(core, "step", several_steps):
        yield


def save_hybrid(folder):
    """A Qwen3-Next with the real model's head sizes, which its GPU kernels are tuned for, and little else."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        "qwen3_next",
        vocab_size=tiny.VOCAB_SIZE,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        # Every token visits every expert, so that rounding cannot change its route.
        num_experts=4,
        num_experts_per_tok=4,
        moe_intermediate_size=128,
        shared_expert_intermediate_size=128,
        max_position_embeddings=1024,
        initializer_range=0.05,
        bos_token_id=None,
        eos_token_id=tiny.TURN_END,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.fill_(-4.0)  # A state that fades slowly, as a trained model's does, shows its corruption.
            elif name.endswith("conv1d.weight"):
                parameter.normal_(std=0.5)
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return folder


def join_ranks():
    """Meets the other processes of `run_cases`."""
    join_process_group(dist.FileStore(os.environ["CASES_STORE"], int(os.environ["WORLD_SIZE"])))


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def check_embeddings(engine, model):
    """Prompts far above and below the prefill budget get in a batch what they get alone, and from their ids."""
    prompts = random_prompts([300, 1, 7, 129, 2, 64, 65, 500, 3])
    requests = [Request(prompt_embeds=model.get_input_embeddings()(torch.tensor(p)), logprobs=True) for p in prompts]
    mixed = [*requests, Request(prompts[0], logprobs=True)]
    with without_stop_ids(engine):
        batched = engine.generate(mixed, greedy(8))
        engine.clear_caches()
        alone = [engine.generate([request], greedy(8))[0] for request in mixed]
    assert tokens_of(batched) == tokens_of(alone)
    assert gaps(engine, model, [*prompts, prompts[0]], batched).max() < 1e-4
