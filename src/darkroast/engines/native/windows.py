"""Kernels in which each channel keeps to itself: depthwise convolution, pools and copies."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from darkroast.engines.native.code import Code, Int, Vector
from darkroast.engines.native.formulas import Ending, Formula, evaluate, finish
from darkroast.engines.native.plan import Argument, Plan, Step, View, round_up, whole
from darkroast.engines.native.products import Filters, pack
from darkroast.graph.windows import Window

MOST_DEPTHWISE_TAPS = 49
_RUN = 5  # neighbours that a depthwise convolution makes at once, sharing their inputs
_LEAST_FLOATS = 16_000  # that a task makes


def window_arguments(windows: Sequence[Window]) -> dict[str, Argument]:
    arguments: dict[str, Argument] = {"top": windows[0].before, "left": windows[1].before}
    for axis, window in zip("yx", windows):
        for name in ("size", "stride", "dilation"):
            arguments[f"{name}_{axis}"] = getattr(window, name)
    return arguments


def _add_step(
    plan: Plan, kernel: Any, variant: dict[str, Any], arguments: dict[str, Argument], ending: Ending
) -> None:
    target = ending.target
    lines = target.batch * target.height
    block = plan.share(lines, whole(_LEAST_FLOATS, target.width * target.channels))
    tasks = min(round_up(whole(lines, block), plan.threads), lines)
    arguments = {**arguments, "lines": lines, "tasks": tasks, **ending.arguments}
    variant = {**variant, "formula": ending.formula}
    plan.steps.append(Step(kernel, variant, arguments, tasks))


def _lines(code: Code, a: Any) -> Iterator[tuple[Int, Int, Int]]:
    """A task's rows of the target: each one's first pixel, its picture and its row in that."""
    first, end = (a.lines * task // a.tasks for task in (code.task, code.task + 1))
    for line in code.range(end, start=first):
        yield line * a.target.width, line // a.target.height, line % a.target.height


def convolve_depthwise(
    plan: Plan, source: View, filters: Filters, windows: Sequence[Window], ending: Ending
) -> None:
    arguments: dict[str, Argument] = {
        **window_arguments(windows),
        "source": source,
        "weights": pack(plan, filters, 1),
        "bias": plan.by_channel(filters.shift, source.channels),
        "zeros": plan.zeros(source.width * source.pitch),
    }
    variant = {
        "size": tuple(window.size for window in windows),
        "stride": windows[1].stride,
        "dilation": windows[1].dilation,
        "run": min(_RUN, ending.target.width),
    }
    _add_step(plan, _depthwise, variant, arguments, ending)


def _depthwise(
    code: Code,
    a: Any,
    *,
    size: tuple[int, int],
    stride: int,
    dilation: int,
    run: int,
    formula: Formula,
) -> None:
    source, (tall, wide) = a.source, size
    used = sorted({i * stride + j * dilation for i in range(run) for j in range(wide)})
    for leftmost, picture, row in _lines(code, a):
        for start in code.range(a.target.width, step=run):
            column = start.at_most(a.target.width - run)
            x = column * stride - a.left
            for inner in code.either(x.indexes((source.width - used[-1]).at_least(0))):
                for channel in code.range(a.target.channels, step=code.lanes):
                    sums = [code.variable((a.bias + channel).load()) for _ in range(run)]
                    for i in range(tall) if tall <= 3 else code.range(tall):
                        y = row * a.stride_y - a.top + a.dilation_y * i
                        line = source.at((picture * source.height + y) * source.width, channel)
                        line = line.where(y.indexes(source.height), a.zeros)
                        taps = a.weights + channel * (tall * wide) + i * wide * code.lanes
                        weights = [(taps + j * code.lanes).load() for j in range(wide)]
                        for offset in used:
                            address = line + source.pitch * x + source.pitch * offset
                            if not inner:
                                address = address.where((x + offset).indexes(source.width), a.zeros)
                            value = address.load()
                            for k, total in enumerate(sums):
                                j, rest = divmod(offset - k * stride, dilation)
                                if 0 <= j < wide and not rest:
                                    total.value += value * weights[j]
                    results = [(leftmost + column + k, x.value) for k, x in enumerate(sums)]
                    finish(code, a, formula, results, channel)


def pool(plan: Plan, source: View, kind: str, windows: Sequence[Window], ending: Ending) -> None:
    """`kind` is "max", "mean", or "padded mean" for one that counts the padding."""
    size = tuple(window.size for window in windows)
    variant = {"kind": kind, "unrolled": size if kind == "max" and math.prod(size) <= 9 else None}
    _add_step(plan, _pool, variant, window_arguments(windows) | {"source": source}, ending)


def _pool(
    code: Code, a: Any, *, kind: str, unrolled: tuple[int, int] | None, formula: Formula
) -> None:
    def covered(bounds: tuple[Int, Int], axis: int) -> Iterable[Int]:
        if unrolled:  # a pixel that is read twice changes no maximum
            return [(bounds[0] + i).at_most(bounds[1] - 1) for i in range(unrolled[axis])]
        return code.range(bounds[1], start=bounds[0])

    source = a.source
    for leftmost, picture, row in _lines(code, a):
        top = row * a.stride_y - a.top
        rows = top.at_least(0), (top + a.size_y).at_most(source.height)
        for column in code.range(a.target.width):
            left = column * a.stride_x - a.left
            columns = left.at_least(0), (left + a.size_x).at_most(source.width)
            inside = (rows[1] - rows[0]) * (columns[1] - columns[0])
            count = (inside if kind == "mean" else a.size_y * a.size_x).to_vector()
            for channel in code.range(a.target.channels, step=code.lanes):
                total = code.variable(code.vector(-math.inf if kind == "max" else 0))
                for y in covered(rows, 0):
                    for x in covered(columns, 1):
                        pixel = (picture * source.height + y) * source.width + x
                        value: Vector = source.at(pixel, channel).load()
                        total.value = (
                            value.at_least(total.value) if kind == "max" else value + total.value
                        )
                result = total.value if kind == "max" else total.value / count
                finish(code, a, formula, [(leftmost + column, result)], channel)


def copy(plan: Plan, source: View, ending: Ending) -> None:
    """Also to a map that is a whole number of times as large, or to a part of a wider one."""
    variant = {"ragged": source.channels % plan.lanes != 0}
    arguments: dict[str, Argument] = {"source": source, "zoom": ending.target.width // source.width}
    _add_step(plan, _copy, variant, arguments, ending)


def _copy(code: Code, a: Any, *, ragged: bool, formula: Formula) -> None:
    source, rest = a.source, a.target.channels % code.lanes
    for leftmost, picture, row in _lines(code, a):
        line = (picture * source.height + row // a.zoom) * source.width
        for x in code.range(source.width):
            first = leftmost + x * a.zoom
            for pixel in code.range(first + a.zoom, start=first):
                for channel in code.range(a.target.channels - rest, step=code.lanes):
                    finish(
                        code, a, formula, [(pixel, source.at(line + x, channel).load())], channel
                    )
                if ragged:  # what follows in the pixel may be another map's
                    channel = a.target.channels - rest
                    value = source.at(line + x, channel).load()
                    (result,) = evaluate(code, a, formula, [(pixel, value)], channel)
                    a.target.at(pixel, channel).store_first(result, rest)
