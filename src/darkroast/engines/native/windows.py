"""Kernels in which each channel keeps to itself: depthwise convolution, pools and copies."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from darkroast.engines.native.arguments import NHWC, Axis, Struct
from darkroast.engines.native.code import Code, Int, Pointer, Vector
from darkroast.engines.native.epilogue import Epilogue, Output
from darkroast.engines.native.gemm import ConvWeights, pack
from darkroast.engines.native.plan import Plan, Step, View, ceil_div, round_up
from darkroast.graph.windows import Window

MOST_DEPTHWISE_TAPS = 49
_RUN = 5  # neighbours that a depthwise convolution makes at once, sharing their inputs
_LEAST_FLOATS = 16_000  # that a task makes


def _add_step(
    plan: Plan, kernel: Callable[..., None], arguments: dict[str, object], epilogue: Epilogue
) -> None:
    target = epilogue.target
    lines = target.batch * target.height
    block = plan.grain(lines, ceil_div(_LEAST_FLOATS, target.width * target.channels))
    tasks = min(round_up(ceil_div(lines, block), plan.threads), lines)
    arguments |= {"lines": {"count": lines, "tasks": tasks}, "output": epilogue}
    plan.steps.append(Step(kernel, arguments, tasks))


class _Lines(Struct):
    count: Int
    tasks: Int

    def of(self, code: Code, target: NHWC) -> Iterator[tuple[Int, Int, Int]]:
        """A task's rows of the target: each one's first pixel, its picture and its row in that."""
        first, end = (self.count * task // self.tasks for task in (code.task, code.task + 1))
        for line in code.range(end, start=first):
            yield line * target.width, line // target.height, line % target.height


def convolve_depthwise(
    plan: Plan, source: View, filters: ConvWeights, windows: Sequence[Window], epilogue: Epilogue
) -> None:
    arguments = {
        "windows": windows,
        "source": source,
        "weights": pack(plan, filters, 1),
        "bias": plan.by_channel(filters.shift, source.channels),
        "zeros": plan.zeros(source.width * source.pitch),
        "size": tuple(window.size for window in windows),
        "stride": windows[1].stride,
        "dilation": windows[1].dilation,
        "run": min(_RUN, epilogue.target.width),
    }
    _add_step(plan, _depthwise, arguments, epilogue)


def _depthwise(
    code: Code,
    source: NHWC,
    output: Output,
    lines: _Lines,
    windows: list[Axis],
    weights: Pointer,
    bias: Pointer,
    zeros: Pointer,
    size: tuple[int, int],
    stride: int,
    dilation: int,
    run: int,
) -> None:
    target, (down, across), (tall, wide) = output.target, windows, size
    used = sorted({i * stride + j * dilation for i in range(run) for j in range(wide)})
    for leftmost, picture, row in lines.of(code, target):
        for start in code.range(target.width, step=run):
            column = start.at_most(target.width - run)
            x = column * stride - across.before
            for inner in code.either(x.indexes((source.width - used[-1]).at_least(0))):
                for channel in code.range(target.channels, step=code.lanes):
                    sums = [code.variable((bias + channel).load()) for _ in range(run)]
                    for i in range(tall) if tall <= 3 else code.range(tall):
                        y = row * down.stride - down.before + down.dilation * i
                        line = source.at((picture * source.height + y) * source.width, channel)
                        line = line.where(y.indexes(source.height), zeros)
                        taps = weights + channel * (tall * wide) + i * wide * code.lanes
                        row_weights = [(taps + j * code.lanes).load() for j in range(wide)]
                        for offset in used:
                            address = line + source.pitch * x + source.pitch * offset
                            if not inner:
                                address = address.where((x + offset).indexes(source.width), zeros)
                            value = address.load()
                            for k, total in enumerate(sums):
                                j, rest = divmod(offset - k * stride, dilation)
                                if 0 <= j < wide and not rest:
                                    total.value += value * row_weights[j]
                    results = [(leftmost + column + k, x.value) for k, x in enumerate(sums)]
                    output.store(results, channel)


def pool(
    plan: Plan, source: View, kind: str, windows: Sequence[Window], epilogue: Epilogue
) -> None:
    """`kind` is "max", "mean", or "padded mean" for one that counts the padding."""
    size = tuple(window.size for window in windows)
    unrolled = size if kind == "max" and math.prod(size) <= 9 else None
    arguments = {"source": source, "windows": windows, "kind": kind, "unrolled": unrolled}
    _add_step(plan, _pool, arguments, epilogue)


def _pool(
    code: Code,
    source: NHWC,
    output: Output,
    lines: _Lines,
    windows: list[Axis],
    kind: str,
    unrolled: tuple[int, int] | None,
) -> None:
    def covered(bounds: tuple[Int, Int], axis: int) -> Iterable[Int]:
        if unrolled:  # a pixel that is read twice changes no maximum
            return [(bounds[0] + i).at_most(bounds[1] - 1) for i in range(unrolled[axis])]
        return code.range(bounds[1], start=bounds[0])

    target, (down, across) = output.target, windows
    for leftmost, picture, row in lines.of(code, target):
        top = row * down.stride - down.before
        rows = top.at_least(0), (top + down.size).at_most(source.height)
        for column in code.range(target.width):
            left = column * across.stride - across.before
            columns = left.at_least(0), (left + across.size).at_most(source.width)
            inside = (rows[1] - rows[0]) * (columns[1] - columns[0])
            count = (inside if kind == "mean" else down.size * across.size).to_vector()
            for channel in code.range(target.channels, step=code.lanes):
                total = code.variable(code.vector(-math.inf if kind == "max" else 0))
                for y in covered(rows, 0):
                    for x in covered(columns, 1):
                        pixel = (picture * source.height + y) * source.width + x
                        value: Vector = source.at(pixel, channel).load()
                        total.value = (
                            value.at_least(total.value) if kind == "max" else value + total.value
                        )
                result = total.value if kind == "max" else total.value / count
                output.store([(leftmost + column, result)], channel)


def copy(plan: Plan, source: View, epilogue: Epilogue) -> None:
    """Also to a map that is a whole number of times as large, or to a part of a wider one."""
    zoom, ragged = epilogue.target.width // source.width, source.channels % plan.lanes != 0
    _add_step(plan, _copy, {"source": source, "zoom": zoom, "ragged": ragged}, epilogue)


def _copy(code: Code, source: NHWC, output: Output, lines: _Lines, zoom: Int, ragged: bool) -> None:
    target, rest = output.target, output.target.channels % code.lanes
    for leftmost, picture, row in lines.of(code, target):
        line = (picture * source.height + row // zoom) * source.width
        for x in code.range(source.width):
            first = leftmost + x * zoom
            for pixel in code.range(first + zoom, start=first):
                for channel in code.range(target.channels - rest, step=code.lanes):
                    output.store([(pixel, source.at(line + x, channel).load())], channel)
                if ragged:  # what follows in the pixel may be another map's
                    channel = target.channels - rest
                    value = source.at(line + x, channel).load()
                    (result,) = output.evaluate([(pixel, value)], channel)
                    target.at(pixel, channel).store_first(result, rest)
