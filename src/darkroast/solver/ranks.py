"""The processes that `torchrun` started, and the averaging of their gradients."""

import atexit
import importlib
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from darkroast.errors import Error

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
            with _exchange():
                dist.broadcast_object_list(box)
        return box[0]

    def copy_leader(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors if self.world > 1 else ():
            with _exchange():
                dist.broadcast(tensor.data, 0)

    def mean(self, values: Tensor) -> Tensor:
        if self.world > 1:
            with _exchange():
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
        with _exchange():
            buckets.finish(self.world)


@contextmanager
def _exchange() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise Error(
            f"an exchange with the other processes failed: {error}",
            hint="if one of them died, --resume goes on from the last snapshot",
        ) from error


def _join(device: torch.device) -> None:
    # Imported later, its default arguments would keep the group alive after `_leave`.
    importlib.import_module("torch.distributed.nn")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store, rank, world = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
    # torchrun's store outlives a restart, and still holds the addresses of the workers that died.
    fresh = dist.PrefixStore(_name_attempt(store, rank, world), store)  # type: ignore[attr-defined]
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=fresh, rank=rank, world_size=world)
    atexit.register(_leave)


def _leave() -> None:
    """Gloo's threads free tensors late, and abort the process if Python is shutting down."""
    if dist.is_initialized():
        dist.destroy_process_group()


def _name_attempt(store: Any, rank: int, world: int) -> str:
    """Agree on a new name. torchrun's count of restarts will not do: it differs between nodes."""
    name = uuid.uuid4().hex
    if rank:
        store.set(f"darkroast/asks/{rank}", name)
        name = bytes(store.get(f"darkroast/answer/{name}")).decode()
        store.set(f"{name}/knows/{rank}", "yes")
        return name
    deadline = time.monotonic() + store.timeout.total_seconds()
    for other in range(1, world):
        while not store.check([f"{name}/knows/{other}"]):
            if time.monotonic() > deadline:
                raise Error(f"rank {other} did not join the job", hint="see that process's log")
            store.set(f"darkroast/answer/{store.get(f'darkroast/asks/{other}').decode()}", name)
            time.sleep(0.05)
    return name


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
