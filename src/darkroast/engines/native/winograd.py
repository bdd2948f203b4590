"""Winograd's convolution, with its transforms in registers and its products in cache.

Tiles are spread into n x n points, each point is multiplied by its own weights, and the products
are gathered into m x m pixels. A task does all three for a block of tiles. Where there are too few
blocks to share out, the spreading is a step of its own, and the tasks divide the outputs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from darkroast.engines.native.code import Code, Int, Pointer
from darkroast.engines.native.formulas import Ending, Formula, finish
from darkroast.engines.native.plan import LINE, Argument, Plan, Region, Step, View, round_up, whole
from darkroast.engines.native.products import (
    FEW_ROWS,
    ROWS,
    Filters,
    Lookahead,
    Sums,
    filter_starts,
    heights,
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
_ROWS = ROWS[_VECTORS]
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
    span: int  # the panels whose products are gathered together


def choose(plan: Plan, filters: Filters, windows: Sequence[Window], target: View) -> Form | None:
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
        rows = tiles // _ROWS * _ROWS + round_up(tiles % _ROWS, FEW_ROWS)
        per_weight = max(rows, _PER_READ) + _PER_READ / 2 + packing
        transforms = _PER_VALUE * form.n * tiles * sum(padded)
        return form.n**2 * (padded[0] * padded[1] * per_weight + transforms)

    if plan.optimize == "none" or not forms:
        return None
    direct = filters.weights[0].size * round_up(outputs, plan.lanes) * (target.pixels + packing)
    best = min(forms, key=cost)
    return best if cost(best) < _WORTHWHILE * direct else None


def _count_tiles(target: View, m: int) -> int:
    return target.batch * whole(target.height, m) * whole(target.width, m)


def _divide(plan: Plan, tiles: int, panels: int, size: int, depth: int) -> _Division:
    """`size` is the floats in the products of one tile with one panel."""
    groups, blocks = whole(tiles, _ROWS), whole(tiles, _FUSED_TILES)
    is_fused = blocks >= max(6, 2 * plan.threads) and size * depth * panels < _FUSED_WEIGHTS
    blocks = round_up(blocks, plan.threads) if is_fused else whole(tiles, _MOST_TILES)
    block = whole(groups, blocks) * _ROWS
    most = _PRODUCT_FLOATS // (size * block)
    if not is_fused:
        most = min(most, plan.share(panels * blocks))
    span = max(n for n in range(1, max(most, 1) + 1) if panels % n == 0)
    return _Division(is_fused, blocks, block, span)


def convolve(
    plan: Plan,
    source: View,
    filters: Filters,
    windows: Sequence[Window],
    ending: Ending,
    form: Form,
) -> None:
    target, points, width = ending.target, form.n**2, _VECTORS * plan.lanes
    tiles, depth = _count_tiles(target, form.m), round_up(source.channels, LINE)
    panels = whole(target.channels, width)
    is_fused, blocks, block, span = _divide(plan, tiles, panels, points * width, depth)
    spans = panels // span

    packed = Region(points * depth * panels * width, "weights")
    packing = filters.packing_arguments(plan)
    packing |= {"packed": packed, "depth": depth, "span": span}
    plan.packing.append(Step(_pack, {"form": form}, packing, panels, form.r**2 * plan.lanes))

    # The extra line keeps the points of a tile out of each other's cache sets.
    plane = (block if is_fused else round_up(tiles, _ROWS)) * depth + LINE
    spreading: dict[str, Argument] = {
        "source": source,
        "zeros": plan.zeros(depth),
        "top": windows[0].before,
        "left": windows[1].before,
    }
    layout: dict[str, Argument] = {
        "tiles": tiles,
        "across": whole(target.width, form.m),
        "down": whole(target.height, form.m),
        "depth": depth,
        "plane": plane,
    }
    products = points * block * span * width
    arguments = layout | {
        "weights": packed,
        "bias": plan.by_channel(filters.shift, target.channels),
        "block": block,
        "blocks": blocks,
        "span": span,
        "spans": spans,
        "lead": whole(2 * width, whole(min(block, tiles), _ROWS)),
        **ending.arguments,
    }
    ragged, variant = depth != source.channels, {"form": form, "formula": ending.formula}
    if is_fused:
        scratch = products + points * plane
        step = Step(_fused, {**variant, "ragged": ragged}, arguments | spreading, blocks, scratch)
    else:
        spread = {"spread": Region(points * plane)}
        first = layout | spreading | spread
        plan.steps.append(
            Step(_spread_only, {"form": form, "ragged": ragged}, first, whole(tiles, _ROWS))
        )
        step = Step(_after_spreading, variant, arguments | spread, blocks * spans, products)
    plan.steps.append(step)


def _pack(code: Code, a: Any, *, form: Form) -> None:
    """In the order of use: by span, point, panel and input."""
    width, points = _VECTORS * code.lanes, form.n**2
    size = a.depth * width
    panel = a.packed + (code.task // a.span * a.span * points + code.task % a.span) * size
    for chunk in code.range(a.inputs, step=LINE):
        for column in code.range(width, step=code.lanes):
            first = code.task * width + column
            starts, scale = filter_starts(code, a, first), (a.scale + first).load()
            for channel in code.range((chunk + LINE).at_most(a.inputs), start=chunk):
                for tap in code.range(a.taps):
                    weights = (a.weights + channel * a.taps + tap).gather(starts)
                    (code.scratch + tap * code.lanes).store(weights * scale)
                taps = [(code.scratch + tap * code.lanes).load() for tap in range(form.r**2)]
                tile = transform_kernel(
                    form, [taps[i:][: form.r] for i in range(0, len(taps), form.r)]
                )
                for point, vector in enumerate(x for row in tile for x in row):
                    (panel + a.span * size * point + channel * width + column).store(vector)


def _corner(a: Any, tile: Int, m: int) -> tuple[Int, Int, Int]:
    """A tile's picture, and its first row and column in the target."""
    line = tile // a.across
    return line // a.down, line % a.down * m, tile % a.across * m


def _spread(
    code: Code, a: Any, first: Int, end: Int, to: Pointer, form: Form, ragged: bool
) -> None:
    """By point, then group of tiles, then line of channels, then tile."""
    source, n = a.source, form.n
    for tile in code.range(end, start=first):
        picture, top, left = _corner(a, tile, form.m)
        rows, columns = ([at + i for i in range(n)] for at in (top - a.top, left - a.left))
        pixels = [
            [
                source.at((picture * source.height + y) * source.width + x).where(
                    y.indexes(source.height) & x.indexes(source.width), a.zeros
                )
                for x in columns
            ]
            for y in rows
        ]
        index = tile - first
        start = to + index // _ROWS * _ROWS * a.depth + index % _ROWS * LINE
        for channel in code.range(a.depth, step=code.lanes):
            # Past the last channel lie other maps' values, which need not even be finite.
            read = channel.at_most(source.channels - 1) if ragged else channel
            values = [[(pixel + read).load() for pixel in row] for row in pixels]
            for row in pixels:  # the next tile's new columns, half of their lines in each round
                for pixel in row[form.r - 1 :: 2]:
                    (pixel + (source.pitch * form.m + channel * 2)).prefetch()
            is_real = code.lane_numbers() < (source.channels - channel).to_vector()
            place = start + channel // LINE * (LINE * _ROWS) + channel % LINE
            for point, x in enumerate(x for row in transform_input(form, values) for x in row):
                (place + a.plane * point).store(x.where(is_real, 0) if ragged else x)


def _multiply(code: Code, a: Any, span: Int, count: Int, spread: Pointer, form: Form) -> None:
    """Leave a span's products in the scratch memory: by tile, then panel, then point."""
    width, points = _VECTORS * code.lanes, form.n**2
    for point in code.range(points):
        for panel in code.range(a.span):
            weights = a.weights + ((span * points + point) * a.span + panel) * a.depth * width
            next_panel = Lookahead(weights + a.depth * width, a.lead)
            for top in code.range(count, step=_ROWS):
                group = spread + point * a.plane + top * a.depth
                for height in heights(code, count - top, _ROWS):
                    sums = Sums(code, height, [code.vector(0)] * _VECTORS)
                    for line in code.range(a.depth, step=LINE):
                        for i in range(LINE):
                            if i % 2 == 0:
                                next_panel.advance()
                            inputs = [group + line * _ROWS + (r * LINE + i) for r in range(height)]
                            sums.add(inputs, weights + line * width + i * width)
                    for row, totals in enumerate(sums.rows):
                        place = (((top + row) * a.span + panel) * points + point) * width
                        for i, total in enumerate(totals):
                            (code.scratch + place + i * code.lanes).store(total.value)


def _gather(
    code: Code, a: Any, span: Int, first: Int, end: Int, form: Form, formula: Formula
) -> None:
    target, n, width = a.target, form.n, _VECTORS * code.lanes
    lowest = span * a.span * width
    for tile in code.range(end, start=first):
        picture, top, left = _corner(a, tile, form.m)
        # Pixels past the edge land on the edge's own, which is stored after them.
        rows = [
            (top + i).at_most(target.height - 1) + picture * target.height for i in range(form.m)
        ]
        columns = [(left + j).at_most(target.width - 1) for j in range(form.m)]
        count = (target.channels - lowest).at_most(a.span * width)
        for index in code.range(count, step=code.lanes):
            panel = (tile - first) * a.span + index // width
            products = code.scratch + panel * (n * n * width) + index % width
            points = [[(products + (i * n + j) * width).load() for j in range(n)] for i in range(n)]
            values, bias = transform_output(form, points), (a.bias + lowest + index).load()
            results = [
                (rows[i] * target.width + columns[j], values[i][j] + bias)
                for j in range(form.m)
                for i in range(form.m)
            ]
            finish(code, a, formula, results[::-1], lowest + index)


def _tiles_of(a: Any, block: Int) -> tuple[Int, Int]:
    """Whole groups of rows, shared out evenly."""
    groups = (a.tiles + (_ROWS - 1)) // _ROWS
    first, end = (groups * index // a.blocks * _ROWS for index in (block, block + 1))
    return first, end.at_most(a.tiles)


def _fused(code: Code, a: Any, *, form: Form, ragged: bool, formula: Formula) -> None:
    first, end = _tiles_of(a, code.task)
    spread = code.scratch + a.block * a.span * (form.n**2 * _VECTORS * code.lanes)
    _spread(code, a, first, end, spread, form, ragged)
    for span in code.range(a.spans):
        _multiply(code, a, span, end - first, spread, form)
        _gather(code, a, span, first, end, form, formula)


def _spread_only(code: Code, a: Any, *, form: Form, ragged: bool) -> None:
    first = code.task * _ROWS
    end = (first + _ROWS).at_most(a.tiles)
    _spread(code, a, first, end, a.spread + first * a.depth, form, ragged)


def _after_spreading(code: Code, a: Any, *, form: Form, formula: Formula) -> None:
    (first, end), span = _tiles_of(a, code.task // a.spans), code.task % a.spans
    _multiply(code, a, span, end - first, a.spread + first * a.depth, form)
    _gather(code, a, span, first, end, form, formula)
