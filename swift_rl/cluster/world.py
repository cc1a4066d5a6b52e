"""The ranks of a run, connected by torch.distributed."""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from swift_rl.cluster.ranks import Ranks, Reduction
from swift_rl.cluster.schedulers import leaves_gpus_idle
from swift_rl.errors import UsageError

# The watchdog decides when waiting has gone on too long: only it knows whether another rank is still working.
_NO_TIMEOUT = timedelta(days=30)
_CONNECTING_ELEMENTS = 2**20


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise UsageError(f"NPROC_PER_NODE asks for more ranks than the {count} GPU(s) that are visible")
    return torch.device("cuda", index)


def use_local_device() -> None:
    """Makes the rank's GPU current here, and in every thread that is started later, by whomever: CUDA starts each
    thread on GPU 0."""
    if (device := local_device()).type != "cuda":
        return

    def on_first_call(*_: Any) -> None:
        sys.setprofile(None)
        with suppress(RuntimeError):  # The GPU has failed, and this thread may be the one that is to report it.
            torch.cuda.set_device(device)

    if leaves_gpus_idle(count := torch.cuda.device_count()):
        advice = "to use them all, set NPROC_PER_NODE and leave LOCAL_RANK unset"
        print(f"warning: some of this node's {count} GPUs have no rank; {advice}", file=sys.stderr)
    torch.cuda.set_device(device)
    threading.setprofile(on_first_call)
    os.register_at_fork(after_in_child=lambda: threading.setprofile(None))  # CUDA does not survive a fork.
    # Importing vLLM does this, which would not count if a plugin were the first to import it.
    torch.backends.cuda.enable_cudnn_sdp(False)


def connect_store() -> dist.Store:
    """The store at which the ranks meet. A process on its own needs no port."""
    if "RANK" not in os.environ:
        return dist.HashStore()
    store, _, _ = next(dist.rendezvous("env://"))
    return store


def join_process_group(store: dist.Store | None = None, timeout: timedelta = _NO_TIMEOUT) -> None:
    """Sets up torch.distributed, unless the caller has."""
    if dist.is_initialized():
        return
    store, device = store or connect_store(), local_device()
    for name, alone in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        os.environ.setdefault(name, alone)  # vLLM reads them
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=dist.PrefixStore("process_group", store),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timeout,
    )


class World(Ranks):
    """`waiting` is entered whenever this rank waits for the others."""

    def __init__(
        self,
        store: dist.Store | None = None,
        timeout_seconds: float | None = None,
        waiting: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.timeout = timedelta(seconds=timeout_seconds) if timeout_seconds else _NO_TIMEOUT
        join_process_group(store, self.timeout)
        self.rank, self.size, self.device = dist.get_rank(), dist.get_world_size(), local_device()
        self._host_group: Any = dist.new_group(backend="gloo", timeout=self.timeout)
        self._waiting = waiting

    def connect(self, group: Any, all_to_all: bool = False) -> None:
        """NCCL makes a group's communicator, and its buffers, only when they are first used."""
        values = torch.zeros(group.size(), _CONNECTING_ELEMENTS // group.size(), device=self.device)
        for tensor in (values[0, :1], values):  # Small and large ones take different paths.
            dist.all_reduce(tensor, group=group)
        if all_to_all:
            dist.all_to_all_single(torch.empty_like(values), values, group=group)

    def all_reduce(self, values: NDArray[Any], reduction: Reduction) -> NDArray[Any]:
        if self.size == 1 or not values.size:
            return values
        tensor = torch.tensor(values)
        with self._waiting():
            dist.all_reduce(tensor, getattr(dist.ReduceOp, reduction.upper()), self._host_group)
        return tensor.numpy()

    def all_to_all(self, parcels: Mapping[int, bytes]) -> dict[int, memoryview]:
        if self.size == 1:
            return {}
        outgoing = [parcels.get(rank, b"") for rank in range(self.size)]
        sent_sizes, sizes = list(map(len, outgoing)), torch.empty(self.size, dtype=torch.long)
        sent = torch.from_numpy(np.frombuffer(bytearray().join(outgoing), np.uint8))
        with self._waiting():
            dist.all_to_all_single(sizes, torch.tensor(sent_sizes), group=self._host_group)
            received = torch.empty(int(sizes.sum()), dtype=torch.uint8)
            dist.all_to_all_single(received, sent, sizes.tolist(), sent_sizes, self._host_group)
        data, ends = received.numpy().data, enumerate(zip(sizes.tolist(), sizes.cumsum(0).tolist(), strict=True))
        return {rank: data[end - size : end] for rank, (size, end) in ends if size}
