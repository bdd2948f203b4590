"""A classifier's training pictures: a random crop of each, alone or mixed with others."""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image

from darkroast.data import distortions
from darkroast.data.augmentation import Augmentation
from darkroast.data.samples import Sample
from darkroast.graph.core import Array
from darkroast.images.fitting import Size
from darkroast.images.reading import read_picture, to_image


def classifier_example(
    sample: Sample,
    other: Callable[[], Sample],
    channels: int,
    size: Size,
    options: Augmentation,
    random: np.random.Generator,
    classes: int,
) -> tuple[Array, Array]:
    """The input, and each class's share of it. `other` draws a picture to mix in."""
    planes, truth = _view(sample, channels, size, options, random), np.zeros(classes, np.float32)
    kinds = [kind for kind in ("mixup", "cutmix", "mosaic") if getattr(options, kind)]
    kind = kinds[random.integers(len(kinds))] if kinds and random.random() < 0.5 else None
    for region in _regions(kind, size, random):
        guest = other()
        pasted = _view(guest, channels, size, options, random)[region]
        weight = 0.5 if kind == "mixup" else 1.0
        planes[region] += (pasted - planes[region]) * weight
        truth[guest.label] += weight * pasted.size / planes.size
    truth[sample.label] += 1 - truth.sum()
    if (eps := options.label_smooth_eps) and classes > 1:
        truth = truth * (1 - eps) + (1 - truth) * (eps / (classes - 1))
    return planes, truth


def _regions(kind: str | None, size: Size, random: np.random.Generator) -> list[tuple[slice, ...]]:
    """The parts of the picture that others take."""
    if kind == "cutmix":
        w, h = (random.uniform(0.3, 0.8, 2) * size).astype(int)
        x, y = random.integers(size[0] - w + 1), random.integers(size[1] - h + 1)
        return [np.s_[:, y : y + h, x : x + w]]
    if kind == "mosaic":
        x, y = (random.uniform(0.2, 0.8, 2) * size).astype(int)
        return [np.s_[:, :y, x:], np.s_[:, y:, :x], np.s_[:, y:, x:]]
    return [np.s_[:, :, :]] if kind else []


def _view(
    sample: Sample, channels: int, size: Size, options: Augmentation, random: np.random.Generator
) -> Array:
    image = to_image(read_picture(sample.picture, channels))
    (width, height), aspect = size, distortions.random_scale(random, options.aspect)
    short_side = int(random.integers(options.min_crop, max(options.min_crop, options.max_crop) + 1))
    zoom_y = max(short_side, 1) / min(image.height, image.width / aspect)
    zoom_x = zoom_y / aspect
    across, down, turn = random.uniform(-1, 1, 3).tolist()
    centre_x = (image.width + across * max(image.width - width / zoom_x, 0)) / 2
    centre_y = (image.height + down * max(image.height - height / zoom_y, 0)) / 2
    angle = math.radians(options.angle * turn)
    mirror = -1 if options.flip and random.random() < 0.5 else 1
    # From a pixel of the view to one of the source.
    a, b = mirror * math.cos(angle) / zoom_x, -math.sin(angle) / zoom_x
    d, e = mirror * math.sin(angle) / zoom_y, math.cos(angle) / zoom_y
    matrix = (
        a,
        b,
        centre_x - (a * width + b * height) / 2,
        d,
        e,
        centre_y - (d * width + e * height) / 2,
    )
    # With an alpha channel Pillow would premultiply, so those pictures go band by band.
    parts = image.split() if "A" in image.mode else [image]
    moved = [
        part.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
        for part in parts
    ]
    planes = (
        np.dstack([np.asarray(part) for part in moved])
        .transpose(2, 0, 1)
        .astype(np.float32, order="C")
        / 255
    )
    planes = distortions.recolour(planes, options, random)
    if options.blur and random.random() < 0.25:
        planes = distortions.gaussian_blur(planes, 17 if options.blur == 1 else options.blur | 1)
    return distortions.add_noise(planes, options.noise, random)
