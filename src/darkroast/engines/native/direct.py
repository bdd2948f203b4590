"""Direct convolution, which reads its windows where they lie."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from darkroast.engines.native.code import Code, Int, Pointer
from darkroast.engines.native.formulas import Ending, Formula, finish, maps_in
from darkroast.engines.native.plan import Argument, Plan, Planes, Step, View, round_up, whole
from darkroast.engines.native.products import ROWS, Filters, Lookahead, Sums, heights, pack
from darkroast.engines.native.windows import window_arguments
from darkroast.graph.windows import Window

_BLOCK_FLOATS = 48_000  # of a task's inputs, which stay in the second-level cache
_LEAST_WORK = 200_000  # multiply-adds in a task
_TABLE = 3  # integers for each pixel of a task: where its window starts, and that row and column


def convolve(
    plan: Plan, source: View | Planes, filters: Filters, windows: Sequence[Window], ending: Ending
) -> None:
    groups = 1 if isinstance(source, Planes) else source.channels // filters.weights.shape[1]
    filters, groups = _merge_groups(filters, groups, plan.lanes)
    (outputs, inputs), depth = filters.weights.shape[:2], filters.weights[0].size
    columns = whole(outputs // groups, plan.lanes)
    fitting = [n for n in (2, 3, 1) if groups == 1 or columns % n == 0]
    vectors = min(fitting, key=lambda n: round_up(columns, n) * (1.25 if n == 1 else 1))
    pixels, panels = ending.target.pixels, groups * whole(columns, vectors)
    rows = min(ROWS[vectors], pixels)

    arguments: dict[str, Argument] = window_arguments(windows)
    if isinstance(source, Planes):
        reading, unroll = "planes", 3 if depth % 3 == 0 else 1
        source, arguments = _read_planes(source, windows, ending.target.batch)
    else:
        is_flat = all(window == Window(1) for window in windows)
        reading, unroll = "pixels" if is_flat else "windows", math.gcd(inputs, 4)
        arguments["zeros"] = plan.zeros(inputs)

    reach = inputs * math.prod(window.stride for window in windows)
    block, span = _divide(plan, pixels, rows, reach, panels, depth * vectors * plan.lanes)
    arguments |= {
        "source": source,
        "weights": pack(plan, filters, vectors, by_tap=reading != "planes"),
        "bias": plan.by_channel(filters.shift, outputs),
        "inputs": inputs,
        "depth": depth,
        "pixels": pixels,
        "block": block,
        "panels": panels,
        "span": span,
        "spans": whole(panels, span),
        "group_panels": panels // groups,
        "lead": whole(unroll * vectors * plan.lanes, block // rows),
    }
    variant = {"reading": reading, "rows": rows, "vectors": vectors, "unroll": unroll}
    plan.steps.append(
        Step(
            _convolve,
            {**variant, "formula": ending.formula},
            arguments | ending.arguments,
            whole(pixels, block) * whole(panels, span),
            2 * _TABLE * block,
        )
    )


def _divide(
    plan: Plan, pixels: int, rows: int, reach: int, panels: int, panel_size: int
) -> tuple[int, int]:
    """The pixels and the panels of one task. A pixel brings `reach` floats into the cache."""
    block = max(min(_BLOCK_FLOATS // reach, 96), _LEAST_WORK // (panels * panel_size), 4 * rows)
    blocks = whole(pixels, block)
    # Where weights are few, a thread keeps to its own pixels, which are still in its cache.
    has_few_weights = panels * panel_size < _BLOCK_FLOATS
    if has_few_weights:
        blocks = round_up(blocks, plan.threads)
    block = round_up(whole(pixels, blocks), rows)
    if has_few_weights:
        return block, panels
    span = plan.share(panels * blocks, least=whole(_LEAST_WORK, block * panel_size))
    return block, whole(panels, whole(panels, span))


def _merge_groups(filters: Filters, groups: int, lanes: int) -> tuple[Filters, int]:
    """Join groups, with zeros between them, until each has whole vectors of outputs."""
    outputs, inputs, *window = filters.weights.shape
    each = outputs // groups
    joined = next((n for n in range(1, groups) if groups % n == n * each % lanes == 0), groups)
    if joined == 1:
        return filters, groups
    weights = np.zeros((outputs, joined, inputs, *window), np.float32)
    weights[np.arange(outputs), np.arange(outputs) // each % joined] = filters.weights
    merged = Filters(weights.reshape(outputs, -1, *window), filters.scale, filters.shift)
    return merged, groups // joined


def _read_planes(
    planes: Planes, windows: Sequence[Window], batch: int
) -> tuple[View, dict[str, Argument]]:
    """Seen as one tall map of single floats, a window is a fixed list of offsets."""
    _, channels, height, width = planes.shape
    down, across = (np.arange(window.size) * window.dilation for window in windows)
    offsets = np.add.outer(np.add.outer(np.arange(channels) * height, down) * width, across)
    arguments = window_arguments(windows) | {"top": 0, "left": 0, "offsets": offsets.ravel()}
    return View(planes.region, batch, 1, channels * height, width, pitch=1), arguments


def _convolve(
    code: Code, a: Any, *, reading: str, rows: int, vectors: int, unroll: int, formula: Formula
) -> None:
    # A last group that would be short steps back instead, and stores some results a second time.
    end = (code.task // a.spans * a.block + a.block).at_most(a.pixels)
    first = (code.task // a.spans * a.block).at_most(end - rows)
    if reading != "pixels":
        _locate_windows(code, a, first, end)
    width, first_panel = vectors * code.lanes, code.task % a.spans * a.span
    for panel in code.range((first_panel + a.span).at_most(a.panels), start=first_panel):
        weights, channel = a.weights + panel * a.depth * width, panel * width
        next_panel = Lookahead(weights + a.depth * width, a.lead)
        origin = a.source.at(0, panel // a.group_panels * a.inputs)
        for start in code.range(end, start=first, step=rows):
            for height in heights(code, end - start, rows):
                top = start.at_most(end - height)
                bias = [(a.bias + channel + i * code.lanes).load() for i in range(vectors)]
                sums = Sums(code, height, bias)
                for operand in maps_in(a, formula):
                    for i in range(height):
                        operand.at(top + i, channel + width).prefetch()
                table = [code.scratch + (top - first + i) * (2 * _TABLE) for i in range(height)]
                if reading == "pixels":
                    sources = [origin + a.source.pitch * (top + i) for i in range(height)]
                    terms = _channels(code, a, sources, code.int(0), unroll)
                else:
                    read = _plane_taps if reading == "planes" else _window_taps
                    terms = read(code, a, origin, table, unroll)
                for index, (inputs, position) in enumerate(terms):
                    if index == 0:
                        next_panel.advance()
                    sums.add(inputs, weights + position * width)
                for i in range(vectors):
                    column = channel + i * code.lanes
                    with code.when(column < a.target.channels):
                        results = [(top + j, row[i].value) for j, row in enumerate(sums.rows)]
                        finish(code, a, formula, results, column)


def _locate_windows(code: Code, a: Any, first: Int, end: Int) -> None:
    source, target = a.source, a.target
    for line in code.range((end - 1) // target.width + 1, start=first // target.width):
        y, leftmost = line % target.height * a.stride_y - a.top, line * target.width
        row = (line // target.height * source.height + y) * source.width
        for pixel in code.range(
            (leftmost + target.width).at_most(end), start=leftmost.at_least(first)
        ):
            x, entry = (pixel - leftmost) * a.stride_x - a.left, (pixel - first) * _TABLE
            for position, number in enumerate([(row + x) * source.pitch, y, x]):
                code.scratch[entry + position] = number


# Each of these yields, inside its loops, the rows' next inputs and their position in the panel.


def _channels(
    code: Code, a: Any, sources: Sequence[Pointer], position: Int, unroll: int
) -> Iterator[tuple[list[Pointer], Int]]:
    for channel in code.range(a.inputs, step=unroll):
        for i in range(unroll):
            yield [source + channel + i for source in sources], position + channel + i


def _window_taps(
    code: Code, a: Any, origin: Pointer, table: Sequence[Pointer], unroll: int
) -> Iterator[tuple[list[Pointer], Int]]:
    for row in code.range(a.size_y):
        for column in code.range(a.size_x):
            down, across = row * a.dilation_y, column * a.dilation_x
            tap = origin + (down * a.source.width + across) * a.source.pitch
            sources = [
                (tap + entry[0]).where(
                    (entry[1] + down).indexes(a.source.height)
                    & (entry[2] + across).indexes(a.source.width),
                    a.zeros,
                )
                for entry in table
            ]
            yield from _channels(code, a, sources, (row * a.size_x + column) * a.inputs, unroll)


def _plane_taps(
    code: Code, a: Any, origin: Pointer, table: Sequence[Pointer], unroll: int
) -> Iterator[tuple[list[Pointer], Int]]:
    corners = [origin + entry[0] for entry in table]
    for tap in code.range(a.depth, step=unroll):
        for i in range(unroll):
            offset = a.offsets[tap + i]
            yield [corner + offset for corner in corners], tap + i
