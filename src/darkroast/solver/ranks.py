"""The processes that `torchrun` started, and the averaging of their gradients."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")

_BUCKET_VALUES = 2**22


class Ranks:
    """One process alone is a group too, in which nothing is sent."""

    def __init__(self, device: torch.device) -> None:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
            _join(device)
        is_joined = dist.is_available() and dist.is_initialized()
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if is_joined else (0, 1)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def from_leader(self, item: Item) -> Item:
        box = [item]
        if self.world > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def copy_leader(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors if self.world > 1 else ():
            dist.broadcast(tensor.data, 0)

    def mean(self, values: Tensor) -> Tensor:
        if self.world > 1:
            dist.all_reduce(values)
        return values / self.world

    @contextmanager
    def averaging(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Average the gradients of a backward pass in the block, bucket by bucket as they
        appear.
        """
        if self.world == 1:
            yield
            return
        buckets = _Buckets(tensors)
        hooks = [
            tensor.register_post_accumulate_grad_hook(partial(buckets.arrived, index))
            for index, bucket in enumerate(buckets.members)
            for tensor in bucket
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        buckets.finish(self.world)


def _join(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")


class _Buckets:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.members: list[list[Tensor]] = []
        room = 0
        for tensor in reversed(tensors):  # the order of the backward pass
            if room <= 0:
                self.members.append([])
                room = _BUCKET_VALUES
            self.members[-1].append(tensor)
            room -= tensor.numel()
        self._waiting = [len(bucket) for bucket in self.members]
        self._sent: list[tuple[Tensor, Any]] = []

    def arrived(self, index: int, tensor: Tensor) -> None:
        self._waiting[index] -= 1
        # Every process must send in the same order, so a bucket waits for those before it.
        while len(self._sent) < len(self.members) and not self._waiting[len(self._sent)]:
            self._send()

    def _send(self) -> None:
        bucket = self.members[len(self._sent)]
        flat = torch.cat(
            [(torch.zeros_like(t) if t.grad is None else t.grad).flatten() for t in bucket]
        )
        self._sent.append((flat, dist.all_reduce(flat, async_op=True)))

    def finish(self, world: int) -> None:
        while len(self._sent) < len(self.members):
            self._send()
        for bucket, (flat, work) in zip(self.members, self._sent):
            work.wait()
            for tensor, part in zip(bucket, flat.div_(world).split([t.numel() for t in bucket])):
                tensor.grad = part.view(tensor.shape)
