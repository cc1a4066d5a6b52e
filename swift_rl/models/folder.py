"""Reading and writing model folders in Hugging Face format. Weights move one tensor at a time."""

import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from swift_rl.data.model_files import read_json
from swift_rl.data.tokenizer import corrected_tokenizer_files
from swift_rl.errors import UsageError
from swift_rl.hub import MODEL_FILES

logger = logging.getLogger(__name__)

type WeightStream = Iterable[tuple[str, Tensor]]

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
WEIGHT_FILE_BYTES = 5 * 10**9


class WeightReader:
    """The safetensors files of a folder, checked for completeness and mapped rather than read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, Any] = {}
        for name in _weight_files(folder):
            try:
                file = safe_open(folder / name, framework="pt")
            except (OSError, SafetensorError) as error:
                raise UsageError(f"{folder / name} is missing or damaged: {error}") from error
            self._files.update(dict.fromkeys(file.keys(), file))

    @property
    def names(self) -> set[str]:
        return set(self._files)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._files:
            raise UsageError(f"{self.folder} has no tensor {name}, which --model's config.json calls for")
        return self._files[name].get_tensor(name)

    def trainable(self, name: str) -> Tensor:
        if not (tensor := self[name]).is_floating_point() or tensor.itemsize < 2:
            raise UsageError(f"{self.folder}: {name} is quantised ({tensor.dtype}) and cannot be trained")
        return tensor


def _weight_files(folder: Path) -> list[str]:
    """As in transformers, a single file counts before an index."""
    if (folder / _SINGLE_FILE).exists():
        return [_SINGLE_FILE]
    if not (folder / _INDEX).exists():
        raise UsageError(f"{folder} has neither {_SINGLE_FILE} nor {_INDEX}; only safetensors weights can be loaded")
    try:
        return sorted(set(read_json(folder / _INDEX)["weight_map"].values()))
    except (LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{folder / _INDEX} is damaged: {error!r}") from error


@dataclass
class WeightFile:
    """One of a model's files. Only a rank that is to write it has its `tensors`, in host memory."""

    number: int
    sizes: dict[str, int] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def write(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        save_file(self.tensors, path := folder / f"shard-{self.number}", metadata={"format": "pt"})
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read it, whatever the umask.
        return path


def weight_files(
    weights: WeightStream, is_own: Callable[[int], bool] = lambda number: True, shard_bytes: int = WEIGHT_FILE_BYTES
) -> Iterator[WeightFile]:
    file, held = WeightFile(0), 0
    for name, tensor in weights:
        if file.sizes and held + tensor.nbytes > shard_bytes:
            yield file
            file, held = WeightFile(file.number + 1), 0
        file.sizes[name], held = tensor.nbytes, held + tensor.nbytes
        if is_own(file.number):
            file.tensors[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    yield file


def index_weights(folder: Path, files: Sequence[Mapping[str, int]]) -> None:
    """Gives the written files, each described by its `sizes`, their names and an index."""
    if len(files) == 1:
        (folder / "shard-0").rename(folder / _SINGLE_FILE)
        return
    weight_map = {}
    for number, sizes in enumerate(files):
        name = f"model-{number + 1:05}-of-{len(files):05}.safetensors"
        (folder / f"shard-{number}").rename(folder / name)
        weight_map.update(dict.fromkeys(sizes, name))
    total = sum(size for sizes in files for size in sizes.values())
    (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2))


def write_weights(folder: Path, weights: WeightStream, shard_bytes: int = WEIGHT_FILE_BYTES) -> None:
    """Holds one file at a time in host memory."""
    files = []
    for file in weight_files(weights, shard_bytes=shard_bytes):
        file.write(folder)
        file.tensors.clear()
        files.append(file.sizes)
    index_weights(folder, files)


def copy_model_files(source: Path, folder: Path, dtype: str) -> None:
    """Copies a model's configuration and tokenizer, and records the precision of the weights that go with them."""
    for path in {path for pattern in MODEL_FILES for path in source.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, folder / path.name)
    config = read_json(folder / "config.json")
    config.update(dict.fromkeys({"dtype"} | ({"torch_dtype"} & config.keys()), dtype))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    try:
        for name, text in corrected_tokenizer_files(source).items():
            (folder / name).write_text(text, encoding="utf-8")
    except UsageError as error:  # No reason to lose the weights.
        logger.warning("%s; its files are copied as they are", error)
