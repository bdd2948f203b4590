"""Winograd's convolution, with its transforms and its GEMMs in cache.

The input transform turns a tile into n x n points, a GEMM multiplies each by its own weights, and
the output transform makes m x m pixels. Tiles go in groups, which are a GEMM's rows, and groups in
blocks. A task does all three parts for a block. Where blocks are too few to share out, the input
transform is a step of its own, and tasks divide the outputs into spans.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from darkroast.engines.native.arguments import NHWC, Axis, Record, Struct
from darkroast.engines.native.code import Code, Floats, Int, Integer, Words
from darkroast.engines.native.kernels import gemm
from darkroast.engines.native.kernels.epilogue import Finish
from darkroast.engines.native.kernels.gemm import Accumulators, Prefetcher, Unpacked
from darkroast.engines.native.kernels.operations import Convolution, Pool, Windowed
from darkroast.engines.native.kernels.transforms import (
    FORMS,
    Form,
    transform_input,
    transform_kernel,
    transform_output,
)
from darkroast.engines.native.plan import Plan, Region, View, ceil_div, round_up

_CHUNK = 16  # channels of one tile that lie together
_SLAB = 64  # channels that go through both axes of a transform together, in the first-level cache
# In multiply-adds: transforming a value (for each of n), reading a weight, and packing one.
_PER_VALUE, _PER_READ, _PER_PACKED = 3, 16, 60
_WORTHWHILE = 0.9
_MOST_WEIGHTS = 2**26
_LEAST_FOR_SIX = 64  # inputs: with fewer, F(6, 3) gains too little for four times the error
_FUSED_TILES, _MOST_TILES, _FUSED_WEIGHTS = 24, 64, 2**21


def choose(plan: Plan, convolution: Convolution) -> Form | None:
    """The form that makes this convolution cheapest, if any clearly beats the direct one."""
    (outputs, inputs), target = convolution.filters.weights.shape[:2], convolution.target
    padded = round_up(inputs, _CHUNK), round_up(outputs, _width(plan))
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
        transforms = _PER_VALUE * 6 * form.n**2 * tiles * sum(padded)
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


def _width(plan: Plan) -> int:
    return plan.target.packed_tile.vectors * plan.lanes


def _count_tiles(target: View, m: int) -> int:
    return target.batch * ceil_div(target.height, m) * ceil_div(target.width, m)


class _Division(NamedTuple):
    is_fused: bool
    blocks: int
    span: int  # the panels whose products are transformed together


def _divide(plan: Plan, form: Form, tiles: int, groups: int, depth: int, panels: int) -> _Division:
    weights = form.weights * depth * panels * _width(plan)
    # Weights that stay in the second-level cache cost little to read again for each small block.
    most = _FUSED_TILES // 2 if weights < plan.target.cache // 2 else _FUSED_TILES
    blocks = ceil_div(tiles, most)
    is_fused = blocks >= max(6, 2 * plan.threads) and weights < _FUSED_WEIGHTS
    blocks = round_up(blocks, plan.threads) if is_fused else ceil_div(tiles, _MOST_TILES)
    blocks = min(blocks, groups)
    most = plan.target.cache * 7 // 16 // (form.n**2 * _width(plan) * ceil_div(tiles, blocks))
    if not is_fused:
        most = min(most, plan.grain(panels * blocks))
    span = max(n for n in range(1, max(most, 1) + 1) if panels % n == 0)
    return _Division(is_fused, blocks, span)


def convolve(
    plan: Plan, convolution: Convolution, form: Form, pool: Windowed | None = None
) -> None:
    source, target, filters = convolution.source, convolution.target, convolution.filters
    points, width, line = form.n**2, _width(plan), plan.target.line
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
    tile_floats = points * span * width + line
    grid = {
        "tiles": tiles,
        "groups": groups,
        "blocks": blocks,
        "across": ceil_div(target.width, form.m),
        "down": ceil_div(target.height, form.m),
        "depth": depth,
        "plane": plane,
        "span": span * width,
        "spans": panels // span,
        "tile_floats": tile_floats,
        "shared": None if is_fused else Region(points * plane),
        "own": points * _SLAB + slots * tile_floats,
        "products": points * _SLAB,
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
    lead = ceil_div(2 * width, ceil_div(groups, blocks))
    multiply = plan.step(
        _multiply,
        0,
        grid=grid,
        weights=packed,
        order=_order(form),
        points=points,
        distinct=form.weights,
        lead=lead,
        lines=min(ceil_div(lead, line), 2),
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
        points * (_SLAB + plane * is_fused) + slots * tile_floats,
        grid=grid,
        inputs=inputs if is_fused else None,
        multiply=multiply,
        outputs=outputs,
    )


def _order(form: Form) -> np.ndarray:
    """Each point, its weights, and the next other weights. Points that share them are together."""
    each = np.array(form.weight_of_point)
    weights = np.add.outer(each * (each[-1] + 1), each).ravel()
    points = np.argsort(weights, kind="stable")
    return np.stack([points, weights[points], weights[points] + 1], 1).astype(np.int64)


class _Grid(Struct):
    """The scratch memory holds a slab of half-done points, the products, and its own points."""

    tiles: Int
    groups: Int
    blocks: Int
    across: Int
    down: Int
    depth: Int
    plane: Int  # floats from one point's transformed inputs to the next one's
    span: Int
    spans: Int
    tile_floats: Int  # of a tile's products
    shared: Floats | None  # all blocks' points, if they are made in a step before
    own: Int
    products: Int
    rows: int

    def groups_of(self, block: Int) -> tuple[Int, Int]:
        return self.groups * block // self.blocks, self.groups * (block + 1) // self.blocks

    def tiles_of(self, group: Int) -> tuple[Int, Int]:
        return self.tiles * group // self.groups, self.tiles * (group + 1) // self.groups

    def corners(self, group: Int, m: int) -> Iterator[tuple[Int, Int, Int, Int]]:
        """Each tile's row in the group, its picture, and its first row and column in the target."""
        first, end = self.tiles_of(group)
        for tile in group.code.range(end, start=first):
            line = tile // self.across
            yield tile - first, line // self.down, line % self.down * m, tile % self.across * m

    def points_of(self, group: Int) -> Floats:
        """By point, then chunk of channels, then tile."""
        if self.shared:
            return self.shared + group * self.rows * self.depth
        most = (self.groups + self.blocks - 1) // self.blocks
        return group.code.scratch + self.own + group % most * self.rows * self.depth

    def products_of(self, index: Int, row: Integer) -> Floats:
        """Of a tile in the block's group with this index: by point, then output."""
        return index.code.scratch + self.products + (index * self.rows + row) * self.tile_floats


def _run_block(
    code: Code, grid: _Grid, inputs: Record | None, multiply: Record, outputs: Record
) -> None:
    first, end = code.task, code.task + 1
    if inputs:
        lowest, highest = grid.groups_of(code.task)
        for group in code.range(highest, start=lowest):
            inputs.run(group, code.scratch)
        first, end = first * grid.spans, end * grid.spans
    for task in code.range(end, start=first):
        multiply.run(task, code.scratch)
        outputs.run(task, code.scratch)


def _pack(code: Code, source: Unpacked, packed: Floats, depth: Int, form: Form) -> None:
    """By panel, then point, then input."""
    width, r = code.target.packed_tile.vectors * code.lanes, form.r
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
    """Of the group whose number is the task: along the rows, and then down the columns."""
    n, (down, across), points = form.n, windows, grid.points_of(code.task)
    for row, picture, top, left in grid.corners(code.task, form.m):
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
            for j in code.range(n):
                for chunk in code.range(count, step=_CHUNK):
                    place = points + j * grid.plane + (slab + chunk) * grid.rows + row * _CHUNK
                    for lane in range(0, _CHUNK, code.lanes):
                        halves = code.scratch + j * (n * _SLAB) + chunk + lane
                        values = [(halves + i * _SLAB).load() for i in range(n)]
                        for i, x in enumerate(transform_input(form, values)):
                            (place + grid.plane * (i * n) + lane).store(x)


def _multiply(
    code: Code,
    grid: _Grid,
    weights: Floats,
    order: Words,
    points: Int,
    distinct: Int,
    lead: Int,
    lines: int,
) -> None:
    """Leave the products of one block and one span in the scratch memory."""
    vectors, lowest = code.target.packed_tile.vectors, code.task % grid.spans * grid.span
    width, (first, end) = vectors * code.lanes, grid.groups_of(code.task // grid.spans)
    for index in code.range(points):
        point, own, following = (order[index * 3 + i] for i in range(3))
        following = following.where(following < distinct, grid.span // width * distinct)
        for column in code.range(grid.span, step=width):
            panel = weights + (lowest + column) * distinct * grid.depth
            ahead = Prefetcher(panel + following * grid.depth * width, lead, lines)
            for group in code.range(end, start=first):
                start, stop = grid.tiles_of(group)
                inputs = grid.points_of(group) + point * grid.plane
                for is_full in code.either((stop - start).equals(grid.rows)):
                    height = grid.rows if is_full else max(grid.rows - 1, 1)
                    sums = Accumulators(code, height, [code.vector(0)] * vectors)
                    for chunk in code.range(grid.depth, step=_CHUNK):
                        for k in range(0, _CHUNK, 4):
                            ahead.advance()
                            ahead.advance()
                            rows = [
                                inputs + chunk * grid.rows + (i * _CHUNK + k) for i in range(height)
                            ]
                            sums.add(
                                rows, panel + (own * grid.depth + chunk) * width + k * width, 4
                            )
                    for row, totals in enumerate(sums.rows):
                        place = grid.products_of(group - first, row) + point * grid.span + column
                        for i, total in enumerate(totals):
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
    n, m, lowest = form.n, form.m, code.task % grid.spans * grid.span
    first, end = grid.groups_of(code.task // grid.spans)
    channels = (target.channels - lowest).at_most(grid.span)
    for group in code.range(end, start=first):
        for row, picture, top, left in grid.corners(group, m):
            for slab in code.range(channels, step=_SLAB):
                count = (channels - slab).at_most(_SLAB)
                for j in code.range(n):
                    products = grid.products_of(group - first, row) + j * grid.span + slab
                    for at in code.range(count, step=code.lanes):
                        values = [(products + grid.span * (i * n) + at).load() for i in range(n)]
                        for i, x in enumerate(transform_output(form, values)):
                            (code.scratch + j * _SLAB + at + i * n * _SLAB).store(x)
                # Pixels past the edge land on the edge's own, which is stored after them.
                columns = [(left // zoom + j).at_most(target.width - 1) for j in range(m // zoom)]
                for i in code.range((target.height * zoom - top).at_most(m), step=zoom):
                    line = (picture * target.height + (top + i) // zoom) * target.width
                    for at in code.range(count, step=code.lanes):
                        channel, lines = lowest + slab + at, []
                        for own in (i, (i + 1).at_most(height - 1 - top))[:zoom]:
                            halves = code.scratch + own * (n * _SLAB) + at
                            values = [(halves + j * _SLAB).load() for j in range(n)]
                            y, shift = picture * height + top + own, (bias + channel).load()
                            results = [
                                (y * width + (left + j).at_most(width - 1), x + shift)
                                for j, x in enumerate(transform_output(form, values))
                            ]
                            lines.append(list(finish.apply(results, channel)))
                        values = lines[0]
                        if zoom == 2:
                            tall = [b.at_least(a) for a, b in zip(*lines)]
                            values = [
                                tall[j + 1].at_least(tall[j]).where(left + (j + 1) < width, tall[j])
                                for j in range(0, m, 2)
                            ]
                        for column, x in reversed(list(zip(columns, values))):
                            place = target.at(line + column, channel)
                            (place + target.pitch * (m // zoom)).prefetch()
                            place.store(x)
