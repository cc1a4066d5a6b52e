"""vLLM's communicator for weights, joined by NCCL's own id: its other rendezvous unpickles what a peer sends.

Its weight-transfer engines are not used, because they have no gloo and no deadline.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
from vllm.distributed.weight_transfer.nccl_common import uid_init_process_group


def new_id() -> bytes:
    return bytes(NCCLLibrary().ncclGetUniqueId().internal)


def join(
    nccl_id: bytes, rank: int, size: int, device: torch.device
) -> tuple[Callable[[Tensor], None], Callable[[], None]]:
    """A broadcast from rank 0, which returns once it is done, and a way to abort it."""
    communicator, stream = uid_init_process_group(nccl_id, rank, size, device), torch.cuda.Stream(device)

    def broadcast(tensor: Tensor) -> None:
        communicator.broadcast(
            tensor, 0, stream
        )  # On its own stream, so that the trainer does not wait for a lost peer.
        stream.synchronize()

    return broadcast, communicator.destroy
