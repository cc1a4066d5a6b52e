"""The trainer against transformers, for every vision family."""

import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from swift_rl.backends.layout import check_towers
from swift_rl.config import Config, TrainerConfig
from swift_rl.errors import UsageError
from swift_rl.models import WeightReader, copy_model_files, load_architecture, write_weights
from swift_rl.planning.footprint import Footprint
from swift_rl.records import Completion, Sample
from tests import warm
from tests.models.shapes import QWEN2_5_3B
from tests.trainers import steps
from tests.vision import models
from tests.vision.conftest import FAMILIES
from tests.vision.gradients import TRAIN_ALL, assert_step_is_plain, is_language, make_case, make_questions, plain_logits

pytestmark = pytest.mark.slow


def test_the_gradient_of_the_whole_model(world, any_folder):
    assert_step_is_plain(world, any_folder, **TRAIN_ALL)


def test_recomputed_layers_and_prompts_that_are_not_shared(world, folder):
    assert_step_is_plain(world, folder, recompute_granularity="full", share_prompts=False, tokens=150, **TRAIN_ALL)


def test_the_aligner_alone(world, any_folder):
    def is_trained(name):
        return is_language(name) or any(part in name for part in ("merger", "connector", "audio_tower.proj"))

    assert_step_is_plain(world, any_folder, is_trained=is_trained, freeze_aligner=False)


def test_freeze_parameters_takes_published_names(world, folders):
    frozen = ("model.visual.blocks.0", "model.language_model", "lm_head")
    flags = TRAIN_ALL | {"freeze_parameters": frozen, "recompute_granularity": "full"}
    assert_step_is_plain(world, folders["qwen3_vl"], is_trained=lambda name: not name.startswith(frozen), **flags)


def test_towers_are_frozen_by_default_and_encode_an_item_once(world, folder):
    towers = load_architecture(folder).vision.kind
    with patch.object(towers, "_process", autospec=True, side_effect=towers._process) as encode:
        assert_step_is_plain(world, folder, is_trained=is_language, tokens=30)
    assert encode.call_count == len({file for _, files in make_questions(folder.name) for file in files})


def test_every_logit(world, folder):
    samples, inputs = make_case(folder, slice(-1, None))
    model = models.load_plain(folder)
    expected = plain_logits(model, inputs[0], np.array([5, 6]))[1].log_softmax(0).detach()
    each = [Sample(samples[0].prompt, Completion(np.array([5, token]), "stop")) for token in range(len(expected))]
    scores = steps.make_policy(world, folder, banned=(), temperature=1.0).score(each)
    np.testing.assert_allclose([score.logprobs[1] for score in scores], expected, atol=1e-4)


def test_bfloat16_stays_close(world, folder):
    samples = make_case(folder)[0]
    exact, rounded = (
        steps.gradient_of(steps.make_policy(world, folder, dtype=dtype, **steps.GRADIENT_PROBE | TRAIN_ALL), samples)[0]
        for dtype in (torch.float32, torch.bfloat16)
    )
    bound = 0.9 if folder.name == models.OMNI else 0.98  # Rounding sends some tokens to other experts.
    for name in (name for name in exact if exact[name].ndim > 1 and ".experts." not in name):
        assert torch.cosine_similarity(exact[name].flatten(), rounded[name].flatten(), dim=0) > bound, name


def test_load_then_save_changes_nothing(world, any_folder, tmp_path):
    folder = any_folder
    (tmp_path := tmp_path / folder.name).mkdir()
    unused = load_architecture(folder).unused_weights(folder)
    write_weights(tmp_path, [*steps.make_policy(world, folder).backend.export_weights(), *unused.items()])
    copy_model_files(folder, tmp_path, "float32")
    before, after = ({name: file[name] for name in file.names} for file in map(WeightReader, (folder, tmp_path)))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    for path in set(folder.iterdir()) - {folder / "config.json", folder / "model.safetensors"}:
        assert (tmp_path / path.name).read_bytes() == path.read_bytes()
    # transformers writes the names of the published checkpoints, whatever it calls the tensors in memory.
    models.load_plain(tmp_path).save_pretrained(tmp_path / "again")
    assert WeightReader(tmp_path / "again").names == after.keys() - {"mtp.fc.weight"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tensor_model_parallel_size": 2, "freeze_aligner": False}, "needs --sequence_parallel true"),
        ({"pipeline_model_parallel_size": 4}, "--decoder_first_pipeline_num_layers 2"),
    ],
)
def test_layouts_that_are_refused(folders, flags, message):
    with pytest.raises(UsageError, match=message):
        check_towers(steps.make_config(**flags), load_architecture(folders["qwen3_vl"]))


def test_a_configuration_as_qwen_published_it(folders, tmp_path):
    """Qwen2.5-VL-3B's has the language model's settings at its top level, and calls its RoPE `mrope`."""
    copy_model_files(folders["qwen2_5_vl"], tmp_path, "bfloat16")
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 2048}
    settings = QWEN2_5_3B | {"model_type": "qwen2_5_vl", "vision_config": vision | {"in_chans": 3}}
    settings |= {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}, "use_sliding_window": False}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    architecture = load_architecture(tmp_path)
    total = architecture.parameter_count + sum(architecture.vision.sizes().values())
    assert total == pytest.approx(3.75e9, abs=0.01e9)
    assert architecture.vision.outline.rotary_axes(64) == [0] * 16 + [1] * 24 + [2] * 24


def test_two_ranks(folders):
    (root,) = {folders[family].parent for family in (*FAMILIES, "qwen3_5_moe")}
    warm.pytest_on_ranks(2, Path(__file__).with_name("layouts.py"), env={"VISION_MODELS": root})


def test_trained_towers_count_towards_the_optimizer_memory(folders):
    architecture = load_architecture(folders["qwen3_vl"])
    frozen, trained = (
        Footprint.of(Config(trainer=TrainerConfig(freeze_vit=freeze, freeze_aligner=freeze)), architecture, 2, ranks=1)
        for freeze in (True, False)
    )
    assert trained.optimizer - frozen.optimizer == 12 * sum(architecture.vision.sizes().values())
