import pytest
import torch

from swift_rl.backends.offload import Offloader


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_views_outlive_an_offload_and_see_the_latest_values(device):
    buffer, kept = torch.arange(6.0, device=device), torch.ones(2, device=device)
    view = buffer[2:4]
    memory = Offloader([view, buffer[4:], kept[:1]], but_not=[kept])
    for expected in ([3, 4], [4, 5]):
        buffer += 1
        for _ in range(2):
            memory.offload()
        assert buffer.untyped_storage().nbytes() == 0
        assert kept.tolist() == [1, 1]
        memory.reload()
        assert view.tolist() == expected
    buffer += 1
    memory.reload()
    assert view.tolist() == [5, 6]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_copies_beside_other_work_lose_nothing(device, monkeypatch):
    monkeypatch.setattr("swift_rl.backends.offload._COPY_BYTES", 2**16 + 4)
    tensors = [torch.arange(size, device=device) for size in (2**20, 3, 2**14)]
    memory = Offloader(tensors)
    for turn in range(1, 20):
        torch._foreach_add_(tensors, 1)
        memory.offload(wait=False)
        others = [torch.full_like(torch.empty(2**20, device=device), -1)]
        with memory.reloading():
            others.clear()
        assert all(torch.equal(tensor, torch.arange(len(tensor), device=device) + turn) for tensor in tensors)


def test_what_need_not_be_kept_comes_back_usable():
    buffer = torch.ones(4)
    memory = Offloader([buffer], keep=False)
    memory.offload()
    assert buffer.untyped_storage().nbytes() == 0
    memory.reload()
    assert buffer.fill_(2).sum() == 8
