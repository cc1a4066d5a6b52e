"""PyTorch's allocator, which the trainer and the engine share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from unittest.mock import patch

import torch
from vllm.device_allocator.alloc_conf import EXPANDABLE_SEGMENTS, set_alloc_conf, with_conf_flag

_SPARE_SHARE = 0.1


@contextmanager
def engine_start_up() -> Iterator[None]:
    """Keeps expandable segments off inside. Afterwards they are on, for packs of varying size, unless set to False.

    vLLM turns them off only for the pools that sleep. Its all-reduce also shares a CUDA graph's tensors with the
    other ranks, and CUDA has no handle for a tensor in such a segment.
    """
    if not torch.cuda.is_available():
        yield
        return
    # Each write must repeat the user's other options, or PyTorch resets them.
    settings = torch._C._accelerator_getAllocatorSettings()
    for_trainer = settings if EXPANDABLE_SEGMENTS in settings else with_conf_flag(settings, EXPANDABLE_SEGMENTS, True)
    set_alloc_conf(with_conf_flag(settings, EXPANDABLE_SEGMENTS, False))
    torch.cuda.empty_cache()  # PyTorch does not reuse what it has cached in expandable segments while they are off.
    try:
        yield
    finally:
        set_alloc_conf(for_trainer)


class TrainerCache:
    """vLLM empties PyTorch's cache whenever it sleeps or wakes, and the trainer must then map all its memory anew.

    That is skipped as long as the card has room for the engine beside the cache.
    """

    def __init__(self) -> None:
        self._engine_bytes, self._is_kept = 0, False

    @contextmanager
    def while_falling_asleep(self) -> Iterator[None]:
        before, _ = _free_and_total()
        with self._kept_if_there_is_room():
            yield
        self._engine_bytes = _free_and_total()[0] - before

    @contextmanager
    def while_waking(self) -> Iterator[None]:
        free, total = _free_and_total()
        self._is_kept = free - self._engine_bytes > _SPARE_SHARE * total
        with self._kept_if_there_is_room():
            yield

    def _kept_if_there_is_room(self) -> AbstractContextManager[object]:
        return patch.object(torch.accelerator, "empty_cache", lambda: None) if self._is_kept else nullcontext()


def _free_and_total() -> tuple[int, int]:
    return torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
