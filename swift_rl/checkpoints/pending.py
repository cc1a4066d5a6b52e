"""The rest of a rollout in a checkpoint."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from swift_rl.checkpoints.folder import PROGRESS, Checkpoint, DamagedCheckpoint
from swift_rl.checkpoints.rank_files import read_arrays, write_arrays
from swift_rl.cluster.ranks import Ranks
from swift_rl.cluster.share import Share
from swift_rl.media import Media
from swift_rl.records import Completion, Passage, Prompt, Sample, Trajectory

_FOLDER = "pending"
_FORMAT_1_ROUTES = "routes.safetensors"


def write_pending(state_folder: Path, samples: Share[Sample]) -> list[Path]:
    if not samples.items:
        return []
    numbers: dict[Media, int] = {}  # A group's samples share one entry, as they share their prompt's array.
    described = {"places": samples.places, "pending": [_sample_to_json(sample, numbers) for sample in samples]}
    described["media"] = list(map(Media.to_json, numbers))
    return [write_arrays(state_folder / _FOLDER, samples.ranks, described)]


def read_pending(checkpoint: Checkpoint, ranks: Ranks) -> Share[Sample]:
    """With the ranks that saved them, each gets its own samples back."""
    folder = checkpoint.state_folder
    try:
        saved = json.loads((folder / PROGRESS).read_text(encoding="utf-8"))
        if checkpoint.manifest["format_version"] == 1:
            total, by_place = len(saved["pending"]), _read_format_1(folder, saved, ranks)
        else:
            total, by_place = saved["pending"], {}
            for described in read_arrays(folder / _FOLDER, ranks):
                media = list(map(Media.from_json, described["media"]))
                samples = (_sample_from_json(each, media) for each in described["pending"])
                by_place |= dict(zip(described["places"].tolist(), samples, strict=True))
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise DamagedCheckpoint(f"{checkpoint.folder} is damaged: cannot read its rollout ({error})") from error
    if (found := int(ranks.sum(len(by_place)))) != total:
        raise DamagedCheckpoint(f"{checkpoint.folder} is damaged: it has {found} of its rollout's {total} samples")
    places = sorted(by_place)
    return Share([by_place[place] for place in places], np.array(places, np.int64), total, ranks)


def _read_format_1(folder: Path, saved: dict[str, Any], ranks: Ranks) -> dict[int, Sample]:
    """It has the whole rollout in progress.json, with lists for arrays."""
    media = list(map(Media.from_json, saved.get("media", ())))
    routes = load_file(folder / _FORMAT_1_ROUTES) if (folder / _FORMAT_1_ROUTES).exists() else {}
    samples = {}
    for place in range(ranks.rank, len(saved["pending"]), ranks.size):
        samples[place] = sample = _sample_from_json(saved["pending"][place], media)
        sample.old_routes = routes.get(f"R2/{place}")
        sample.completion = replace(sample.completion, routes=routes.get(f"R3/{place}"))
    return samples


def _prompt_to_json(prompt: Prompt, numbers: dict[Media, int]) -> dict[str, Any]:
    media = {"media": numbers.setdefault(prompt.media, len(numbers))} if prompt.media else {}
    return {"id": prompt.id, "prompt": prompt.token_ids, **media}


def _prompt_from_json(values: dict[str, Any], media: list[Media]) -> Prompt:
    own_media = media[values["media"]] if "media" in values else None
    return Prompt(values["id"], np.array(values["prompt"], np.int32), media=own_media)


def _passage_to_json(passage: Passage, numbers: dict[Media, int]) -> dict[str, Any]:
    prompt = _prompt_to_json(passage.prompt, numbers) if passage.prompt else {}
    return prompt | {"token_ids": passage.token_ids, "predictors": passage.predictors}


def _passage_from_json(values: dict[str, Any], media: list[Media]) -> Passage:
    prompt = _prompt_from_json(values, media) if "prompt" in values else None
    return Passage(prompt, np.array(values["token_ids"], np.int32), np.array(values["predictors"], np.int64))


def _sample_to_json(sample: Sample, numbers: dict[Media, int]) -> dict[str, Any]:
    """Only what an update reads."""
    trajectory = sample.completion.trajectory
    arrays: dict[str, np.ndarray | None] = {
        "targets" if trajectory else "completion": sample.completion.token_ids,
        "rewards": sample.rewards,
        "engine_logprobs": sample.completion.logprobs,
        "old_logprobs": sample.old_logprobs,
        "ref_logprobs": sample.ref_logprobs,
        "teacher_logprobs": sample.teacher_logprobs,
        "routes": sample.completion.routes,
        "old_routes": sample.old_routes,
    }
    return {
        **_prompt_to_json(sample.prompt, numbers),
        "finish_reason": sample.completion.finish_reason,
        "advantage": sample.advantage,
        "policy_versions": sample.policy_versions,
        **({"is_stale": True} if sample.is_stale else {}),
        **{name: values for name, values in arrays.items() if values is not None},
        **({"passages": [_passage_to_json(each, numbers) for each in trajectory.passages]} if trajectory else {}),
        **({"teacher_view": _sample_to_json(sample.teacher_view, numbers)} if sample.teacher_view else {}),
        **({"teacher_tag": sample.teacher_tag} if sample.teacher_tag else {}),
    }


def _sample_from_json(values: dict[str, Any], media: list[Media]) -> Sample:
    def floats(name: str) -> Any:
        return np.array(values[name], np.float32) if name in values else None

    trajectory = None
    if "passages" in values:
        trajectory = Trajectory(tuple(_passage_from_json(passage, media) for passage in values["passages"]))
    token_ids = np.array(values["targets" if trajectory else "completion"], np.int32)
    return Sample(
        _prompt_from_json(values, media),
        Completion(
            token_ids, values["finish_reason"], floats("engine_logprobs"), trajectory, routes=values.get("routes")
        ),
        rewards=np.array(values["rewards"], np.float64),
        advantage=values["advantage"],
        old_logprobs=floats("old_logprobs"),
        old_routes=values.get("old_routes"),
        ref_logprobs=floats("ref_logprobs"),
        policy_versions=tuple(values.get("policy_versions", ())),
        is_stale=values.get("is_stale", False),
        teacher_view=_sample_from_json(values["teacher_view"], media) if "teacher_view" in values else None,
        teacher_tag=values.get("teacher_tag", ""),
        teacher_logprobs=floats("teacher_logprobs"),
    )
