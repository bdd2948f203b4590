"""A depthwise convolution or a max pool, with the convolutions before and after it.

The window slides over a ring of a few rows of one panel of channels, which is in the first-level
cache and has the padding in it. The convolution before makes each row as it is needed, so its wide
map is never stored. A pointwise convolution after takes each band of results while it is in the
second-level cache. Together they are MobileNet's expansion, depthwise layer and projection.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from darkroast.engines.native.arguments import NHWC, Record, Struct
from darkroast.engines.native.code import Code, Floats, Int, Vector
from darkroast.engines.native.kernels import direct, gemm, lines
from darkroast.engines.native.kernels.epilogue import Finish, Output
from darkroast.engines.native.kernels.gemm import Panels, row_groups
from darkroast.engines.native.kernels.operations import Convolution, Pool, Windowed
from darkroast.engines.native.plan import Plan, Step, ceil_div, round_up

_MOST_TAPS, _MOST_EXTENT = 49, 40
_MOST_DEPTH = 200  # of a convolution before: a deeper one gains less than its ragged rows cost
_RUNS = 10, 8, 7  # neighbours that are made at once, sharing their inputs


def can_slide(operation: Windowed) -> bool:
    windows = operation.windows
    if math.prod(w.size for w in windows) > _MOST_TAPS:
        return False
    if max(max(w.extent, w.stride) for w in windows) > _MOST_EXTENT:
        return False
    if isinstance(operation, Pool):
        return operation.kind == "max"
    return isinstance(operation, Convolution) and operation.is_depthwise


def can_feed(before: Convolution) -> bool:
    is_cheap = before.is_pointwise and before.depth <= _MOST_DEPTH and before.target.width > 7
    return (is_cheap or before.planes is not None) and not before.epilogue.tensors


def can_follow(plan: Plan, after: Windowed) -> bool:
    return (
        isinstance(after, Convolution)
        and after.is_pointwise
        and direct.has_few_weights(plan, after)
    )


def slide(
    whole: Plan, before: Convolution | None, operation: Windowed, after: Convolution | None
) -> None:
    source, target, (down, across) = operation.source, operation.target, operation.windows
    plan = whole.for_channels(target.channels)
    tile = gemm.choose_tile(plan, target.channels, widest=3 if plan.lanes <= 8 else 2)
    width = tile.vectors * plan.lanes
    panels = ceil_div(target.channels, width)

    # Each task makes the rows that it shares with the one above again, so it should have many.
    most = max(target.height // (2 * max(down.extent - down.stride, 0) + 1), 1)
    parts = ceil_div(plan.threads, target.batch)  # of a picture
    parts *= 2 if parts > 1 and most >= 12 * parts else 1
    span = panels
    if parts > most or (not before and not after and target.height < 20):
        parts, span = most if parts > panels else 1, ceil_div(panels, parts)
        span = max(span, ceil_div(panels * parts, 2 * plan.threads))
    is_joined = after is not None and span == panels
    pitch = plan.pitch(target.channels)
    row_floats = target.width * pitch + down.stride * source.width * (
        before.source.pitch if before else source.pitch
    )
    rows = max(plan.target.cache // 4 // row_floats, 2)
    per_part = ceil_div(target.height // parts, rows)
    bands = {"count": parts * per_part, "height": target.height, "width": target.width}

    band_floats = ceil_div(target.height, parts * per_part) * target.width * pitch * is_joined
    band_floats = round_up(band_floats, plan.target.line)
    columns = max(across.before + source.width, (target.width - 1) * across.stride + across.extent)
    line = round_up(columns * width, plan.target.line)
    ring_floats = line * down.extent
    fitting = [run for run in _RUNS if run <= target.width] or [target.width]
    filters = operation.filters if isinstance(operation, Convolution) else None
    window = {
        "size": (down.size, across.size),
        "strides": (down.stride, across.stride),
        "dilations": (down.dilation, across.dilation),
        "run": min(fitting, key=lambda run: round_up(target.width, run)),
        "weights": filters and gemm.pack(plan, filters, plan.lanes),
        "bias": filters and plan.by_channel(filters.shift, target.channels),
    }
    plan.add(
        _slide,
        target.batch * parts * ceil_div(panels, span),
        band_floats + ring_floats * (span if per_part > 1 else 1),
        feed=lines.convolved(plan, before, tile) if before else lines.Copied.of(source=source),
        ring={
            "offset": band_floats,
            "step": ring_floats * (per_part > 1),
            "line": line,
            "top": down.before,
            "left": across.before,
            "height": source.height,
            "width": source.width,
            "vectors": tile.vectors,
        },
        window=window,
        finish=operation.epilogue,
        target=None if is_joined else target,
        after=_projection(whole, after, bands, pitch) if after and is_joined else None,
        bands=bands,
        per_task=per_part,
        channels=target.channels,
        pitch=pitch,
        span=span * width,
    )
    if after and not is_joined:
        direct.convolve(whole.for_channels(after.target.channels), after)


def _projection(plan: Plan, after: Convolution, bands: dict[str, int], pitch: int) -> Step:
    plan = plan.for_channels(after.target.channels)
    tile = gemm.choose_tile(plan, after.target.channels)
    fewest = bands["height"] // bands["count"] * bands["width"]
    panels = gemm.panels(plan, after.filters, tile, fewest)
    return plan.step(_project, 0, panels=panels, output=after.epilogue, bands=bands, pitch=pitch)


class _Bands(Struct):
    """A picture's rows, in so many even bands."""

    count: Int
    height: Int
    width: Int

    def rows(self, band: Int) -> tuple[Int, Int, Int]:
        """Its picture, its first row, and the row after its last."""
        index = band % self.count
        first, end = (self.height * i // self.count for i in (index, index + 1))
        return band // self.count, first, end


class _Ring(Struct):
    offset: Int  # in the scratch memory
    step: Int  # to the next panel's, or 0 if none need outlast a band
    line: Int
    top: Int  # padding
    left: Int
    height: Int  # of the map
    width: Int
    vectors: int


class _Window(Struct):
    size: tuple[int, int]
    strides: tuple[int, int]
    dilations: tuple[int, int]
    run: int
    weights: Floats | None  # without them, it takes the maximum
    bias: Floats | None

    @property
    def extent(self) -> int:
        return (self.size[0] - 1) * self.dilations[0] + 1

    def reduce(self, rows: Sequence[Floats], pitch: int, channel: Int) -> list[Vector]:
        """The results of a run of windows, from where the first one starts in each of its rows."""
        code, wide, stride, dilation = (
            channel.code,
            self.size[1],
            self.strides[1],
            self.dilations[1],
        )
        offsets = [[k * stride + j * dilation for j in range(wide)] for k in range(self.run)]
        used = sorted({offset for own in offsets for offset in own})
        if not (self.weights and self.bias):
            tallest = {at: _largest([(row + at * pitch).load() for row in rows]) for at in used}
            return [_largest([tallest[at] for at in own]) for own in offsets]
        sums = [(self.bias + channel).load()] * self.run
        for i, row in enumerate(rows):
            taps = self.weights + channel * (len(rows) * wide) + i * wide * code.lanes
            weights = [(taps + j * code.lanes).load() for j in range(wide)]
            for at in used:
                value = (row + at * pitch).load()
                for k, own in enumerate(offsets):
                    if at in own:
                        sums[k] += value * weights[own.index(at)]
        return sums


def _largest(values: Sequence[Vector]) -> Vector:
    return values[-1].at_least(_largest(values[:-1])) if len(values) > 1 else values[0]


def _slide(
    code: Code,
    feed: lines.Lines,
    ring: _Ring,
    window: _Window,
    finish: Finish,
    target: NHWC | None,
    after: Record | None,
    bands: _Bands,
    per_task: Int,
    channels: Int,
    pitch: Int,
    span: Int,
) -> None:
    """Rows are counted from the top of the padding. Without a target, a band is left in scratch."""
    width, extent, stride = ring.vectors * code.lanes, window.extent, window.strides[0]
    spans = (channels + span - 1) // span
    first, lowest = code.task // spans * per_task, code.task % spans * span

    def fill(line: Floats, start: Int, stop: Int) -> None:
        for at in code.range(stop, start=start, step=code.lanes):
            (line + at).store(code.vector(0 if window.weights else -math.inf))

    for band in code.range(first + per_task, start=first):
        picture, top, bottom = bands.rows(band)
        above = (picture * bands.height + top) * bands.width
        results = (
            replace(target, start=target.at(above))
            if target
            else NHWC(code.scratch, pitch, channels, bands.height, bands.width)
        )
        for channel in code.range((lowest + span).at_most(channels), start=lowest, step=width):
            slots = code.scratch + ring.offset + (channel - lowest) // width * ring.step
            with code.when(band.equals(first)):
                for slot in code.range(extent):
                    fill(slots + slot * ring.line, code.int(0), ring.left * width)
                    fill(slots + slot * ring.line, (ring.left + ring.width) * width, ring.line)
            for row in code.range(bottom, start=top):
                kept = code.int(0).where(band.equals(first) & row.equals(top), extent - stride)
                for y in code.range(row * stride + extent, start=row * stride + kept.at_least(0)):
                    line = slots + y % extent * ring.line + ring.left * width
                    for is_inside in code.either((y - ring.top).indexes(ring.height)):
                        if is_inside:
                            feed.make(picture, y - ring.top, channel, line, ring.vectors)
                        else:
                            fill(line, code.int(0), ring.width * width)
                ys = [row * stride + i * window.dilations[0] for i in range(window.size[0])]
                rows = [slots + y % extent * ring.line for y in ys]
                leftmost = (row - top) * bands.width
                _reduce_row(code, window, finish, rows, width, results, above, leftmost, channel)
        if after:
            after.run(band, code.scratch)


def _reduce_row(
    code: Code,
    window: _Window,
    finish: Finish,
    rows: Sequence[Floats],
    width: int,
    band: NHWC,
    above: Int,
    leftmost: Int,
    channel: Int,
) -> None:
    """`above` counts the pixels before the band, and `leftmost` those in it before this row."""
    for start in code.range(band.width, step=window.run):
        x = start.at_most(band.width - window.run)
        for lane in code.range((band.channels - channel).at_most(width), step=code.lanes):
            corners = [row + x * (window.strides[1] * width) + lane for row in rows]
            values = window.reduce(corners, width, channel + lane)
            results = [(above + leftmost + x + k, value) for k, value in enumerate(values)]
            place = band.at(leftmost + x, channel + lane)
            for k, vector in enumerate(finish.apply(results, channel + lane)):
                (place + band.pitch * k).store(vector)


def _project(code: Code, panels: Panels, output: Output, bands: _Bands, pitch: Int) -> None:
    """Of the band in the scratch memory, whose number is the task."""
    picture, top, bottom = bands.rows(code.task)
    above = (picture * bands.height + top) * bands.width
    for first, height in row_groups(code, 0, (bottom - top) * bands.width, panels.rows):
        rows = [code.scratch + first * pitch + pitch * i for i in range(height)]
        for channel in code.range(output.target.channels, step=panels.width):
            sums = panels.start(height, channel)
            panels.multiply(sums, rows, panels.at(channel), panels.depth)
            sums.store(output, above + first, channel)
