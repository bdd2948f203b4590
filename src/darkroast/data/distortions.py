"""Changes to a picture's colours and sharpness. Pictures are (C, H, W) floats from 0 to 1."""

import numpy as np
from PIL import Image, ImageFilter

from darkroast.data.augmentation import Augmentation
from darkroast.graph.core import Array


def random_scale(random: np.random.Generator, most: float) -> float:
    """Uniform from 1 to `most`, and inverted half the time."""
    scale = 1 + (most - 1) * random.random()
    return scale if random.random() < 0.5 else 1 / scale


def recolour(planes: Array, options: Augmentation, random: np.random.Generator) -> Array:
    hue = options.hue * (2 * random.random() - 1)
    saturation, exposure = (
        random_scale(random, options.saturation),
        random_scale(random, options.exposure),
    )
    if len(planes) != 3 or (hue, saturation) == (0, 1):
        return planes if exposure == 1 else np.minimum(planes * exposure, 1)
    return shift_hsv(planes, hue, saturation, exposure)


def shift_hsv(planes: Array, hue: float, saturation: float, exposure: float) -> Array:
    """Turn the hue, by a share of the circle, and scale the saturation and the value."""
    red, green, blue = planes
    value = np.maximum(np.maximum(red, green), blue)
    chroma = value - np.minimum(np.minimum(red, green), blue)
    sector = np.where(
        value == red,
        green - blue,
        np.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    sector /= np.maximum(chroma, 1e-12)
    sector += 6 * hue
    sector -= 6 * np.floor(sector / 6)
    depth = np.minimum(chroma * saturation / np.maximum(value, 1e-12), 1)
    # How far each channel lies below the value: a trapezium over the six sectors.
    below = np.abs(sector - np.array([3, 2, 4], np.float32)[:, None, None])
    below[0] = 2 - below[0]
    below[1:] -= 1
    below.clip(0, 1, out=below)
    below *= -depth
    below += 1
    below *= np.minimum(value * exposure, 1)
    return np.asarray(below)


def gaussian_blur(planes: Array, size: int) -> Array:
    deviation = 0.3 * ((size - 1) / 2 - 1) + 0.8  # what OpenCV takes for a kernel of this size
    bands = (Image.fromarray((plane * 255 + 0.5).astype(np.uint8)) for plane in planes)
    blurred = [band.filter(ImageFilter.GaussianBlur(deviation)) for band in bands]
    return np.asarray(np.array(blurred) / np.float32(255))


def blur_some(planes: Array, boxes: Array, strength: int, random: np.random.Generator) -> Array:
    """A third stay sharp, a third lose their background, and a third blur all over."""
    choice = random.integers(3)
    if not strength or not choice:
        return planes
    _, height, width = planes.shape
    pixels = boxes[:, :4] * (width, height, width, height)
    if choice == 2 and strength > 1:
        size = int(min(strength, pixels[:, 2:].min(initial=8 * strength) // 8)) | 1
        return gaussian_blur(planes, size) if size > 1 else planes
    blurred = gaussian_blur(planes, 17)
    for x, y, w, h in pixels:
        inside = np.s_[
            :,
            max(int(y - h / 2), 0) : int(y + h / 2) + 1,
            max(int(x - w / 2), 0) : int(x + w / 2) + 1,
        ]
        blurred[inside] = planes[inside]
    return blurred


def add_noise(planes: Array, deviation: float, random: np.random.Generator) -> Array:
    if not deviation or random.random() < 0.5:
        return planes
    noisy: Array = planes + random.standard_normal(planes.shape, np.float32) * (deviation / 255)
    return noisy.clip(0, 1)
