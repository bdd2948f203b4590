"""`images.fitting.resize` as a kernel, which gives the same bits in a third of the time."""

from functools import lru_cache

import numpy as np

from darkroast.engines.native.arguments import Struct
from darkroast.engines.native.code import Bytes, Code, Floats, Int, Vector, Words
from darkroast.engines.native.executable import Executable
from darkroast.engines.native.plan import CallerArray, Plan, round_up
from darkroast.engines.native.target import Target, host
from darkroast.images import fitting
from darkroast.images.reading import Pixels


def resize(
    pixels: Pixels, size: fitting.Size, *, aligned_corners: bool, target: Target | None = None
) -> Pixels:
    target = target or host()
    if not target or pixels.dtype != np.uint8 or min(pixels.shape[1], size[0]) < target.lanes:
        return fitting.resize(pixels, size, aligned_corners=aligned_corners)
    return _resizer(target, pixels.shape, *size, aligned_corners)({"pixels": pixels})["planes"]


@lru_cache(16)
def _resizer(
    target: Target, shape: tuple[int, ...], width: int, height: int, aligned_corners: bool
) -> Executable:
    def taps(length: int, count: int, unit: int) -> dict[str, object]:
        first, second, share = fitting.taps(length, count, aligned_corners)
        first, second = (indices.astype(np.int64) * unit for indices in (first, second))
        return {"first": first, "second": second, "share": share}

    channels, line = shape[2], shape[1] * shape[2]
    pixels, planes = CallerArray(shape, "uint8"), CallerArray((channels, height, width))
    plan = Plan(target, threads=1, inputs={"pixels": pixels}, outputs={"planes": planes})
    plan.add(
        _resize_row,
        height,
        round_up(line, target.lanes),
        source=pixels.slot,
        target=planes.slot,
        line=line,
        channels=channels,
        width=width,
        height=height,
        rows=taps(shape[0], height, line),
        columns=taps(shape[1], width, channels),
    )
    return Executable(plan)


class _Taps(Struct):
    first: Words
    second: Words
    share: Floats


def _between(a: Vector, b: Vector, share: Vector) -> Vector:
    return (b - a).unfused_multiply_add(share, a)


def _resize_row(
    code: Code,
    source: Words,
    target: Words,
    line: Int,
    channels: Int,
    width: Int,
    height: Int,
    rows: _Taps,
    columns: _Taps,
) -> None:
    # The last vector of a line steps back, so that nothing is read or written past its end.
    row, lanes = code.task, code.lanes
    pixels, planes = source.pointer(0, Bytes), target.pointer(0, Floats)
    top, bottom, down = rows.first[row], rows.second[row], (rows.share + row).load_broadcast()
    for start in code.range(line, step=lanes):
        at = start.at_most(line - lanes)
        upper, lower = (pixels + top + at).load(), (pixels + bottom + at).load()
        (code.scratch + at).store(_between(upper, lower, down))
    for start in code.range(width, step=lanes):
        x = start.at_most(width - lanes)
        left, right = (
            [side[x + lane] for lane in range(lanes)] for side in (columns.first, columns.second)
        )
        for channel in code.range(channels):
            mixed, across = code.scratch + channel, (columns.share + x).load()
            place = planes + (channel * height + row) * width + x
            place.store(_between(mixed.gather(left), mixed.gather(right), across))
