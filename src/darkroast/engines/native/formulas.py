"""The elementwise work that a kernel does on its results before it stores them."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from darkroast.engines.native.code import Code, Int, Integer, Vector
from darkroast.engines.native.jit import Map
from darkroast.engines.native.plan import Argument, View

# An operation reads numbers, earlier results by their names, and maps among the step's arguments.
Formula: TypeAlias = tuple[tuple[str, tuple[float | str, ...]], ...]
Result: TypeAlias = tuple[Int, Vector]  # a pixel of the target, and some of its channels


def result_name(index: int) -> str:
    """The kernel's own result is the 0th, and each operation's is the next."""
    return f"result{index}"


@dataclass
class Ending:
    """How a step ends: with a formula over its own result and further maps, stored in `target`."""

    target: View
    formula: Formula = ()
    operands: dict[str, View] = field(default_factory=dict)
    by_channel: dict[str, Argument] = field(default_factory=dict)

    @property
    def arguments(self) -> dict[str, Argument]:
        return {"target": self.target, **self.operands, **self.by_channel}


def _exp(x: Vector, highest: float = 87) -> Vector:
    """To about 2e-7 of its value. It levels off outside the range of floats."""
    x, rounder = x.at_least(-86).at_most(highest), 1.5 * 2**23
    rounded = x * math.log2(math.e) + rounder
    rest = x * math.log2(math.e) - (rounded - rounder)
    samples = np.cos(np.linspace(0, np.pi, 64)) / 2
    fitted = np.linalg.lstsq(np.vander(samples, 6)[:, :-1], 2**samples - 1, rcond=None)[0]
    series = x.like(fitted[0])
    for coefficient in (*fitted[1:], 1):
        series = series * rest + coefficient
    return series.doubled(rounded)


def _sigmoid(x: Vector) -> Vector:
    return x.like(1) / (_exp(x * -1) + 1)


def _tanh(x: Vector) -> Vector:
    e = _exp(x * 2)
    return (x - x * x * x * (1 / 3)).where(x * x < 1e-3, (e - 1) / (e + 1))


def _mish(x: Vector) -> Vector:
    # With e = exp(x) and t = e(e + 2): tanh(softplus(x)) = t / (t + 2), which is 1 from x = 20 on.
    e = _exp(x, 20)
    t = e * (e + 2)
    return x * (t / (t + 2))


OPERATIONS: dict[str, Callable[..., Vector]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Max": lambda a, b: a.at_least(b),
    "Min": lambda a, b: a.at_most(b),
    "PRelu": lambda x, slope: (x * slope).where(x < 0, x),
    "Leaky": lambda x, slope: x.at_least(x * slope),  # for a slope between 0 and 1
    "Sqrt": lambda x: x.sqrt(),
    "Sigmoid": _sigmoid,
    "Tanh": _tanh,
    "Mish": _mish,
}


def maps_in(a: Any, formula: Formula) -> list[Map]:
    names = dict.fromkeys(str(operand) for _, operands in formula for operand in operands)
    return [source for name in names if isinstance(source := getattr(a, name, None), Map)]


def evaluate(
    code: Code, a: Any, formula: Formula, results: Sequence[Result], channel: Integer
) -> list[Vector]:
    """Of one, two or four results at once, so that their long chains of operations overlap."""
    joined = code.join([vector for _, vector in results])
    values = {result_name(0): joined}

    def read(operand: float | str) -> Vector:
        if not isinstance(operand, str):
            return joined.like(operand)
        if operand not in values:
            source = getattr(a, operand)
            places = (
                source.at(pixel, channel) if isinstance(source, Map) else source + channel
                for pixel, _ in results
            )
            values[operand] = code.join([place.load() for place in places])
        return values[operand]

    for index, (operation, operands) in enumerate(formula, 1):
        values[result_name(index)] = OPERATIONS[operation](*map(read, operands))
    return values[result_name(len(formula))].parts()


def finish(
    code: Code, a: Any, formula: Formula, results: Sequence[Result], channel: Integer
) -> None:
    """Apply the formula and store the results, in order."""
    while results:
        count = next(n for n in (4, 2, 1) if n <= len(results))
        some, results = results[:count], results[count:]
        for (pixel, _), vector in zip(some, evaluate(code, a, formula, some, channel)):
            a.target.at(pixel, channel).store(vector)
