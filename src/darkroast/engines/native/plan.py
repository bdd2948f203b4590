"""What a graph becomes: steps, each a kernel with its arguments, over regions of memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from darkroast.graph.core import Array

LINE = 16  # floats in a cache line


def ceil_div(count: int, unit: int) -> int:
    """How many units it takes to hold `count`."""
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


@dataclass(frozen=True, eq=False)
class Region:
    """Floats whose place is chosen later.

    A passing region is shared with others that are used at other times. A reserved one is not, and
    starts as zeros. Weights are filled once, and serve every run.
    """

    size: int
    kind: Literal["passing", "reserved", "weights"] = "passing"


@dataclass(frozen=True)
class View:
    """An NHWC tensor. Its pixels may be parts of wider ones, which are `pitch` apart."""

    region: Region
    batch: int
    channels: int
    height: int
    width: int
    pitch: int
    offset: int = 0

    @property
    def pixels(self) -> int:
        return self.batch * self.height * self.width

    @property
    def start(self) -> View:
        return self

    def part(self, start: int, channels: int) -> View:
        return replace(self, offset=self.offset + start, channels=channels)

    def everywhere(self) -> View:
        """A single pixel, read for every pixel of a larger map."""
        return replace(self, pitch=0)


@dataclass(frozen=True)
class Step:
    """`kernel(code, **arguments)` writes the code, which then runs once for each task."""

    kernel: Callable[..., None]
    arguments: Mapping[str, object]
    tasks: int
    scratch: int = 0  # floats for each thread


@dataclass
class Plan:
    lanes: int
    threads: int
    optimize: str
    packing: list[Step] = field(default_factory=list)  # run once, to lay out the weights
    steps: list[Step] = field(default_factory=list)
    inputs: dict[str, View] = field(default_factory=dict)
    padded_inputs: list[PaddedNCHW] = field(default_factory=list)
    outputs: dict[str, View] = field(default_factory=dict)
    _zeros = Region(0)

    def new_view(self, batch: int, channels: int, height: int = 1, width: int = 1) -> View:
        """Kernels read and write whole vectors, so a pixel has room for that."""
        pitch = round_up(channels, self.lanes)
        pitch += LINE * (pitch % 128 == 0)  # or neighbouring pixels would fight for a cache set
        region = Region(batch * height * width * pitch)
        return View(region, batch, channels, height, width, pitch)

    def by_channel(self, values: Array, channels: int) -> Array:
        """With room for the widest read past the end."""
        padded = np.zeros(channels + 4 * self.lanes, np.float32)
        padded[:channels] = values.ravel()
        return padded

    def zeros(self, count: int) -> Region:
        """What a kernel reads in place of pixels outside the map."""
        if self._zeros.size < count + LINE:
            self._zeros = Region(count + LINE, "reserved")
        return self._zeros

    def grain(self, count: int, least: int = 1) -> int:
        """How many of `count` items make a task, so that the threads finish together."""
        return max(least, ceil_div(count, 8 * self.threads))


@dataclass(frozen=True)
class PaddedNCHW:
    """An input that stays NCHW, inside a border of zeros."""

    value: str
    region: Region
    shape: tuple[int, int, int, int]  # with the border
    corner: tuple[int, int]
