"""Pictures as people have them, as upright (height, width, channels) arrays."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from darkroast import files, limits
from darkroast.errors import Error, Where

Pixels: TypeAlias = NDArray[Any]  # uint8 from 0 to 255, or float32 from 0 to 1
Picture: TypeAlias = files.PathLike | Image.Image | Pixels

SUFFIXES = frozenset(
    ".jpg .jpeg .jfif .png .bmp .gif .ppm .pgm .tif .tiff .webp .avif .tga".split()  # noqa: SIM905
)
# Pillow would also open formats that it hands to outside programs, such as EPS.
_COMMON_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM")
_RARE_FORMATS = ("TIFF", "WEBP", "AVIF", "TGA")
_ORIENTATION = 0x0112
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


@contextmanager
def opening(source: files.PathLike | bytes, where: Where = None) -> Iterator[Image.Image]:
    """Open a picture lazily. Whatever then fails in decoding it becomes our error."""
    where = where if isinstance(source, bytes) else source
    with io.BytesIO(source) if isinstance(source, bytes) else files.reading(source) as file:
        try:
            image = _identify(file)
            limits.enforce(image.width * image.height, limits.PICTURE_PIXELS, "pixels", where)
            yield image
        except UnidentifiedImageError:
            raise Error("is not a picture", where=where, hint="use JPEG, PNG or the like") from None
        except Image.DecompressionBombError:
            message = f"has more pixels than the limit of {limits.PICTURE_PIXELS:,}"
            raise Error(message, where=where, hint="scale it down or cut it into tiles") from None
        except (OSError, SyntaxError, ValueError, EOFError) as error:
            raise Error(f"is damaged: {error}", where=where, hint="replace it") from error


def _identify(file: Any) -> Image.Image:
    try:
        return Image.open(file, formats=_COMMON_FORMATS)
    except UnidentifiedImageError:
        Image.init()
        return Image.open(file, formats=[name for name in _RARE_FORMATS if name in Image.OPEN])


def is_rotated(image: Image.Image) -> bool:
    return image.getexif().get(_ORIENTATION, 1) in range(2, 9)


def upright_size(image: Image.Image) -> tuple[int, int]:
    on_side = image.getexif().get(_ORIENTATION, 1) in range(5, 9)
    return (image.height, image.width) if on_side else image.size


def read_picture(picture: Picture | bytes, channels: int | None = 3, where: Where = None) -> Pixels:
    """`channels=None` gives 1 for a grey picture and 3 for any other."""
    if isinstance(picture, np.ndarray):
        return _from_array(picture, channels)
    if isinstance(picture, Image.Image):
        return _from_image(picture, channels, where)
    if not isinstance(picture, str | bytes | os.PathLike):
        raise Error(
            f"a {type(picture).__name__} is not a picture",
            hint="give a path, a Pillow image or a (height, width, channels) array",
        )
    with opening(picture, where) as image:
        return _from_image(image, channels, where if isinstance(picture, bytes) else picture)


def _from_image(image: Image.Image, channels: int | None, where: Where) -> Pixels:
    if is_rotated(image):
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values to 255, which whitens the picture.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        values = np.asarray(image)
        image = Image.fromarray(
            (values * (255 if values.max() <= 1 else 1)).clip(0, 255).astype(np.uint8)
        )
    channels = channels or (1 if image.mode in ("1", "L", "LA") else 3)
    if channels not in _MODES:
        raise Error(
            f"has at most 4 channels, but the network takes {channels}",
            where=where or "the picture",
            hint="give a (height, width, channels) array",
        )
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    if image.mode != _MODES[channels]:
        image = image.convert(_MODES[channels])
    return np.asarray(image).reshape(image.height, image.width, channels)


def _from_array(array: Pixels, channels: int | None) -> Pixels:
    pixels = array[..., None] if array.ndim == 2 else array
    found = pixels.shape[2] if pixels.ndim == 3 and pixels.size else 0
    if not found or (channels not in (None, found) and not {found, channels} <= {1, 3, 4}):
        raise Error(
            f"the picture has the shape {array.shape}, but (height, width, {channels}) is needed",
            hint="put the channels last; give several pictures as a list",
        )
    if pixels.dtype == np.uint16:
        pixels = pixels / np.float32(65535)
    if pixels.dtype != np.uint8:
        if pixels.dtype.kind != "f" or not (pixels.min() > -0.5 and pixels.max() < 1.5):
            raise Error(
                f"the picture holds {pixels.dtype} from {pixels.min():g} to {pixels.max():g}, "
                "but uint8, or floats from 0 to 1, are needed",
                hint="convert it with astype('uint8')",
            )
        pixels = pixels.astype(np.float32)
    if channels in (None, found):
        return pixels
    return _from_image(to_image(pixels), channels, None)


def to_image(pixels: Pixels) -> Image.Image:
    if pixels.dtype != np.uint8:
        pixels = (pixels * 255).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def pictures_in(folder: files.PathLike) -> list[str]:
    """The pictures in a folder and below it, in order. Hidden files, such as `._x.jpg`, are not."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [
            os.path.join(parent, name)
            for name in sorted(names)
            if os.path.splitext(name)[1].lower() in SUFFIXES and not name.startswith(".")
        ]
    return found
