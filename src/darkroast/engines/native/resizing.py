"""`images.fitting.resize` as a kernel, which gives the same bits in a third of the time."""

import numpy as np

from darkroast.engines.native.arguments import Struct
from darkroast.engines.native.code import Code, Int, Pointer, Vector
from darkroast.engines.native.jit import compiler
from darkroast.engines.native.plan import Step, round_up
from darkroast.engines.native.threads import run_now
from darkroast.images import fitting
from darkroast.images.reading import Pixels


def resize(pixels: Pixels, size: fitting.Size, *, aligned_corners: bool) -> Pixels:
    (height, width, channels), lanes = pixels.shape, compiler().lanes
    if pixels.dtype != np.uint8 or min(width, size[0]) < lanes:
        return fitting.resize(pixels, size, aligned_corners=aligned_corners)
    top, bottom, down = fitting.taps(height, size[1], aligned_corners)
    left, right, across = fitting.taps(width, size[0], aligned_corners)
    planes, line = np.empty((channels, size[1], size[0]), np.float32), width * channels
    arguments = {
        "pixels": np.ascontiguousarray(pixels),
        "planes": planes,
        "line": line,
        "channels": channels,
        "width": size[0],
        "height": size[1],
        "rows": {"first": top * line, "second": bottom * line, "share": down},
        "columns": {"first": left * channels, "second": right * channels, "share": across},
    }
    run_now([Step(_resize_row, arguments, size[1], round_up(line, lanes))])
    return planes


class _Taps(Struct):
    first: Pointer
    second: Pointer
    share: Pointer


def _between(a: Vector, b: Vector, share: Vector) -> Vector:
    return (b - a).rounded_product(share) + a


def _resize_row(
    code: Code,
    pixels: Pointer,
    planes: Pointer,
    line: Int,
    channels: Int,
    width: Int,
    height: Int,
    rows: _Taps,
    columns: _Taps,
) -> None:
    # The last vector of a line steps back, so that nothing is read or written past its end.
    row, lanes = code.task, code.lanes
    top, bottom, down = rows.first[row], rows.second[row], (rows.share + row).load_broadcast()
    for start in code.range(line, step=lanes):
        at = start.at_most(line - lanes)
        upper, lower = pixels.load_bytes(top + at), pixels.load_bytes(bottom + at)
        (code.scratch + at).store(_between(upper, lower, down))
    for start in code.range(width, step=lanes):
        x = start.at_most(width - lanes)
        left, right = (
            [side[x + lane] for lane in range(lanes)] for side in (columns.first, columns.second)
        )
        for channel in code.range(channels):
            mixed, across = code.scratch + channel, (columns.share + x).load()
            target = planes + (channel * height + row) * width + x
            target.store(_between(mixed.gather(left), mixed.gather(right), across))
