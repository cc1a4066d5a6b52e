"""Frees tensors' device memory for a while, without disturbing the views that Megatron keeps of them."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

_COPY_BYTES = 2**28
"""Queued at a time, which is about 5 ms. A step's own small copies wait behind all that is queued."""


def host_tensor(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros, pinned if `device` is a GPU. PyTorch's own pinned memory would round the size up to a power of two."""
    tensor = torch.zeros(size, dtype=dtype)
    if device.type == "cuda" and size:
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
        weakref.finalize(tensor.untyped_storage(), runtime.cudaHostUnregister, tensor.data_ptr()).atexit = False
    return tensor


class Offloader:
    """Moves whole storages to pinned host memory and back. With `keep=False` they come back undefined."""

    def __init__(self, tensors: Iterable[Tensor], *, keep: bool = True, but_not: Iterable[Tensor] = ()) -> None:
        excluded = {tensor.untyped_storage().data_ptr() for tensor in but_not}
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._storages = [(storage, storage.nbytes()) for key, storage in storages.items() if key not in excluded]
        self._keep = keep
        self._host: Sequence[Tensor] = ()
        self._away = False
        on_gpu = keep and any(storage.device.type == "cuda" for storage, _ in self._storages)
        self._stream = torch.cuda.Stream() if on_gpu else None
        self._copier = ThreadPoolExecutor(1, "offload")
        self._under_way: Future[None] | None = None

    @property
    def nbytes(self) -> int:
        return sum(size for _, size in self._storages)

    def offload(self, *, wait: bool = True) -> None:
        """Without `wait`, the device works on meanwhile, and the memory is free only once the copy has ended."""
        if not self._away:
            if self._keep and self._storages:
                storages, sizes = zip(*self._storages, strict=True)
                self._host = self._host or host_tensor(sum(sizes), torch.uint8, storages[0].device).split(sizes)
            self._begin(self._leave)
            self._away = True
        if wait:
            self._finish()

    def reload(self) -> None:
        with self.reloading():
            pass

    @contextmanager
    def reloading(self) -> Iterator[None]:
        """The tensors come back beside the work inside, which must not use them."""
        self._finish()
        if self._away:
            for storage, size in self._storages:
                storage.resize_(size)
            self._begin(lambda: self._copy(to_host=False))
            self._away = False
        try:
            yield
        finally:
            self._finish()

    def _begin(self, work: Callable[[], None]) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        self._under_way = self._copier.submit(work)

    def _finish(self) -> None:
        under_way, self._under_way = self._under_way, None
        if under_way:
            under_way.result()

    def _leave(self) -> None:
        self._copy(to_host=True)
        for storage, _ in self._storages:
            storage.resize_(0)

    def _copy(self, to_host: bool) -> None:
        queued = 0
        with self._stream or nullcontext():
            for host, (storage, _) in zip(self._host, self._storages, strict=self._keep):
                for pieces in zip(host.split(_COPY_BYTES), _bytes(storage).split(_COPY_BYTES), strict=True):
                    target, source = pieces if to_host else pieces[::-1]
                    target.copy_(source, non_blocking=True)
                    if self._stream and (queued := queued + len(source)) >= _COPY_BYTES:
                        self._stream.synchronize()
                        queued = 0
        if self._stream:
            self._stream.synchronize()


def _bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
