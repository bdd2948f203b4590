"""The heart of every convolution: some pixels times a panel of weights, summed in registers.

A panel holds the weights of a few vectors' worth of outputs, with those of one input side by side.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from darkroast.engines.native.code import Code, Int, Pointer, Vector
from darkroast.engines.native.plan import Argument, Plan, Region, Step, whole
from darkroast.graph.core import Array

# The pixels that go with a panel of so many vectors, to fill AVX2's sixteen registers.
ROWS = {1: 8, 2: 6, 3: 4}
FEW_ROWS = 4  # for what is left over; fewer would be no quicker, as each sum waits for itself


class Sums:
    def __init__(self, code: Code, rows: int, initial: Sequence[Vector]) -> None:
        self._lanes = code.lanes
        self.rows = [[code.variable(vector) for vector in initial] for _ in range(rows)]

    def add(self, inputs: Sequence[Pointer], weights: Pointer) -> None:
        """Add one input of each row, times its weights."""
        vectors = [(weights + i * self._lanes).load() for i in range(len(self.rows[0]))]
        for row, source in zip(self.rows, inputs):
            x = source.load_one()
            for total, vector in zip(row, vectors):
                total.value += x * vector


class Lookahead:
    """Fetches what will be needed next from memory, a little in each round of the arithmetic."""

    def __init__(self, start: Pointer, pace: Int) -> None:
        self._start, self._pace, self._done = start, pace, start.code.variable(start.code.int(0))

    def advance(self) -> None:
        (self._start + self._done.value).prefetch()
        self._done.value += self._pace


def heights(code: Code, left: Int, rows: int) -> Iterator[int]:
    """Emit the loop's body for a full group of rows, and for a short last one."""
    if rows <= FEW_ROWS:
        yield rows
    else:
        yield from (rows if is_full else FEW_ROWS for is_full in code.either(left > FEW_ROWS))


@dataclass(frozen=True)
class Filters:
    """Weights as (outputs, inputs, rows, columns). Each output is then scaled and shifted."""

    weights: Array
    scale: Array
    shift: Array

    def packing_arguments(self, plan: Plan) -> dict[str, Argument]:
        outputs, inputs = self.weights.shape[:2]
        return {
            "weights": np.require(self.weights, np.float32, ["C", "A"]),
            "scale": plan.by_channel(self.scale, outputs),
            "outputs": outputs,
            "inputs": inputs,
            "taps": self.weights[0, 0].size,
        }


def filter_starts(code: Code, a: Any, first: Int) -> list[Int]:
    """Where a vector's worth of filters begin. Past the last, it is repeated, with a scale of 0."""
    return [(first + lane).at_most(a.outputs - 1) * a.inputs * a.taps for lane in range(code.lanes)]


def pack(plan: Plan, filters: Filters, vectors: int, *, by_tap: bool = True) -> Region:
    """Panels, in which the inputs of each tap are together, or else the taps of each input."""
    width, depth = vectors * plan.lanes, filters.weights[0].size
    panels, arguments = whole(len(filters.weights), width), filters.packing_arguments(plan)
    if not by_tap:
        arguments |= {"inputs": depth, "taps": 1}
    packed = Region(panels * width * depth, "weights")
    plan.packing.append(Step(_pack, {}, {**arguments, "packed": packed, "width": width}, panels))
    return packed


def _pack(code: Code, a: Any) -> None:
    panel = a.packed + code.task * a.width * a.inputs * a.taps
    for column in code.range(a.width, step=code.lanes):
        first = code.task * a.width + column
        starts, scale = filter_starts(code, a, first), (a.scale + first).load()
        for channel in code.range(a.inputs):
            for tap in code.range(a.taps):
                weights = (a.weights + channel * a.taps + tap).gather(starts)
                (panel + (tap * a.inputs + channel) * a.width + column).store(weights * scale)
