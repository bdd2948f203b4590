"""Direct convolution, which reads its windows where they lie."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from darkroast.engines.native.arguments import NHWC, Axis, Struct
from darkroast.engines.native.code import Code, Int, Pointer
from darkroast.engines.native.epilogue import Epilogue, Output
from darkroast.engines.native.gemm import MR, Accumulators, ConvWeights, Prefetcher, heights, pack
from darkroast.engines.native.plan import PaddedNCHW, Plan, Step, View, ceil_div, round_up
from darkroast.graph.core import Array
from darkroast.graph.windows import Window

_BLOCK_FLOATS = 48_000  # of a task's inputs, which stay in the second-level cache
_LEAST_WORK = 200_000  # multiply-adds in a task
_TABLE = 3  # integers for each pixel of a task: where its window starts, and that row and column


def convolve(
    plan: Plan,
    source: View | PaddedNCHW,
    filters: ConvWeights,
    windows: Sequence[Window],
    epilogue: Epilogue,
) -> None:
    groups = 1 if isinstance(source, PaddedNCHW) else source.channels // filters.weights.shape[1]
    filters, groups = _merge_groups(filters, groups, plan.lanes)
    (outputs, inputs), depth = filters.weights.shape[:2], filters.weights[0].size
    columns = ceil_div(outputs // groups, plan.lanes)
    fitting = [n for n in (2, 3, 1) if groups == 1 or columns % n == 0]
    vectors = min(fitting, key=lambda n: round_up(columns, n) * (1.25 if n == 1 else 1))
    pixels, panels = epilogue.target.pixels, groups * ceil_div(columns, vectors)
    rows = min(MR[vectors], pixels)

    offsets = np.zeros(0)
    if isinstance(source, PaddedNCHW):
        reading, unroll = "nchw", 3 if depth % 3 == 0 else 1
        source, offsets = _read_nchw(source, windows)
        windows = [replace(window, before=0) for window in windows]
    else:
        is_flat = all(window == Window(1) for window in windows)
        reading, unroll = "pixels" if is_flat else "windows", math.gcd(inputs, 4)

    reach = inputs * math.prod(window.stride for window in windows)
    block, span = _divide(plan, pixels, rows, reach, panels, depth * vectors * plan.lanes)
    reader = {"source": source, "windows": windows, "zeros": plan.zeros(inputs), "offsets": offsets}
    arguments = {
        "reader": reader | {"inputs": inputs, "depth": depth, "unroll": unroll},
        "output": epilogue,
        "weights": pack(plan, filters, vectors, by_tap=reading != "nchw"),
        "bias": plan.by_channel(filters.shift, outputs),
        "pixels": pixels,
        "block": block,
        "panels": panels,
        "span": span,
        "spans": ceil_div(panels, span),
        "group_panels": panels // groups,
        "lead": ceil_div(unroll * vectors * plan.lanes, block // rows),
        "reading": reading,
        "rows": rows,
        "vectors": vectors,
    }
    tasks = ceil_div(pixels, block) * ceil_div(panels, span)
    plan.steps.append(Step(_convolve, arguments, tasks, 2 * _TABLE * block))


def _divide(
    plan: Plan, pixels: int, rows: int, reach: int, panels: int, panel_size: int
) -> tuple[int, int]:
    """The pixels and the panels of one task. A pixel brings `reach` floats into the cache."""
    block = max(min(_BLOCK_FLOATS // reach, 96), _LEAST_WORK // (panels * panel_size), 4 * rows)
    blocks = ceil_div(pixels, block)
    # Where weights are few, a thread keeps to its own pixels, which are still in its cache.
    has_few_weights = panels * panel_size < _BLOCK_FLOATS
    if has_few_weights:
        blocks = round_up(blocks, plan.threads)
    block = round_up(ceil_div(pixels, blocks), rows)
    if has_few_weights:
        return block, panels
    span = plan.grain(panels * blocks, least=ceil_div(_LEAST_WORK, block * panel_size))
    return block, ceil_div(panels, ceil_div(panels, span))


def _merge_groups(filters: ConvWeights, groups: int, lanes: int) -> tuple[ConvWeights, int]:
    """Join groups, with zeros between them, until each has whole vectors of outputs."""
    outputs, inputs, *window = filters.weights.shape
    each = outputs // groups
    joined = next((n for n in range(1, groups) if groups % n == n * each % lanes == 0), groups)
    if joined == 1:
        return filters, groups
    weights = np.zeros((outputs, joined, inputs, *window), np.float32)
    weights[np.arange(outputs), np.arange(outputs) // each % joined] = filters.weights
    merged = ConvWeights(weights.reshape(outputs, -1, *window), filters.scale, filters.shift)
    return merged, groups // joined


def _read_nchw(planes: PaddedNCHW, windows: Sequence[Window]) -> tuple[View, Array]:
    """Seen as one tall map of single floats, a window is a fixed list of offsets."""
    batch, channels, height, width = planes.shape
    down, across = (np.arange(window.size) * window.dilation for window in windows)
    offsets = np.add.outer(np.add.outer(np.arange(channels) * height, down) * width, across)
    return View(planes.region, batch, 1, channels * height, width, pitch=1), offsets.ravel()


class _Reader(Struct):
    source: NHWC
    windows: list[Axis]
    zeros: Pointer
    offsets: Pointer
    inputs: Int
    depth: Int
    unroll: int


def _convolve(
    code: Code,
    reader: _Reader,
    output: Output,
    weights: Pointer,
    bias: Pointer,
    pixels: Int,
    block: Int,
    panels: Int,
    span: Int,
    spans: Int,
    group_panels: Int,
    lead: Int,
    reading: str,
    rows: int,
    vectors: int,
) -> None:
    # A last group that would be short steps back instead, and stores some results a second time.
    end = (code.task // spans * block + block).at_most(pixels)
    first = (code.task // spans * block).at_most(end - rows)
    if reading != "pixels":
        _locate_windows(code, reader, output.target, first, end)
    width, first_panel = vectors * code.lanes, code.task % spans * span
    for panel in code.range((first_panel + span).at_most(panels), start=first_panel):
        packed, channel = weights + panel * reader.depth * width, panel * width
        next_panel = Prefetcher(packed + reader.depth * width, lead)
        origin = reader.source.at(0, panel // group_panels * reader.inputs)
        for start in code.range(end, start=first, step=rows):
            for height in heights(code, end - start, rows):
                top = start.at_most(end - height)
                initial = [(bias + channel + i * code.lanes).load() for i in range(vectors)]
                sums = Accumulators(code, height, initial)
                for operand in output.tensors:
                    for i in range(height):
                        operand.at(top + i, channel + width).prefetch()
                table = [code.scratch + (top - first + i) * (2 * _TABLE) for i in range(height)]
                if reading == "pixels":
                    sources = [origin + reader.source.pitch * (top + i) for i in range(height)]
                    terms = _channels(code, reader, sources, code.int(0))
                else:
                    read = _nchw_taps if reading == "nchw" else _window_taps
                    terms = read(code, reader, origin, table)
                for index, (inputs, position) in enumerate(terms):
                    if index == 0:
                        next_panel.advance()
                    sums.add(inputs, packed + position * width)
                for i in range(vectors):
                    column = channel + i * code.lanes
                    with code.when(column < output.target.channels):
                        results = [(top + j, row[i].value) for j, row in enumerate(sums.rows)]
                        output.store(results, column)


def _locate_windows(code: Code, reader: _Reader, target: NHWC, first: Int, end: Int) -> None:
    source, (rows, columns) = reader.source, reader.windows
    for line in code.range((end - 1) // target.width + 1, start=first // target.width):
        y, leftmost = line % target.height * rows.stride - rows.before, line * target.width
        row = (line // target.height * source.height + y) * source.width
        for pixel in code.range(
            (leftmost + target.width).at_most(end), start=leftmost.at_least(first)
        ):
            x, entry = (
                (pixel - leftmost) * columns.stride - columns.before,
                (pixel - first) * _TABLE,
            )
            for position, number in enumerate([(row + x) * source.pitch, y, x]):
                code.scratch[entry + position] = number


# Each of these yields, inside its loops, the rows' next inputs and their position in the panel.


def _channels(
    code: Code, reader: _Reader, sources: Sequence[Pointer], position: Int
) -> Iterator[tuple[list[Pointer], Int]]:
    for channel in code.range(reader.inputs, step=reader.unroll):
        for i in range(reader.unroll):
            yield [source + channel + i for source in sources], position + channel + i


def _window_taps(
    code: Code, reader: _Reader, origin: Pointer, table: Sequence[Pointer]
) -> Iterator[tuple[list[Pointer], Int]]:
    rows, columns = reader.windows
    for row in code.range(rows.size):
        for column in code.range(columns.size):
            down, across = row * rows.dilation, column * columns.dilation
            tap = origin + (down * reader.source.width + across) * reader.source.pitch
            sources = [
                (tap + entry[0]).where(
                    (entry[1] + down).indexes(reader.source.height)
                    & (entry[2] + across).indexes(reader.source.width),
                    reader.zeros,
                )
                for entry in table
            ]
            yield from _channels(
                code, reader, sources, (row * columns.size + column) * reader.inputs
            )


def _nchw_taps(
    code: Code, reader: _Reader, origin: Pointer, table: Sequence[Pointer]
) -> Iterator[tuple[list[Pointer], Int]]:
    corners = [origin + entry[0] for entry in table]
    for tap in code.range(reader.depth, step=reader.unroll):
        for i in range(reader.unroll):
            offset = reader.offsets[tap + i]
            yield [corner + offset for corner in corners], tap + i
