"""Saves by several ranks, which are threads here, with a stand-in for the trainer."""

import errno
import math
import pickle
import shutil
import threading
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from scripts.benchmark.simulated_ranks import on_ranks
from swift_rl.backends.state import Block, StatePart
from swift_rl.checkpoints import optimizer_state, save
from swift_rl.checkpoints.checkpointer import Checkpointer
from swift_rl.checkpoints.folder import Checkpoint, DamagedCheckpoint
from swift_rl.checkpoints.pending import read_pending
from swift_rl.checkpoints.progress import Progress
from swift_rl.checkpoints.run_folder import RunFolder
from swift_rl.errors import SwiftRLError
from swift_rl.models import WeightReader
from swift_rl.models.folder import weight_files
from tests.command.runs import plain_distributed_checkpoint
from tests.shares import share_of, whole
from tests.trainers import steps

SHAPES = {"matrix": (7, 5), "vector": (3,), "stack": (2, 3, 4), "scalar": ()}
WEIGHTS = {name: torch.arange(math.prod(shape)).view(shape) + 0.5 for name, shape in SHAPES.items()}


class Optimizer:
    """Each rank has an equal run of every tensor, as under ZeRO-3."""

    state_kinds, steps_taken = ("exp_avg",), 0

    def __init__(self, ranks):
        self.parts = []
        for name, tensor in WEIGHTS.items():
            size = -(-tensor.numel() // ranks.size)
            start = ranks.rank * size
            own = torch.nn.functional.pad(-tensor.flatten(), (0, size * ranks.size))[start : start + size]
            blocks = list(Block.whole(name, tensor.shape).cut(start, start + size))
            self.parts.append(StatePart(size, blocks, lambda _, own=own: own, lambda _, new, own=own: own.copy_(new)))

    def state_parts(self):
        return iter(self.parts)

    def resume_after(self, steps_taken):
        self.steps_taken = steps_taken


@pytest.fixture(autouse=True)
def small_files():
    with (
        patch.object(save, "weight_files", partial(weight_files, shard_bytes=100)),
        patch.object(save, "_RELAY_BYTES", 500),
        patch.object(optimizer_state, "_FILE_BYTES", 30),
    ):
        yield


def checkpointer_of(ranks, folder, **flags):
    run_folder = RunFolder(folder)
    if ranks.is_main:
        run_folder.keep()
    watchdog = SimpleNamespace(phase=lambda *_, **__: nullcontext(), beat=lambda: None)
    backend = SimpleNamespace(optimizer=Optimizer(ranks), lora=None, export_weights=WEIGHTS.items)
    backend.optimizer_memory = SimpleNamespace(reload=lambda: None)
    unused = {"unused": torch.ones(2)} if ranks.is_main else {}
    config = steps.make_config(model="model", **flags)
    return Checkpointer(config, ranks, watchdog, backend, folder, run_folder, {}, None, {"config.json": b"{}"}, unused)


def progress_of(ranks, step=1):
    return Progress("", step=step, pending=share_of(steps.make_samples(), ranks))


def assert_is_whole(folder):
    checkpoint, weights = Checkpoint.open(folder), WeightReader(folder)
    torch.testing.assert_close({name: weights[name] for name in weights.names}, WEIGHTS | {"unused": torch.ones(2)})
    state = plain_distributed_checkpoint(checkpoint.state_folder / "optimizer")
    assert {name: state[f"exp_avg/{name}"].neg().view(shape).tolist() for name, shape in SHAPES.items()} == {
        name: tensor.tolist() for name, tensor in WEIGHTS.items()
    }
    assert not list(folder.parent.glob(".incomplete*"))
    return checkpoint


def test_blocks_cover_any_run_of_elements_exactly():
    for seed in range(200):
        random = np.random.default_rng(seed)
        shape = tuple(random.integers(1, 5, random.integers(4)).tolist())
        tensor = torch.arange(math.prod(shape)).view(shape)
        start, stop = sorted(random.integers(tensor.numel() + 3, size=2).tolist())
        flat = torch.full([stop - start], -1)
        for block in (blocks := list(Block.whole("", shape).cut(start, stop))):
            block.within(flat).copy_(block.of_whole(tensor))
        assert flat.tolist() == [n if n < tensor.numel() else -1 for n in range(start, stop)] and len(blocks) <= 3


@pytest.mark.parametrize("readers", [1, 3, 5])
def test_every_rank_writes_its_share_and_any_number_of_ranks_reads_it(tmp_path, readers):
    on_ranks(3, lambda ranks: checkpointer_of(ranks, tmp_path).save(progress_of(ranks)))
    checkpoint = assert_is_whole(tmp_path / "checkpoint-1")
    assert {path.name.split("_")[2] for path in checkpoint.state_folder.glob("optimizer/*.distcp")} == set("012")
    assert len(list(checkpoint.folder.glob("model-*.safetensors"))) == 3

    def resume(ranks):
        optimizer, expected = Optimizer(ranks), Optimizer(ranks)
        for part in optimizer.parts:
            part.read("").fill_(9)
        optimizer_state.load_state(optimizer, checkpoint)
        assert [part.read("").tolist() for part in optimizer.parts] == [p.read("").tolist() for p in expected.parts]
        pending = read_pending(checkpoint, ranks)
        return whole(pending, [(s.completion.token_ids.tolist(), s.advantage, s.prompt.id) for s in pending])

    expected = [(s.completion.token_ids.tolist(), s.advantage, s.prompt.id) for s in steps.make_samples()]
    assert on_ranks(readers, resume) == [expected] * readers


def test_without_a_shared_file_system_the_files_go_through_rank_0(tmp_path, caplog):
    def work(ranks):
        (folder := tmp_path / f"node{ranks.rank // 2}").mkdir(exist_ok=True)
        checkpointer = checkpointer_of(ranks, folder)
        assert "2 of the 4 ranks cannot see" in caplog.text
        return checkpointer.save(progress_of(ranks))

    (folder,) = set(on_ranks(4, work))
    assert_is_whole(folder)
    assert not list((tmp_path / "node1").iterdir())


@pytest.mark.parametrize("apart", [False, True])
def test_one_rank_s_full_disk_fails_the_save_on_all_and_leaves_everything_as_it_was(tmp_path, apart):
    write, is_full = optimizer_state.StateFile.write, []

    def filling(file, folder):
        if is_full and file.label == "2_1":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, folder)

    def work(ranks):
        checkpointer = checkpointer_of(ranks, tmp_path / ("other" if apart and ranks.rank else "run"))
        checkpointer.save(progress_of(ranks))
        is_full.append(before := ranks.from_main(lambda: sorted(tmp_path.rglob("*"))))
        with pytest.raises(SwiftRLError, match=r"checkpoint-2: .*No space.*Earlier checkpoints are untouched"):
            checkpointer.save(progress_of(ranks, 2))
        assert sorted(tmp_path.rglob("*")) == before

    with patch.object(optimizer_state.StateFile, "write", filling):
        on_ranks(3, work)


@pytest.mark.parametrize("vanishes", [False, True])
def test_a_background_save_counts_only_once_every_rank_has_written(tmp_path, vanishes):
    write, disk = optimizer_state.StateFile.write, threading.Event()

    def slow(file, folder):
        assert file.label != "1_0" or disk.wait(30)
        return write(file, folder)

    def work(ranks):
        checkpointer, progress = checkpointer_of(ranks, tmp_path), progress_of(ranks)
        checkpointer.begin_saving(progress)
        progress.step, state = 2, [part.read("") for part in checkpointer.backend.optimizer.parts]
        torch._foreach_add_(state, 0 if vanishes else 1)  # As the next step does.
        checkpointer.poll(progress)
        assert checkpointer.last_saved is None and not list(tmp_path.glob("checkpoint-*"))
        ranks.from_main(lambda: vanishes and shutil.rmtree(tmp_path / ".incomplete-1/iter_0000001/pending"))
        disk.set()
        while not checkpointer.last_saved:
            checkpointer.poll(progress)

    with patch.object(optimizer_state.StateFile, "write", slow):
        on_ranks(2, work)
    (folder,) = tmp_path.glob("checkpoint-*")
    assert Progress.read(assert_is_whole(folder)).step == 1 + vanishes


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_damaged_state_is_named_and_its_index_runs_no_code(tmp_path):
    def work(ranks):
        checkpoint = Checkpoint.open(checkpointer_of(ranks, tmp_path).save(progress_of(ranks)))
        folder = checkpoint.state_folder / "optimizer"
        (data := folder / "__0_0_0.distcp").write_bytes(bytes(data.stat().st_size))
        with pytest.raises(DamagedCheckpoint, match="optimizer is damaged"):
            optimizer_state.load_state(Optimizer(ranks), checkpoint)
        (folder / ".metadata").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
        with pytest.raises(DamagedCheckpoint, match=r"cannot read \.metadata .*open"):
            optimizer_state.load_state(Optimizer(ranks), checkpoint)
        assert not (tmp_path / "ran").exists()
        (checkpoint.state_folder / "pending/rank0.safetensors").unlink()
        with pytest.raises(DamagedCheckpoint, match="0 of its rollout's 12 samples"):
            read_pending(checkpoint, ranks)

    on_ranks(1, work)
