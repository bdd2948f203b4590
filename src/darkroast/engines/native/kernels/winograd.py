"""Winograd's convolution, with its transforms and its GEMMs in cache.

The input transform turns a tile into n x n points, a GEMM multiplies each by its own weights, and
the output transform makes m x m pixels. Tiles go in groups, which are a GEMM's rows, and groups in
blocks. A task does all three parts for a block. Where blocks are too few to share out, the input
transform is a step of its own, and tasks divide the outputs into spans.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from darkroast.engines.native.arguments import NHWC, Axis, Record, Struct
from darkroast.engines.native.code import Code, Floats, Int, Integer, Vector, Words
from darkroast.engines.native.kernels import gemm
from darkroast.engines.native.kernels.epilogue import Finish
from darkroast.engines.native.kernels.gemm import Accumulators, Pace, Prefetcher, Unpacked
from darkroast.engines.native.kernels.operations import Convolution, Pool, Windowed
from darkroast.engines.native.kernels.transforms import (
    FORMS,
    Form,
    transform_input,
    transform_kernel,
    transform_output,
)
from darkroast.engines.native.plan import Plan, Region, View, ceil_div, round_up
from darkroast.engines.native.target import Target
from darkroast.graph.core import Array

_CHUNK = 16  # channels of one tile that lie together
_UNROLL = 4  # with more, LLVM's scheduler spills the accumulators for some CPUs
_SLAB = 64  # channels that go through both axes of a transform together, in the first-level cache
# In multiply-adds: transforming a value, reading a weight, and packing one.
_PER_VALUE, _PER_READ, _PER_PACKED = 18, 16, 60
_WORTHWHILE = 0.9
_MOST_WEIGHTS = 2**26
_LEAST_FOR_SIX = 64  # inputs: with fewer, F(6, 3) gains too little for four times the error
_FUSED_TILES, _MOST_TILES, _FUSED_WEIGHTS = 24, 64, 2**21


def choose(plan: Plan, convolution: Convolution) -> Form | None:
    """The form that makes this convolution cheapest, if any clearly beats the direct one."""
    (outputs, inputs), target = convolution.filters.weights.shape[:2], convolution.target
    padded = round_up(inputs, _CHUNK), round_up(outputs, _width(plan.target))
    packing = _PER_PACKED if plan.optimize == "startup" else 0
    forms = [
        form
        for form in FORMS
        if all((w.size, w.stride, w.dilation) == (*form[1:], 1) for w in convolution.windows)
        and form.weights * inputs * outputs <= _MOST_WEIGHTS
        and (form.m < 6 or inputs >= _LEAST_FOR_SIX)
    ]

    def cost(form: Form) -> float:
        tiles = _count_tiles(target, form.m)
        products, reading = form.n**2 * max(tiles, 4), form.weights * _PER_READ
        # Reading the weights mostly overlaps the arithmetic.
        each = max(products, reading) + min(products, reading) / 4 + form.weights * packing
        transforms = _PER_VALUE / math.sqrt(form.stride) * form.n**2 * tiles * sum(padded)
        return padded[0] * padded[1] * each + transforms

    if plan.optimize == "none" or convolution.groups > 1 or not forms:
        return None
    each = max(target.pixels, _PER_READ) + packing
    direct = convolution.depth * round_up(outputs, plan.lanes) * each
    best = min(forms, key=cost)
    return best if cost(best) < _WORTHWHILE * direct else None


def can_pool(form: Form, pool: Windowed) -> bool:
    """Whether each of the pool's windows lies within one tile."""
    is_plain = all((w.size, w.stride, w.before) == (2, 2, 0) for w in pool.windows)
    is_max = isinstance(pool, Pool) and pool.kind == "max" and not pool.epilogue.operations
    return is_max and is_plain and form.m % 2 == 0


def _width(target: Target) -> int:
    return target.packed_tile.vectors * target.lanes


def _count_tiles(target: View, m: int) -> int:
    return target.batch * ceil_div(target.height, m) * ceil_div(target.width, m)


class _Division(NamedTuple):
    is_fused: bool
    blocks: int
    span: int  # the panels whose products are transformed together


def _divide(plan: Plan, form: Form, tiles: int, groups: int, depth: int, panels: int) -> _Division:
    weights = form.weights * depth * panels * _width(plan.target)
    # Weights that stay in the second-level cache cost little to read again for each small block.
    most = _FUSED_TILES // 2 if weights < plan.target.cache // 2 else _FUSED_TILES
    blocks = ceil_div(tiles, most)
    is_fused = blocks >= max(6, 2 * plan.threads) and weights < _FUSED_WEIGHTS
    blocks = round_up(blocks, plan.threads) if is_fused else ceil_div(tiles, _MOST_TILES)
    blocks = min(blocks, groups)
    most = (
        plan.target.cache * 7 // 16 // (form.n**2 * _width(plan.target) * ceil_div(tiles, blocks))
    )
    if not is_fused:
        most = min(most, plan.grain(panels * blocks))
    span = max(n for n in range(1, max(most, 1) + 1) if panels % n == 0)
    return _Division(is_fused, blocks, span)


def convolve(
    plan: Plan, convolution: Convolution, form: Form, pool: Windowed | None = None
) -> None:
    source, target, filters = convolution.source, convolution.target, convolution.filters
    points, width, line = form.n**2, _width(plan.target), plan.target.line
    tiles, depth = _count_tiles(target, form.m), round_up(source.channels, _CHUNK)
    rows, panels = gemm.rows_for(plan.target.packed_tile, tiles), ceil_div(target.channels, width)
    groups = ceil_div(tiles, rows)
    is_fused, blocks, span = _divide(plan, form, tiles, groups, depth, panels)
    slots = ceil_div(groups, blocks) * rows

    packed = Region(form.weights * depth * panels * width, "weights")
    packing = {"source": gemm.unpacked(plan, filters), "packed": packed, "depth": depth}
    plan.packing[packed] = plan.step(_pack, panels, form.r**2 * plan.lanes, **packing, form=form)

    # The extra lines keep points, and tiles, out of each other's cache sets.
    plane = (slots if is_fused else groups * rows) * depth + line
    product_plane = span * slots * width + line
    grid = {
        "full": max(tiles - groups * (rows - 1), 0),
        "tiles": tiles,
        "groups": groups,
        "blocks": blocks,
        "across": ceil_div(target.width, form.m),
        "down": ceil_div(target.height, form.m),
        "depth": depth,
        "span": span,
        "spans": panels // span,
        "shared": None if is_fused else Region(points * plane),
        "points": points * (_SLAB + product_plane),
        "plane": plane,
        "products": points * _SLAB,
        "panel_floats": slots * width,
        "product_plane": product_plane,
        "rows": rows,
    }
    inputs = plan.step(
        _transform_inputs,
        groups,
        points * _SLAB,
        grid=grid,
        source=source,
        windows=convolution.windows,
        zeros=plan.zeros(depth),
        form=form,
        ragged=depth != source.channels,
    )
    multiply = plan.step(
        _multiply,
        0,
        grid=grid,
        weights=packed,
        order=_order(form),
        points=points,
        distinct=form.weights,
        weights_pace=gemm.pace(plan, _UNROLL * width, groups // blocks),
        inputs_pace=gemm.pace(plan, _UNROLL * rows, span),
    )
    outputs = plan.step(
        _transform_outputs,
        0,
        grid=grid,
        bias=plan.by_channel(filters.shift, target.channels),
        finish=convolution.epilogue,
        target=(pool or convolution).target,
        height=target.height,
        width=target.width,
        form=form,
        zoom=2 if pool else 1,
    )
    if not is_fused:
        plan.steps.append(inputs)
    plan.add(
        _run_block,
        blocks if is_fused else blocks * panels // span,
        points * (_SLAB + product_plane + plane * is_fused),
        grid=grid,
        inputs=inputs if is_fused else None,
        multiply=multiply,
        outputs=outputs,
    )


def _order(form: Form) -> Array:
    """Each point, its weights, the next weights and the next point, in the weights' order."""
    each = np.array(form.weight_of_point)
    weights = np.add.outer(each * (each[-1] + 1), each).ravel()
    points = np.argsort(weights, kind="stable")
    columns = [points, weights[points], weights[points] + 1, np.roll(points, -1)]
    return np.stack(columns, 1, dtype=np.int64)


class _Grid(Struct):
    """The scratch memory holds a slab of half-done points, the products, and the block's points."""

    full: Int  # how many groups are full. Those after them are one row short.
    tiles: Int
    groups: Int
    blocks: Int
    across: Int
    down: Int
    depth: Int
    span: Int
    spans: Int
    shared: Floats | None  # all blocks' points, if they are made in a step before
    points: Int  # where they start in the scratch memory, if not
    plane: Int  # floats from one point's inputs to the next one's
    products: Int
    panel_floats: Int  # of one point's products with one panel
    product_plane: Int
    rows: int

    def groups_of(self, block: Int) -> tuple[Int, Int]:
        return self.groups * block // self.blocks, self.groups * (block + 1) // self.blocks

    def corners(self, first: Int, end: Int, m: int) -> Iterator[tuple[Int, Int, Int, Int, Int]]:
        """Each tile's group and row in that, and its picture, row and column in the target."""
        for group in first.code.range(end, start=first):
            start, stop = (g * (self.rows - 1) + g.at_most(self.full) for g in (group, group + 1))
            for tile in first.code.range(stop.at_most(self.tiles), start=start):
                line, left = tile // self.across, tile % self.across * m
                yield group, tile - start, line // self.down, line % self.down * m, left

    def points_of(self, group: Int, first: Int) -> Floats:
        """By point, then group, then chunk of channels, then tile. `first` starts the block."""
        if self.shared:
            return self.shared + group * self.rows * self.depth
        return group.code.scratch + self.points + (group - first) * self.rows * self.depth

    def products_of(self, panel: Int, index: Int, row: Integer) -> Floats:
        """By point, then panel of the span, then group of the block, then tile."""
        width, start = _width(panel.code.target), panel.code.scratch + self.products
        return start + panel * self.panel_floats + (index * self.rows + row) * width


def _run_block(
    code: Code, grid: _Grid, inputs: Record | None, multiply: Record, outputs: Record
) -> None:
    first, end = code.task, code.task + 1
    if inputs:
        inputs.run(code.task, code.scratch)
        first, end = first * grid.spans, end * grid.spans
    for task in code.range(end, start=first):
        multiply.run(task, code.scratch)
        outputs.run(task, code.scratch)


def _pack(code: Code, source: Unpacked, packed: Floats, depth: Int, form: Form) -> None:
    """By panel, then point, then input."""
    width, r = _width(code.target), form.r
    panel = packed + code.task * form.weights * depth * width
    for chunk in code.range(depth, step=_CHUNK):
        for column in code.range(width, step=code.lanes):
            for channel in code.range(chunk + _CHUNK, start=chunk):
                real = channel.at_most(source.inputs - 1)
                for tap in code.range(source.taps):
                    value = source.load(code.task * width + column, real, tap)
                    (code.scratch + tap * code.lanes).store(value.where(real.equals(channel), 0))
                taps = [(code.scratch + tap * code.lanes).load() for tap in range(r * r)]
                halves = [transform_kernel(form, taps[j::r]) for j in range(r)]
                tile = [x for row in zip(*halves) for x in transform_kernel(form, row)]
                for index, vector in enumerate(tile):
                    (panel + (depth * index + channel) * width + column).store(vector)


def _transform_inputs(
    code: Code,
    grid: _Grid,
    source: NHWC,
    windows: list[Axis],
    zeros: Floats,
    form: Form,
    ragged: bool,
) -> None:
    """Of a block, or of one group if they are shared: along the rows, and then down the columns."""
    n, (down, across) = form.n, windows
    first, end = (code.task, code.task + 1) if grid.shared else grid.groups_of(code.task)
    for group, row, picture, top, left in grid.corners(first, end, form.m):
        points = grid.points_of(group, first)
        columns = [left * form.stride - across.before + j for j in range(n)]
        for slab in code.range(grid.depth, step=_SLAB):
            count = (grid.depth - slab).at_most(_SLAB)
            for i in code.range(n):
                y = top * form.stride - down.before + i
                line = source.at((picture * source.height + y) * source.width)
                pixels = [
                    (line + x * source.pitch).where(
                        y.indexes(source.height) & x.indexes(source.width), zeros
                    )
                    for x in columns
                ]
                for chunk in code.range(count, step=_CHUNK):
                    for pixel in pixels[n - form.m * form.stride :]:  # the next tile's new ones
                        (pixel + source.pitch * (form.m * form.stride) + slab + chunk).prefetch()
                    for at in (chunk + lane for lane in range(0, _CHUNK, code.lanes)):
                        # Past the last channel lie other maps' values, which need not be finite.
                        read = (slab + at).at_most(source.channels) if ragged else slab + at
                        is_real = code.lane_numbers() < (source.channels - read).to_vector()
                        values = transform_input(form, [(x + read).load() for x in pixels])
                        for j, x in enumerate(values):
                            half = code.scratch + i * _SLAB + at + j * n * _SLAB
                            half.store(x.where(is_real, 0) if ragged else x)
            for column in code.range(n):
                for chunk in code.range(count, step=_CHUNK):
                    place = points + column * grid.plane + (slab + chunk) * grid.rows + row * _CHUNK
                    for lane in range(0, _CHUNK, code.lanes):
                        halves = code.scratch + column * (n * _SLAB) + chunk + lane
                        values = [(halves + k * _SLAB).load() for k in range(n)]
                        for k, x in enumerate(transform_input(form, values)):
                            (place + grid.plane * (k * n) + lane).store(x)


def _multiply(
    code: Code,
    grid: _Grid,
    weights: Floats,
    order: Words,
    points: Int,
    distinct: Int,
    weights_pace: Pace,
    inputs_pace: Pace,
) -> None:
    """Leave the products of one block and one span in the scratch memory.

    Meanwhile, the next point's weights and inputs are fetched at these paces.
    """
    width, vectors = _width(code.target), code.target.packed_tile.vectors
    (first, end), size = grid.groups_of(code.task // grid.spans), grid.depth * width
    lowest, boundary = code.task % grid.spans * grid.span, grid.full.at_least(first).at_most(end)
    for index in code.range(points):
        point, own, following, next_point = (order[index * 4 + i] for i in range(4))
        following = following.where(following < distinct, grid.span * distinct)
        next_inputs = grid.points_of(first, first) + next_point * grid.plane
        inputs_ahead = Prefetcher(next_inputs, inputs_pace)
        for panel in code.range(grid.span):
            packed = weights + (lowest + panel) * distinct * size
            ahead = Prefetcher(packed + following * size, weights_pace)
            for start, stop, height in (first, boundary, grid.rows), (boundary, end, grid.rows - 1):
                for group in code.range(stop, start=start) if height else ():
                    inputs = grid.points_of(group, first) + point * grid.plane
                    place = grid.products_of(panel, group - first, 0) + point * grid.product_plane
                    sums = Accumulators(code, height, [code.vector(0)] * vectors)
                    for k in code.range(grid.depth, step=_UNROLL):
                        inputs_ahead.advance()
                        ahead.advance()
                        corner = inputs + k // _CHUNK * (_CHUNK * (grid.rows - 1)) + k
                        rows = [corner + i * _CHUNK for i in range(height)]
                        sums.add(rows, packed + own * size + k * width, _UNROLL)
                    for i, total in enumerate(total for row in sums.rows for total in row):
                        (place + i * code.lanes).store(total.value)


def _transform_outputs(
    code: Code,
    grid: _Grid,
    bias: Floats,
    finish: Finish,
    target: NHWC,
    height: Int,
    width: Int,
    form: Form,
    zoom: int,
) -> None:
    """With a `zoom` of 2, the target gets only the largest of each 2 x 2 results."""
    n, m, panel = form.n, form.m, _width(code.target)
    first, end = grid.groups_of(code.task // grid.spans)
    lowest = code.task % grid.spans * grid.span * panel
    channels = (target.channels - lowest).at_most(grid.span * panel)

    def results(picture: Int, y: Int, left: Int, halves: Floats, channel: Int) -> list[Vector]:
        """One row of a tile."""
        values = transform_output(form, [(halves + j * _SLAB).load() for j in range(n)])
        pixels = [(picture * height + y) * width + (left + j).at_most(width - 1) for j in range(m)]
        shift = (bias + channel).load()
        return list(finish.apply([(at, x + shift) for at, x in zip(pixels, values)], channel))

    for group, row, picture, top, left in grid.corners(first, end, m):
        for slab in code.range(channels, step=_SLAB):
            count = (channels - slab).at_most(_SLAB)
            for part in code.range(count, step=panel):
                products = grid.products_of((slab + part) // panel, group - first, row)
                for column in code.range(n):
                    places = [products + grid.product_plane * (column + i * n) for i in range(n)]
                    for lane in range(0, panel, code.lanes):
                        values = [(place + lane).load() for place in places]
                        halves = code.scratch + column * _SLAB + part + lane
                        for i, x in enumerate(transform_output(form, values)):
                            (halves + i * n * _SLAB).store(x)
            # Pixels past the edge land on the edge's own, which is stored after them.
            columns = [(left // zoom + j).at_most(target.width - 1) for j in range(m // zoom)]
            for y in code.range((target.height * zoom).at_most(top + m), start=top, step=zoom):
                line = (picture * target.height + y // zoom) * target.width
                for at in code.range(count, step=code.lanes):
                    channel, halves = lowest + slab + at, code.scratch + at
                    values, *below = (
                        results(picture, own, left, halves + (own - top) * (n * _SLAB), channel)
                        for own in (y, (y + 1).at_most(height - 1))[:zoom]
                    )
                    if below:
                        tall = [b.at_least(a) for a, b in zip(values, below[0])]
                        values = [
                            tall[j + 1].at_least(tall[j]).where(left + (j + 1) < width, tall[j])
                            for j in range(0, m, 2)
                        ]
                    for column, x in reversed(list(zip(columns, values))):
                        place = target.at(line + column, channel)
                        (place + target.pitch * (m // zoom)).prefetch()
                        place.store(x)
