"""GEMM, the heart of every convolution: MR pixels times a panel of weights, in registers.

A panel holds the weights of a few vectors' worth of outputs, with those of one input side by side.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from darkroast.engines.native.arguments import Struct
from darkroast.engines.native.code import Code, Int, Pointer, Vector
from darkroast.engines.native.plan import Plan, Region, Step, ceil_div
from darkroast.graph.core import Array

# The pixels that go with a panel of so many vectors, to fill AVX2's sixteen registers.
MR = {1: 8, 2: 6, 3: 4}
SHORT_MR = 4  # for what is left over; fewer would be no quicker, as each sum waits for itself


class Accumulators:
    def __init__(self, code: Code, rows: int, initial: Sequence[Vector]) -> None:
        self._lanes = code.lanes
        self.rows = [[code.variable(vector) for vector in initial] for _ in range(rows)]

    def add(self, inputs: Sequence[Pointer], weights: Pointer) -> None:
        """Add one input of each row, times its weights."""
        vectors = [(weights + i * self._lanes).load() for i in range(len(self.rows[0]))]
        for row, source in zip(self.rows, inputs):
            x = source.load_broadcast()
            for total, vector in zip(row, vectors):
                total.value += x * vector


class Prefetcher:
    """Fetches what will be needed next from memory, a little in each round of the arithmetic."""

    def __init__(self, start: Pointer, pace: Int) -> None:
        self._start, self._pace, self._done = start, pace, start.code.variable(start.code.int(0))

    def advance(self) -> None:
        (self._start + self._done.value).prefetch()
        self._done.value += self._pace


def heights(code: Code, left: Int, rows: int) -> Iterator[int]:
    """Emit the loop's body for a full group of rows, and for a short last one."""
    if rows <= SHORT_MR:
        yield rows
    else:
        yield from (rows if is_full else SHORT_MR for is_full in code.either(left > SHORT_MR))


@dataclass(frozen=True)
class ConvWeights:
    """Weights as (outputs, inputs, rows, columns). Each output is then scaled and shifted."""

    weights: Array
    scale: Array
    shift: Array

    def unpacked(self, plan: Plan) -> dict[str, object]:
        outputs, inputs = self.weights.shape[:2]
        return {
            "weights": np.require(self.weights, np.float32, ["C", "A"]),
            "scale": plan.by_channel(self.scale, outputs),
            "outputs": outputs,
            "inputs": inputs,
            "taps": self.weights[0, 0].size,
        }


class Unpacked(Struct):
    """`ConvWeights`, as a packing kernel sees them."""

    weights: Pointer
    scale: Pointer
    outputs: Int
    inputs: Int
    taps: Int

    def load(self, first: Int, channel: Int, tap: Int) -> Vector:
        """Of a vector's worth of outputs. Past the last, it is repeated, with a scale of 0."""
        outputs = [(first + lane).at_most(self.outputs - 1) for lane in range(first.code.lanes)]
        starts = [output * self.inputs * self.taps for output in outputs]
        weights = (self.weights + channel * self.taps + tap).gather(starts)
        return weights * (self.scale + first).load()


def pack(plan: Plan, filters: ConvWeights, vectors: int, *, by_tap: bool = True) -> Region:
    """Panels, in which the inputs of each tap are together, or else the taps of each input."""
    width, depth = vectors * plan.lanes, filters.weights[0].size
    panels, arguments = ceil_div(len(filters.weights), width), filters.unpacked(plan)
    if not by_tap:
        arguments |= {"inputs": depth, "taps": 1}
    packed = Region(panels * width * depth, "weights")
    plan.packing.append(
        Step(_pack, {"source": arguments, "packed": packed, "width": width}, panels)
    )
    return packed


def _pack(code: Code, source: Unpacked, packed: Pointer, width: Int) -> None:
    panel = packed + code.task * width * source.inputs * source.taps
    for column in code.range(width, step=code.lanes):
        for channel in code.range(source.inputs):
            for tap in code.range(source.taps):
                weights = source.load(code.task * width + column, channel, tap)
                (panel + (tap * source.inputs + channel) * width + column).store(weights)
