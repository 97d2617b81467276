"""Data-parallel training under `torchrun`. Every function also works without a process group.

Each rank samples the same batch, embeds its own shard of it, and gathers the other shards. Every
rank therefore sees all negatives and computes the same loss.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from nearshot.errors import UsageError

PROCESS_GROUP_TIMEOUT = timedelta(days=1)  # The other ranks wait while rank 0 embeds the dataset.


@contextmanager
def init_process_group(device: str) -> Iterator[None]:
    """Join the process group for the duration of the block, if `torchrun` started this process.

    Raises:
        UsageError: `device` is "cuda", and this machine has fewer GPUs than ranks.
    """
    if not dist.is_available() or not dist.is_torchelastic_launched() or dist.is_initialized():
        yield
        return
    if device == "cuda":
        gpu_count = torch.cuda.device_count()
        local_world_size = int(os.environ["LOCAL_WORLD_SIZE"])
        if local_world_size > gpu_count:
            raise UsageError(
                f"--nproc-per-node is {local_world_size}, but this machine has {gpu_count} GPU(s). "
                f"Pass --nproc-per-node {gpu_count}."
            )
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=PROCESS_GROUP_TIMEOUT)
    try:
        yield
    finally:
        dist.destroy_process_group()


def get_world_size() -> int:
    """Return the number of ranks, which is 1 without a process group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    """Return this process's rank, which is 0 without a process group."""
    return dist.get_rank() if get_world_size() > 1 else 0


def is_main_process() -> bool:
    """Return whether this is rank 0, the only process that writes files and reports progress."""
    return int(os.environ.get("RANK", get_rank())) == 0


def get_shard_slice(row_count: int) -> slice:
    """Return this rank's part of `row_count` rows. Sizes differ by at most one, and may be 0."""
    rank, world_size = get_rank(), get_world_size()
    return slice(row_count * rank // world_size, row_count * (rank + 1) // world_size)


def gather_shards(shard: Tensor, row_count: int) -> Tensor:
    """Return all `row_count` rows, detached, given this rank's `get_shard_slice` of them."""
    if get_world_size() == 1:
        return shard.detach()
    # An all-reduce into zeros allows shards of unequal length, which all_gather on gloo does not.
    gathered = shard.new_zeros(row_count, *shard.shape[1:])
    shard_slice = get_shard_slice(row_count)
    gathered[shard_slice] = shard.detach()[: shard_slice.stop - shard_slice.start]
    dist.all_reduce(gathered)
    return gathered


def sum_gradients(parameters: Iterable[Tensor]) -> None:
    """Replace the gradient of each of `parameters` with its sum over all ranks."""
    if get_world_size() == 1:
        return
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    requests = [dist.all_reduce(gradient, async_op=True) for gradient in gradients]
    for request in requests:
        request.wait()


def broadcast_object[Value](value: Value | None) -> Value:
    """Return rank 0's picklable `value` on every rank. The other ranks pass None."""
    objects = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(objects, src=0, device=torch.device("cpu"))
    return cast(Value, objects[0])


def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Overwrite `tensors` in place with rank 0's values."""
    if get_world_size() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, src=0)
