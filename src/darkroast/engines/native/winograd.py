"""Winograd's convolution, with its transforms in registers and its GEMMs in cache.

The input transform turns a tile into n x n points, a GEMM multiplies each by its own weights, and
the output transform makes m x m pixels. A task does all three for a block of tiles. Where blocks
are too few to share out, the input transform is a step of its own, and tasks divide the outputs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from darkroast.engines.native.arguments import NHWC, Axis, Struct
from darkroast.engines.native.code import Code, Int, Pointer
from darkroast.engines.native.epilogue import Epilogue, Output
from darkroast.engines.native.gemm import (
    MR,
    SHORT_MR,
    Accumulators,
    ConvWeights,
    Prefetcher,
    Unpacked,
    heights,
)
from darkroast.engines.native.plan import (
    LINE,
    Plan,
    Region,
    Step,
    View,
    ceil_div,
    round_up,
)
from darkroast.engines.native.transforms import (
    FORMS,
    Form,
    transform_input,
    transform_kernel,
    transform_output,
)
from darkroast.graph.windows import Window

_VECTORS = 2
_MR = MR[_VECTORS]
# In multiply-adds: transforming a value (for each of n), reading a weight, and packing one.
_PER_VALUE, _PER_READ, _PER_PACKED = 4, 8, 60
_WORTHWHILE = 0.9
_MOST_WEIGHTS = 2**26
# What a task works on stays in the second-level cache, and a fused layer's weights in the third.
_FUSED_TILES, _MOST_TILES, _PRODUCT_FLOATS, _FUSED_WEIGHTS = 24, 64, 56_000, 2**21


class _Division(NamedTuple):
    is_fused: bool
    blocks: int
    block: int  # the most tiles in one
    span: int  # the panels whose products are transformed together


def choose(
    plan: Plan, filters: ConvWeights, windows: Sequence[Window], target: View
) -> Form | None:
    """The form that makes this convolution cheapest, if any clearly beats the direct one."""
    outputs, inputs = filters.weights.shape[:2]
    padded = round_up(inputs, LINE), round_up(outputs, _VECTORS * plan.lanes)
    packing = _PER_PACKED if plan.optimize == "startup" else 0
    forms = [
        form
        for form in FORMS
        if all((w.size, w.stride, w.dilation) == (form.r, 1, 1) for w in windows)
        and form.n**2 * inputs * outputs <= _MOST_WEIGHTS
    ]

    def cost(form: Form) -> float:
        tiles = _count_tiles(target, form.m)
        rows = tiles // _MR * _MR + round_up(tiles % _MR, SHORT_MR)
        per_weight = max(rows, _PER_READ) + _PER_READ / 2 + packing
        transforms = _PER_VALUE * form.n * tiles * sum(padded)
        return form.n**2 * (padded[0] * padded[1] * per_weight + transforms)

    if plan.optimize == "none" or not forms:
        return None
    direct = filters.weights[0].size * round_up(outputs, plan.lanes) * (target.pixels + packing)
    best = min(forms, key=cost)
    return best if cost(best) < _WORTHWHILE * direct else None


def _count_tiles(target: View, m: int) -> int:
    return target.batch * ceil_div(target.height, m) * ceil_div(target.width, m)


def _divide(plan: Plan, tiles: int, panels: int, size: int, depth: int) -> _Division:
    """`size` is the floats in the products of one tile with one panel."""
    groups, blocks = ceil_div(tiles, _MR), ceil_div(tiles, _FUSED_TILES)
    is_fused = blocks >= max(6, 2 * plan.threads) and size * depth * panels < _FUSED_WEIGHTS
    blocks = round_up(blocks, plan.threads) if is_fused else ceil_div(tiles, _MOST_TILES)
    block = ceil_div(groups, blocks) * _MR
    most = _PRODUCT_FLOATS // (size * block)
    if not is_fused:
        most = min(most, plan.grain(panels * blocks))
    span = max(n for n in range(1, max(most, 1) + 1) if panels % n == 0)
    return _Division(is_fused, blocks, block, span)


def convolve(
    plan: Plan,
    source: View,
    filters: ConvWeights,
    windows: Sequence[Window],
    epilogue: Epilogue,
    form: Form,
) -> None:
    target, points, width = epilogue.target, form.n**2, _VECTORS * plan.lanes
    tiles, depth = _count_tiles(target, form.m), round_up(source.channels, LINE)
    panels = ceil_div(target.channels, width)
    is_fused, blocks, block, span = _divide(plan, tiles, panels, points * width, depth)
    spans = panels // span

    packed = Region(points * depth * panels * width, "weights")
    packing = {"source": filters.unpacked(plan), "packed": packed, "depth": depth, "span": span}
    plan.packing.append(Step(_pack, packing | {"form": form}, panels, form.r**2 * plan.lanes))

    # The extra line keeps the points of a tile out of each other's cache sets.
    plane = (block if is_fused else round_up(tiles, _MR)) * depth + LINE
    across, down = ceil_div(target.width, form.m), ceil_div(target.height, form.m)
    grid = {"tiles": tiles, "across": across, "down": down, "depth": depth, "plane": plane}
    products = points * block * span * width
    arguments = {
        "grid": grid | {"form": form, "block": block, "blocks": blocks},
        "reader": {"source": source, "windows": windows, "zeros": plan.zeros(depth)},
        "ragged": depth != source.channels,
        "panels": {
            "weights": packed,
            "span": span,
            "spans": spans,
            "lead": ceil_div(2 * width, ceil_div(min(block, tiles), _MR)),
        },
        "bias": plan.by_channel(filters.shift, target.channels),
        "output": epilogue,
        "transformed": Region(points * plane),
    }
    if is_fused:
        plan.steps.append(Step(_fused, arguments, blocks, products + points * plane))
    else:
        plan.steps.append(Step(_inputs_only, arguments, ceil_div(tiles, _MR)))
        plan.steps.append(Step(_after_inputs, arguments, blocks * spans, products))


class _Grid(Struct):
    tiles: Int
    across: Int
    down: Int
    depth: Int
    plane: Int
    block: Int
    blocks: Int
    form: Form


class _Reader(Struct):
    source: NHWC
    windows: list[Axis]
    zeros: Pointer


class _Panels(Struct):
    weights: Pointer
    span: Int
    spans: Int
    lead: Int


def _pack(code: Code, source: Unpacked, packed: Pointer, depth: Int, span: Int, form: Form) -> None:
    """In the order of use: by span, point, panel and input."""
    width, points = _VECTORS * code.lanes, form.n**2
    size = depth * width
    panel = packed + (code.task // span * span * points + code.task % span) * size
    for chunk in code.range(source.inputs, step=LINE):
        for column in code.range(width, step=code.lanes):
            first = code.task * width + column
            for channel in code.range((chunk + LINE).at_most(source.inputs), start=chunk):
                for tap in code.range(source.taps):
                    (code.scratch + tap * code.lanes).store(source.load(first, channel, tap))
                taps = [(code.scratch + tap * code.lanes).load() for tap in range(form.r**2)]
                tile = transform_kernel(
                    form, [taps[i:][: form.r] for i in range(0, len(taps), form.r)]
                )
                for point, vector in enumerate(x for row in tile for x in row):
                    (panel + span * size * point + channel * width + column).store(vector)


def _corner(grid: _Grid, tile: Int, m: int) -> tuple[Int, Int, Int]:
    """A tile's picture, and its first row and column in the target."""
    line = tile // grid.across
    return line // grid.down, line % grid.down * m, tile % grid.across * m


def _transform_inputs(
    code: Code, grid: _Grid, reader: _Reader, first: Int, end: Int, to: Pointer, ragged: bool
) -> None:
    """By point, then group of tiles, then line of channels, then tile."""
    source, (down, across), form, n = reader.source, reader.windows, grid.form, grid.form.n
    for tile in code.range(end, start=first):
        picture, top, left = _corner(grid, tile, form.m)
        rows, columns = (
            [at + i for i in range(n)] for at in (top - down.before, left - across.before)
        )
        pixels = [
            [
                source.at((picture * source.height + y) * source.width + x).where(
                    y.indexes(source.height) & x.indexes(source.width), reader.zeros
                )
                for x in columns
            ]
            for y in rows
        ]
        index = tile - first
        start = to + index // _MR * _MR * grid.depth + index % _MR * LINE
        for channel in code.range(grid.depth, step=code.lanes):
            # Past the last channel lie other maps' values, which need not even be finite.
            read = channel.at_most(source.channels - 1) if ragged else channel
            values = [[(pixel + read).load() for pixel in row] for row in pixels]
            for row in pixels:  # the next tile's new columns, half of their lines in each round
                for pixel in row[form.r - 1 :: 2]:
                    (pixel + (source.pitch * form.m + channel * 2)).prefetch()
            is_real = code.lane_numbers() < (source.channels - channel).to_vector()
            place = start + channel // LINE * (LINE * _MR) + channel % LINE
            for point, x in enumerate(x for row in transform_input(form, values) for x in row):
                (place + grid.plane * point).store(x.where(is_real, 0) if ragged else x)


def _multiply(
    code: Code, grid: _Grid, panels: _Panels, span: Int, count: Int, transformed: Pointer
) -> None:
    """Leave a span's products in the scratch memory: by tile, then panel, then point."""
    width, points = _VECTORS * code.lanes, grid.form.n**2
    for point in code.range(points):
        for panel in code.range(panels.span):
            weights = (
                panels.weights
                + ((span * points + point) * panels.span + panel) * grid.depth * width
            )
            next_panel = Prefetcher(weights + grid.depth * width, panels.lead)
            for top in code.range(count, step=_MR):
                group = transformed + point * grid.plane + top * grid.depth
                for height in heights(code, count - top, _MR):
                    sums = Accumulators(code, height, [code.vector(0)] * _VECTORS)
                    for line in code.range(grid.depth, step=LINE):
                        for i in range(LINE):
                            if i % 2 == 0:
                                next_panel.advance()
                            inputs = [group + line * _MR + (r * LINE + i) for r in range(height)]
                            sums.add(inputs, weights + line * width + i * width)
                    for row, totals in enumerate(sums.rows):
                        place = (((top + row) * panels.span + panel) * points + point) * width
                        for i, total in enumerate(totals):
                            (code.scratch + place + i * code.lanes).store(total.value)


def _transform_outputs(
    code: Code,
    grid: _Grid,
    panels: _Panels,
    bias: Pointer,
    output: Output,
    span: Int,
    first: Int,
    end: Int,
) -> None:
    target, form, n, width = output.target, grid.form, grid.form.n, _VECTORS * code.lanes
    lowest = span * panels.span * width
    for tile in code.range(end, start=first):
        picture, top, left = _corner(grid, tile, form.m)
        # Pixels past the edge land on the edge's own, which is stored after them.
        rows = [
            (top + i).at_most(target.height - 1) + picture * target.height for i in range(form.m)
        ]
        columns = [(left + j).at_most(target.width - 1) for j in range(form.m)]
        count = (target.channels - lowest).at_most(panels.span * width)
        for index in code.range(count, step=code.lanes):
            panel = (tile - first) * panels.span + index // width
            products = code.scratch + panel * (n * n * width) + index % width
            points = [[(products + (i * n + j) * width).load() for j in range(n)] for i in range(n)]
            values, shift = transform_output(form, points), (bias + lowest + index).load()
            results = [
                (rows[i] * target.width + columns[j], values[i][j] + shift)
                for j in range(form.m)
                for i in range(form.m)
            ]
            output.store(results[::-1], lowest + index)


def _tiles_of(grid: _Grid, block: Int) -> tuple[Int, Int]:
    """Whole groups of rows, shared out evenly."""
    groups = (grid.tiles + (_MR - 1)) // _MR
    first, end = (groups * index // grid.blocks * _MR for index in (block, block + 1))
    return first, end.at_most(grid.tiles)


def _fused(
    code: Code,
    grid: _Grid,
    reader: _Reader,
    panels: _Panels,
    bias: Pointer,
    output: Output,
    ragged: bool,
) -> None:
    first, end = _tiles_of(grid, code.task)
    transformed = code.scratch + grid.block * panels.span * (grid.form.n**2 * _VECTORS * code.lanes)
    _transform_inputs(code, grid, reader, first, end, transformed, ragged)
    for span in code.range(panels.spans):
        _multiply(code, grid, panels, span, end - first, transformed)
        _transform_outputs(code, grid, panels, bias, output, span, first, end)


def _inputs_only(
    code: Code, grid: _Grid, reader: _Reader, transformed: Pointer, ragged: bool
) -> None:
    first = code.task * _MR
    end = (first + _MR).at_most(grid.tiles)
    _transform_inputs(code, grid, reader, first, end, transformed + first * grid.depth, ragged)


def _after_inputs(
    code: Code, grid: _Grid, panels: _Panels, bias: Pointer, output: Output, transformed: Pointer
) -> None:
    (first, end), span = _tiles_of(grid, code.task // panels.spans), code.task % panels.spans
    _multiply(code, grid, panels, span, end - first, transformed + first * grid.depth)
    _transform_outputs(code, grid, panels, bias, output, span, first, end)
