"""The values of a network's parameters, which every graph built from its definition shares."""

import os
import zlib
from collections.abc import Iterable, Mapping
from typing import Protocol

import numpy as np

from darkroast.graph.core import Array, Param


class Mirror(Protocol):
    """Tensors that an engine changes in place. Where it holds a key, it is the authority."""

    def pull(self, key: str) -> Array | None: ...

    def push(self, key: str, array: Array) -> bool: ...


class Weights:
    """Arrays by key. One that nobody has set is filled when it is first read."""

    def __init__(self, seed: int | None = None) -> None:
        self.seed = int.from_bytes(os.urandom(4)) if seed is None else seed
        if self.seed < 0:  # NumPy's generators take none that is negative
            self.seed %= 2**64
        self.params: dict[str, Param] = {}
        self.version = 0  # rises with every change, so that no engine runs stale values
        self.mirror: Mirror | None = None
        self._arrays: dict[str, Array] = {}

    def declare(self, params: Mapping[str, Param]) -> None:
        for key, param in params.items():
            self.params.setdefault(key, param)

    def __getitem__(self, key: str) -> Array:
        if self.mirror and (live := self.mirror.pull(key)) is not None:
            return live
        if key not in self._arrays:
            param = self.params[key]
            # A stream for each key makes the values independent of the order of use.
            random = np.random.default_rng([self.seed, zlib.crc32(key.encode())])
            self._arrays[key] = np.asarray(param.fill(param.shape, random), np.float32)
        return self._arrays[key]

    def __setitem__(self, key: str, array: Array) -> None:
        """Take `array` over: the caller must not write to it afterwards."""
        array = np.asarray(array, np.float32, order="C").reshape(self.params[key].shape)
        if not (self.mirror and self.mirror.push(key, array)):
            self._arrays[key] = array
        self.touch()

    def update(self, arrays: Mapping[str, Array]) -> None:
        for key, array in arrays.items():
            self[key] = array

    def release(self, keys: Iterable[str]) -> None:
        """Forget arrays that the mirror has taken over."""
        for key in keys:
            self._arrays.pop(key, None)

    def touch(self) -> None:
        self.version += 1
