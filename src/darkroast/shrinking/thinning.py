"""Choosing the channels that go: those that matter least for the time that they take."""

import math
from collections.abc import Iterator

import numpy as np

from darkroast.graph.core import Array
from darkroast.graph.weights import Weights
from darkroast.shrinking.channels import Strands

_STEP, _LEAST = 8, 4  # channels: counts stay multiples of a vector, down to half of one
_WIDEST_VECTOR = 16
_FLOPS_PER_VALUE = 24  # that a layer's storing and activating of one result takes as long as


class Thinning:
    def __init__(self, strands: Strands) -> None:
        self.strands, self.kept = strands, np.ones(strands.count, bool)
        graph, convolutions = strands.graph, strands.convolutions()
        flops = np.zeros(len(graph.layers))
        for node in graph.nodes:
            flops[node.layer] += graph.flops(node)
        self.flops_before, indices = int(flops.sum()), [int(x.name) for x, _ in convolutions]
        self._flops = flops[indices]
        self._values = np.array(
            [math.prod(graph.shape(x.outputs[0].value)) for x, _ in convolutions]
        )
        self._is_dense = np.array([not is_depthwise for _, is_depthwise in convolutions])
        sides = [[strands.of[x.inputs[0].name], strands.of[x.name]] for x, _ in convolutions]
        self._full = np.array([[len(own) for own in pair] for pair in sides], float).reshape(-1, 2)
        self._counts = self._full.copy()  # each convolution's inputs and outputs
        # What those lose when each family of a clan loses a strand.
        self._losses = [
            np.array([[sum((own == f[0]).sum() for f in clan) for own in pair] for pair in sides])
            for clan in strands.clans
        ]

    def _flops_at(self, counts: Array) -> float:
        inputs, outputs = (counts / self._full).T
        return float(self._flops @ (np.where(self._is_dense, inputs, 1) * outputs))

    def _time_at(self, counts: Array) -> float:
        """Part of a vector costs nearly as much as a whole one."""
        outputs = (counts[:, 1] + 3 * np.ceil(counts[:, 1] / _WIDEST_VECTOR) * _WIDEST_VECTOR) / 4
        stored = _FLOPS_PER_VALUE * float(self._values @ (outputs / self._full[:, 1]))
        return self._flops_at(np.stack([counts[:, 0], outputs], 1)) + stored

    @property
    def flops(self) -> int:
        return round(self.flops_before - float(self._flops.sum()) + self._flops_at(self._counts))

    def least_share(self) -> float:
        """Of the FLOPs, with every channel gone that can go."""
        counts = self._full.copy()
        for clan, losses in zip(self.strands.clans, self._losses):
            counts -= losses * max(len(clan[0]) - _LEAST, 0)
        return (
            self.flops_before - float(self._flops.sum()) + self._flops_at(counts)
        ) / self.flops_before

    def thin_to(self, share: float, importance: Array) -> None:
        while self.flops > share * self.flops_before:
            if not (move := min(self._moves(importance), key=lambda m: m[0], default=None)):
                return
            _, strands, self._counts = move
            self.kept[strands] = False

    def _moves(self, importance: Array) -> Iterator[tuple[float, Array, Array]]:
        """Each one's harm for the time that it saves, its strands, and the counts after it."""
        now = self._time_at(self._counts)
        for clan, losses in zip(self.strands.clans, self._losses):
            alive = [family[self.kept[family]] for family in clan]
            ranked = [own[np.argsort(importance[own], kind="stable")] for own in alive]
            count = len(alive[0])
            least = min(_STEP if count > _STEP else _LEAST, count)
            rungs = {max((count - 1) // unit * unit, least) for unit in (_STEP, _WIDEST_VECTOR)}
            for left in sorted(rungs - {count}):
                strands = np.concatenate([own[: count - left] for own in ranked])
                counts = self._counts - losses * (count - left)
                yield (
                    importance[strands].sum() / max(now - self._time_at(counts), 1),
                    strands,
                    counts,
                )


def by_magnitude(strands: Strands, weights: Weights) -> Array:
    """Importance without data: the scales and shifts, beside the others of their layers."""
    importance = np.zeros(strands.count)
    for layer in strands.normalised():
        squares = np.sum([np.square(weights[key], dtype=float) for key in strands.gates(layer)], 0)
        np.add.at(importance, strands.of[layer.name], squares / (squares.sum() or 1))
    return importance
