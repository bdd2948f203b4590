"""Sizes of axes: plain integers, or symbols that an exported model works out when it runs."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from darkroast.errors import Error


class FixedSizeError(Error):
    """A layer needs to know a size that was left open."""


@dataclass(frozen=True, eq=False)
class Symbol:
    """A size that is open. It computes like an integer, and compares as its example does.

    It is either an axis of a value (`op` is "Shape") or an ONNX operator over two sizes.
    """

    example: int
    op: str
    operands: tuple[str, int] | tuple[Dim, Dim]
    label: str | None = None

    def __add__(self, other: Dim) -> Dim:
        return self if is_exactly(other, 0) else _combine("Add", self, other)

    def __sub__(self, other: Dim) -> Dim:
        return self if is_exactly(other, 0) else _combine("Sub", self, other)

    def __mul__(self, other: Dim) -> Dim:
        return self if is_exactly(other, 1) else _combine("Mul", self, other)

    def __floordiv__(self, other: Dim) -> Dim:
        return self if is_exactly(other, 1) else _combine("Div", self, other)

    def __rsub__(self, other: int) -> Dim:
        return _combine("Sub", other, self)

    def __rfloordiv__(self, other: int) -> Dim:
        return _combine("Div", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | Symbol) and self.example == example(other)

    def __hash__(self) -> int:
        return hash(self.example)


Dim: TypeAlias = int | Symbol
Shape: TypeAlias = tuple[Dim, ...]

_ARITHMETIC = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.floordiv,
}


def _combine(op: str, a: Dim, b: Dim) -> Symbol:
    return Symbol(_ARITHMETIC[op](example(a), example(b)), op, (a, b))


def open_axis(value: str, axis: int, size: int, label: str | None = None) -> Symbol:
    return Symbol(size, "Shape", (value, axis), label)


def is_exactly(dim: Dim, size: int) -> bool:
    return not isinstance(dim, Symbol) and dim == size


def example(dim: Dim) -> int:
    return dim.example if isinstance(dim, Symbol) else dim


def examples(shape: Iterable[Dim]) -> tuple[int, ...]:
    return tuple(map(example, shape))


def fixed(dim: Dim) -> int:
    """The size itself, for a layer whose parameters or wiring depend on it."""
    if isinstance(dim, Symbol):
        raise FixedSizeError("needs a fixed input size")
    return dim


def all_fixed(shape: Iterable[Dim]) -> tuple[int, ...]:
    return tuple(map(fixed, shape))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def describe(shape: Iterable[Dim]) -> str:
    return "x".join(map(str, examples(shape))) or "a scalar"
