"""Pictures as people have them, as upright (height, width, channels) arrays."""

import io
import os
import struct
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from darkroast import files, limits
from darkroast.errors import Error, Where
from darkroast.images import depth

Pixels: TypeAlias = NDArray[Any]  # uint8 from 0 to 255, or float32 from 0 to 1
Picture: TypeAlias = files.PathLike | Image.Image | Pixels

SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .bmp .gif .ppm .pgm .pbm .pnm "  # noqa: SIM905
    ".tif .tiff .webp .avif .jp2 .tga".split()
)
# Pillow would also open formats that it hands to outside programs, such as EPS.
_COMMON_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM")
_RARE_FORMATS = ("TIFF", "WEBP", "AVIF", "JPEG2000", "TGA")
_UPRIGHTING = {  # by EXIF orientation
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


@contextmanager
def opening(source: files.PathLike | bytes, where: Where = None) -> Iterator[Image.Image]:
    """Open a picture lazily. Whatever then fails in decoding it becomes our error."""
    where = where if isinstance(source, bytes) else source
    with (
        io.BytesIO(source) if isinstance(source, bytes) else files.reading(source) as file,
        _decoding(where),
    ):
        image = _identify(file, where)
        limits.enforce(image.width * image.height, limits.PICTURE_PIXELS, "pixels", where)
        yield image


@contextmanager
def _decoding(where: Where) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        message = f"has more pixels than the limit of {limits.PICTURE_PIXELS:,}"
        raise Error(message, where=where, hint="scale it down, or cut it into parts") from None
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        raise Error(f"is damaged: {error}", where=where, hint="replace it") from error


def _identify(file: Any, where: Where) -> Image.Image:
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=_COMMON_FORMATS)
    Image.init()
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=[name for name in _RARE_FORMATS if name in Image.OPEN])
    file.seek(0)
    start = file.read(len(files.LFS_POINTER))
    if start == files.LFS_POINTER:
        raise Error("is a Git LFS pointer, not a picture", where=where, hint="run git lfs pull")
    if start[:4] in (b"II*\0", b"MM\0*", b"II+\0"):
        message = "is a TIFF that is damaged, or of a kind that is not read, such as colour floats"
    elif start[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
        message = "is a HEIC picture, which is not read"
    else:
        raise Error("is not a picture", where=where, hint="use JPEG, PNG or the like")
    raise Error(message, where=where, hint="convert it to JPEG or PNG")


def _orientation(image: Image.Image) -> Any:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError, LookupError, struct.error):
        return None  # garbled EXIF says nothing against the pixels


def is_rotated(image: Image.Image) -> bool:
    return _orientation(image) in _UPRIGHTING


def upright_size(image: Image.Image) -> tuple[int, int]:
    # Pillow turns a TIFF itself, and from version 11 on gives the turned size before loading it.
    tags = getattr(image, "tag_v2", None)
    width, height = (tags[256], tags[257]) if tags else image.size
    return (height, width) if _orientation(image) in range(5, 9) else (width, height)


def read_picture(picture: Picture | bytes, channels: int | None = 3, where: Where = None) -> Pixels:
    """`channels=None` gives 1 for a grey picture and 3 for any other."""
    if isinstance(picture, np.ndarray):
        return _from_array(picture, channels)
    if isinstance(picture, Image.Image):
        with _decoding(where or getattr(picture, "filename", None) or "the picture"):
            return _from_image(picture, channels, where)
    if not isinstance(picture, str | bytes | os.PathLike):
        raise Error(
            f"a {type(picture).__name__} is not a picture",
            hint="give a path, a Pillow image or a (height, width, channels) array",
        )
    with opening(picture, where) as image:
        return _from_image(image, channels, where if isinstance(picture, bytes) else picture)


def _from_image(image: Image.Image, channels: int | None, where: Where) -> Pixels:
    is_deep = any(";16" in str(tile[3]) for tile in getattr(image, "tile", None) or ())
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, [None])[0]
    image.load()
    if turn := _UPRIGHTING.get(_orientation(image)):
        image = image.transpose(Image.Transpose[turn])
    if image.mode[0] in "IF":
        # Pillow's own conversion clips to 255, which whitens a 16-bit picture.
        image = Image.fromarray(depth.to_bytes(np.asarray(image), bits))
    elif is_deep and image.mode == "RGB" and 0 < np.max(image.getextrema()) < 64:
        depth.warn_of_darkness()  # of colours, Pillow keeps only the upper 8 bits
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
        pixels = pixels / np.float32(2 ** depth.used_bits(pixels) - 1)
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


def from_bgr(picture: Picture) -> Pixels:
    """An array in OpenCV's channel order, in ours; and so the other way round too."""
    if not isinstance(picture, np.ndarray):
        raise Error(
            f"bgr=True is for arrays, but the picture is a {type(picture).__name__}",
            hint="leave it out: a file and a Pillow image know their own order",
        )
    if picture.ndim != 3 or picture.shape[2] not in (3, 4):
        return picture
    swapped = picture.copy()
    swapped[..., 0], swapped[..., 2] = picture[..., 2], picture[..., 0]
    return swapped


def to_image(pixels: Pixels) -> Image.Image:
    if pixels.dtype != np.uint8:
        pixels = (pixels * 255).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def pictures_in(folder: files.PathLike, suffixes: Container[str] = SUFFIXES) -> list[str]:
    """The pictures in a folder and below it, in order. Hidden files, such as `._x.jpg`, are not."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [
            os.path.join(parent, name)
            for name in sorted(names)
            if os.path.splitext(name)[1].lower() in suffixes and not name.startswith(".")
        ]
    return found
