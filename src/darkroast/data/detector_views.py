"""A detector's training pictures: a random window of each, alone or mixed with others."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from darkroast.data import distortions
from darkroast.data.augmentation import Augmentation
from darkroast.data.samples import Sample
from darkroast.detection.boxes import from_corners, to_corners
from darkroast.graph.core import Array
from darkroast.images.fitting import LETTERBOX_GREY, Size, resize
from darkroast.images.reading import read_picture


@dataclass(frozen=True)
class _View:
    planes: Array
    corners: Array  # rows of x1, y1, x2, y2 as fractions of the view, not clipped to it
    classes: Array
    extent: Array  # the corners of the picture itself


def detector_example(
    sample: Sample,
    other: Callable[[], Sample],
    channels: int,
    size: Size,
    options: Augmentation,
    random: np.random.Generator,
) -> tuple[Array, Array]:
    """The input, and its rows of x, y, w, h, class and weight. `other` draws a picture to
    mix in.
    """
    kinds = [
        kind for kind, wanted in ((_mosaic, options.mosaic), (_mixup, options.mixup)) if wanted
    ]
    first = _view(sample, channels, size, options, random)
    if kinds and random.random() < 0.5:
        mix = kinds[random.integers(len(kinds))]
        planes, rows = mix(
            first, lambda: _view(other(), channels, size, options, random), options, random
        )
    else:
        planes, rows = first.planes, _rows(first)
    rows = rows[(rows[:, 2:4] * size >= 1).all(1)]
    return planes, random.permutation(rows)[: options.max_boxes]


def _rows(
    view: _View, shift: Array | float = 0, bounds: Array | None = None, weight: float = 1
) -> Array:
    low, high = (0, 1) if bounds is None else (np.tile(bounds[:2], 2), np.tile(bounds[2:], 2))
    boxes = from_corners(np.clip(view.corners + shift, low, high))
    return np.column_stack([boxes, view.classes, np.full(len(boxes), weight)])


def _window(source: Array, size: Size, options: Augmentation, random: np.random.Generator) -> Array:
    """The corners, in source pixels, of what the network will see. It may reach past the
    picture.
    """
    target = np.array(size)
    if options.on_canvas:
        stretched = source * (1 + options.jitter * random.uniform(-1, 1, 2))
        extent = source * target / (stretched * (target / stretched).min())
        low = (source - extent) * random.random(2)
        return np.concatenate([low, low + extent])
    inward = options.jitter * random.uniform(-1, 1, (2, 2))
    if options.resize != 1:
        zoom = max(options.resize, 1 / options.resize)
        inward += random.uniform(1 - zoom, 1 - 1 / zoom, (2, 1)) / 2
    if options.letterbox:
        inward -= (target * (source / target).max() / source - 1) / 2
    return np.concatenate([inward[0] * source, (1 - inward[1]) * source])


def _view(
    sample: Sample, channels: int, size: Size, options: Augmentation, random: np.random.Generator
) -> _View:
    pixels = read_picture(sample.picture, channels)
    height, width = pixels.shape[:2]
    left, top, right, bottom = (
        _window(np.array([width, height]), size, options, random).round().astype(int).tolist()
    )
    left, top = min(left, width - 1), min(top, height - 1)
    right, bottom = max(right, left + 1, 1), max(bottom, top + 1, 1)
    window = pixels[max(top, 0) : bottom, max(left, 0) : right]
    if window.shape[:2] != (bottom - top, right - left):
        fill = (
            [LETTERBOX_GREY * 255] * channels
            if options.on_canvas
            else pixels[::8, ::8].mean((0, 1))
        )
        inside, window = window, np.empty((bottom - top, right - left, channels), np.uint8)
        window[:] = np.tile(np.round(fill).astype(np.uint8), (right - left, 1))
        window[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
    planes = resize(window, size, aligned_corners=True)
    planes /= 255
    boxes = sample.boxes[sample.boxes[:, 5] == 0]
    corners = np.vstack([to_corners(boxes[:, :4]), [0, 0, 1, 1]]) * ((width, height) * 2)
    corners = (corners - (left, top) * 2) / ((right - left, bottom - top) * 2)
    if options.flip and random.random() < 0.5:
        planes = planes[..., ::-1].copy()
        corners[:, [0, 2]] = 1 - corners[:, [2, 0]]
    planes = distortions.recolour(planes, options, random)
    planes = distortions.blur_some(
        planes, from_corners(corners[:-1].clip(0, 1)), options.blur, random
    )
    return _View(
        distortions.add_noise(planes, options.noise, random),
        corners[:-1],
        boxes[:, 4],
        corners[-1].clip(0, 1),
    )


def _mixup(
    first: _View, another: Callable[[], _View], options: Augmentation, random: np.random.Generator
) -> tuple[Array, Array]:
    second = another()
    return (first.planes + second.planes) / 2, np.vstack(
        [_rows(view, weight=0.5) for view in (first, second)]
    )


def _mosaic(
    first: _View, another: Callable[[], _View], options: Augmentation, random: np.random.Generator
) -> tuple[Array, Array]:
    """Four views meet at a point. Each is shifted, not scaled, to put its own corner there."""
    planes, rows = np.empty_like(first.planes), []
    size = np.array(planes.shape[:0:-1])
    cut = (random.uniform(0.2, 0.8, 2) * size).astype(int)
    for quadrant, view in enumerate([first, another(), another(), another()]):
        is_after = np.array([quadrant % 2, quadrant // 2], bool)
        start, end = np.where(is_after, cut, 0), np.where(is_after, size, cut)
        corner = (np.where(is_after, view.extent[:2], view.extent[2:]) * size).astype(int)
        origin = np.clip(corner - cut + start, 0, size - (end - start))
        (x, y), (w, h), (u, v) = start, end - start, origin
        planes[:, y : y + h, x : x + w] = view.planes[:, v : v + h, u : u + w]
        shift, bounds = (
            np.tile((start - origin) / size, 2),
            np.concatenate([start / size, end / size]),
        )
        inside, whole = _rows(view, shift, bounds), _rows(view, shift)
        # Without mosaic_bound a box keeps its hidden part, but one that is wholly hidden goes.
        rows.append(
            (inside if options.mosaic_bound else whole)[(inside[:, 2:4] * size >= 1).all(1)]
        )
    return planes, np.vstack(rows)
