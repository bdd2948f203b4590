"""Winograd's three transforms of a tile of vectors, in few operations.

Points that come in opposite pairs share their even and odd terms, so a dense matrix is a sparse one
and a butterfly: 12 operations for six values, in place of 22.
"""

from collections.abc import Sequence
from functools import cache, reduce
from operator import add
from typing import NamedTuple, TypeAlias

import numpy as np

from darkroast.engines.native.code import Vector
from darkroast.graph.core import Array
from darkroast.passes.winograd import transforms

Tile: TypeAlias = Sequence[Sequence[Vector]]


class Form(NamedTuple):
    """The sides of a tile of the output and of the kernel."""

    m: int
    r: int

    @property
    def n(self) -> int:
        """The side of a tile of the input."""
        return self.m + self.r - 1


# Form(6, 3) is 3 % faster on whole nets, for four times the error.
FORMS = Form(2, 3), Form(3, 3), Form(4, 3), Form(2, 5), Form(4, 5)


@cache
def _factors(form: Form) -> tuple[list[Array], list[Array], list[Array]]:
    """The matrices to apply in turn to the input, to the kernel and to the output."""
    into, kernel, back = transforms(form.n, form.r)
    butterfly = np.eye(form.n)
    for i in range(1, form.n - 2, 2):
        butterfly[i : i + 2, i : i + 2] = (1, 1), (1, -1)
    # Scale moves on from factor to factor, and at last into the weights, where it costs nothing.
    terms, scales = _with_ones(np.linalg.solve(butterfly, into))
    mixing, scales = _with_ones(butterfly * scales.T)
    return [terms, mixing], [kernel * scales], [butterfly, _tidy(back @ np.linalg.inv(butterfly))]


def _tidy(matrix: Array) -> Array:
    return matrix.round(12)


def _with_ones(matrix: Array) -> tuple[Array, Array]:
    """Rows that start with 1, which needs no multiplication, and what they were divided by."""
    leading = matrix[range(len(matrix)), (_tidy(matrix) != 0).argmax(1)][:, None]
    return _tidy(matrix / leading), leading


def _transform(factors: Sequence[Array], tile: Tile) -> Tile:
    def mix(line: Sequence[Vector]) -> Sequence[Vector]:
        for matrix in factors:
            line = [_weighted_sum(line, row) for row in matrix.tolist()]
        return line

    return list(zip(*map(mix, zip(*map(mix, tile)))))


def _weighted_sum(values: Sequence[Vector], weights: Sequence[float]) -> Vector:
    terms = sorted(zip(values, weights), key=lambda term: term[1] != 1)
    return reduce(add, (value * weight for value, weight in terms if weight))


def transform_input(form: Form, tile: Tile) -> Tile:
    return _transform(_factors(form)[0], tile)


def transform_kernel(form: Form, tile: Tile) -> Tile:
    return _transform(_factors(form)[1], tile)


def transform_output(form: Form, tile: Tile) -> Tile:
    return _transform(_factors(form)[2], tile)
