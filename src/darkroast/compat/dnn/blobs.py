"""OpenCV's way of turning frames into an input."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from darkroast.graph.core import Array
from darkroast.images.fitting import Size, centre_crop, resize


def per_channel(scalar: Any, channels: int) -> Array:
    """OpenCV's Scalar, which is 0 where it is not given."""
    return np.append(np.asarray(scalar, np.float32), np.zeros(channels, np.float32))[
        :channels, None, None
    ]


def _resized(frame: Array, size: Size) -> Array:
    if cv2 := sys.modules.get("cv2"):  # its fixed-point rounding differs from ours by a grey level
        return np.atleast_3d(cv2.resize(frame, size)).transpose(2, 0, 1).astype(np.float32)
    planes = resize(np.atleast_3d(frame), size, aligned_corners=False)
    return planes.round() if frame.dtype == np.uint8 else planes


def blobFromImage(
    image: Array,
    scalefactor: Any = 1.0,
    size: Any = None,
    mean: Any = 0,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int = 5,
) -> Array:
    height, width = image.shape[:2]
    target: Size = (
        (int(size[0]), int(size[1])) if size is not None and all(size) else (width, height)
    )
    zoom = max(target[0] / width, target[1] / height)
    planes = centre_crop(
        _resized(image, (round(width * zoom), round(height * zoom)) if crop else target), target
    )
    if swapRB and len(planes) >= 3:
        planes = planes[[2, 1, 0, *range(3, len(planes))]]
    factor = per_channel(scalefactor, len(planes)) if np.size(scalefactor) > 1 else scalefactor
    blob = (planes - per_channel(mean, len(planes))) * factor
    return np.ascontiguousarray(blob[None], np.float32 if ddepth else np.uint8)


def blobFromImages(images: Sequence[Array], *arguments: Any, **options: Any) -> Array:
    return np.concatenate([blobFromImage(image, *arguments, **options) for image in images])
