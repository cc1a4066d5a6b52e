"""Opens what a source names: a file, a folder, or a dataset on a hub."""

import glob
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift_rl.config.sources import HUB_ID, Source
from swift_rl.data.tables import ArrowTable, Table, TextTable
from swift_rl.data.text_files import TEXT_SUFFIXES, IsHeader, format_suffix
from swift_rl.errors import UsageError, one_line

logger = logging.getLogger(__name__)

_FILE_SUFFIXES = (*TEXT_SUFFIXES, ".parquet")


@dataclass(frozen=True)
class Preset:
    """What ms-swift's example scripts take for granted about a hub id."""

    hub: str = "hf"
    subset: str | None = None
    instruction: str = ""


_PRESETS = {
    "open-r1/DAPO-Math-17k-Processed": Preset(subset="all"),
    "modelscope/gsm8k": Preset(hub="ms", subset="main"),
    "AI-ModelScope/clevr_cogen_a_train": Preset(
        hub="ms",
        instruction=" Reason inside <think> </think> tags, then give the number inside <answer> </answer> tags.",
    ),
}


def preset_of(source: Source) -> Preset:
    return _PRESETS.get(source.path, Preset())


def open_source(source: Source, is_header: IsHeader, *, use_hf: bool, hub_token: str | None) -> list[Table]:
    path, preset = Path(source.path), preset_of(source)
    if path.is_file():
        if source.subsets:
            raise UsageError(f"{path} is a file, so it has no subset {source.subsets[0]!r}")
        return [_open_file(path, is_header)]
    if path.is_dir():
        location = str(path)
    elif path.exists():
        raise UsageError(f"{path} is not a regular file; every rank must be able to read it")
    elif not source.hub and (format_suffix(path) in _FILE_SUFFIXES or not HUB_ID.fullmatch(source.path)):
        raise UsageError(f"dataset {path}: no such file or folder")
    elif (source.hub or (preset.hub if use_hf else "ms")) == "ms":
        location = _download_from_modelscope(source.path, hub_token)
    else:
        location = source.path

    tables: list[Table] = []
    for subset in source.subsets or (preset.subset,):
        name = f"{source.path}:{subset}" if subset else source.path
        try:
            tables += _open_repository(location, subset, name, is_header, hub_token)
        except Exception as error:  # `datasets` passes on whatever the network, the hub or Arrow raise.
            what = "cannot be loaded" if Path(location).exists() else "is not a path, and Hugging Face did not give it"
            raise UsageError(f"dataset {name} {what}: {_with_cause(error)}") from error
    return tables


def _open_file(path: Path, is_header: IsHeader) -> Table:
    suffix = format_suffix(path)
    if suffix in TEXT_SUFFIXES:
        return TextTable(path, is_header, str(path))
    if suffix != ".parquet":
        raise UsageError(f"{path}: a dataset file's name must end in one of {', '.join(_FILE_SUFFIXES)}")

    import datasets
    import pyarrow.parquet

    try:
        if not pyarrow.parquet.read_metadata(path).num_rows:
            raise ValueError("it has no rows")
        return ArrowTable(datasets.Dataset.from_parquet(glob.escape(str(path))), str(path))
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise UsageError(f"{path}: cannot be read as Parquet: {_with_cause(error)}") from error


def _open_repository(
    location: str, subset: str | None, name: str, is_header: IsHeader, token: str | None
) -> list[Table]:
    """`datasets` knows which files make up a subset's split. Text files among them are then read like any other."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # A usage report.
    folder = Path(location)
    if subset and (folder / subset).is_dir() and subset not in datasets.get_dataset_config_names(location):
        return _open_repository(str(folder / subset), None, name, is_header, token)
    if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
        if subset:
            raise ValueError("a folder written by save_to_disk has no subsets")
        saved = datasets.load_from_disk(location)
        return [ArrowTable(saved[_choose_split(saved, name)] if isinstance(saved, dict) else saved, name)]

    builder = datasets.load_dataset_builder(location, subset, token=token)
    # Offline, a dataset comes from the cache, which lists splits but no files.
    files = builder.config.data_files or dict.fromkeys(builder.info.splits, ())
    split = _choose_split(files, name)
    if files[split] and all(format_suffix(Path(file)) in TEXT_SUFFIXES for file in files[split]):
        downloads = datasets.DownloadManager(download_config=datasets.DownloadConfig(token=token))
        return [
            TextTable(Path(copy), is_header, file if folder.is_dir() else f"{name}/{Path(file).name}")
            for file, copy in zip(files[split], downloads.download(list(files[split])), strict=True)
        ]
    builder.download_and_prepare()
    return [ArrowTable(builder.as_dataset(split), name)]


def _choose_split(splits: dict[Any, Any], name: str) -> str:
    names = [str(split) for split in splits]
    if "train" in names:
        if len(names) > 1:
            logger.info("%s: using the train split, of %s", name, ", ".join(names))
        return "train"
    if len(names) > 1:
        raise ValueError(f"it has no train split, only {', '.join(names)}; name one split's files instead")
    return names[0]


def _download_from_modelscope(dataset_id: str, token: str | None) -> str:
    try:
        from modelscope import dataset_snapshot_download
    except ImportError as error:
        raise UsageError(
            f"dataset {dataset_id} is not a path, and fetching it from ModelScope needs `pip install modelscope`; "
            f"for Hugging Face, write hf::{dataset_id}"
        ) from error
    try:
        return dataset_snapshot_download(dataset_id, token=token)
    except Exception as error:
        raise UsageError(
            f"dataset {dataset_id} is not a path, and ModelScope did not give it: {_with_cause(error)}"
        ) from error


def _with_cause(error: BaseException) -> str:
    return ": ".join(map(one_line, filter(None, (error, error.__cause__))))[:500]
