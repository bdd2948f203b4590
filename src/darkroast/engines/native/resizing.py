"""`images.fitting.resize` as a kernel, which gives the same bits in a third of the time."""

from typing import Any

import numpy as np

from darkroast.engines.native.code import Code, Vector
from darkroast.engines.native.jit import compiler
from darkroast.engines.native.plan import Argument, Step, round_up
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
    arguments: dict[str, Argument] = {
        "pixels": np.ascontiguousarray(pixels),
        "planes": planes,
        "line": line,
        "channels": channels,
        "width": size[0],
        "height": size[1],
        "top": top * line,
        "bottom": bottom * line,
        "down": down,
        "left": left * channels,
        "right": right * channels,
        "across": across,
    }
    run_now([Step(_resize_row, {}, arguments, size[1], round_up(line, lanes))])
    return planes


def _between(a: Vector, b: Vector, share: Vector) -> Vector:
    return (b - a).rounded_product(share) + a


def _resize_row(code: Code, a: Any) -> None:
    # The last vector of a line steps back, so that nothing is read or written past its end.
    row, lanes = code.task, code.lanes
    top, bottom, down = a.top[row], a.bottom[row], (a.down + row).load_one()
    for start in code.range(a.line, step=lanes):
        at = start.at_most(a.line - lanes)
        upper, lower = a.pixels.load_bytes(top + at), a.pixels.load_bytes(bottom + at)
        (code.scratch + at).store(_between(upper, lower, down))
    for start in code.range(a.width, step=lanes):
        x = start.at_most(a.width - lanes)
        left, right = ([side[x + lane] for lane in range(lanes)] for side in (a.left, a.right))
        for channel in code.range(a.channels):
            line, across = code.scratch + channel, (a.across + x).load()
            target = a.planes + (channel * a.height + row) * a.width + x
            target.store(_between(line.gather(left), line.gather(right), across))
