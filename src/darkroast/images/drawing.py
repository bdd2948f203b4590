"""Boxes and captions on pictures."""

import colorsys
import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from darkroast import files
from darkroast.errors import Error
from darkroast.images.reading import Picture, Pixels, read_picture, to_image

_GOLDEN_TURN = 0.61803  # keeps the hues of neighbouring classes far apart
_LONGEST_CAPTION = 200


def class_colour(index: int) -> tuple[int, int, int]:
    red, green, blue = colorsys.hsv_to_rgb((0.12 + index * _GOLDEN_TURN) % 1, 0.65, 1.0)
    return round(red * 255), round(green * 255), round(blue * 255)


def draw_boxes(
    picture: Picture, boxes: Pixels, classes: Sequence[int], captions: Sequence[str]
) -> Image.Image:
    """A copy of the picture with boxes (corners, in pixels) on it, the first one on top.

    No caption covers another. In a crowd, those of the last boxes may find no room.
    """
    image = to_image(read_picture(picture))  # Pillow copies RGB arrays
    pen = ImageDraw.Draw(image)
    line = max(1, round(max(image.size) / 320))
    font_size = max(10, min(max(image.size) // 48, min(image.size) // 4))
    bounds = [image.width - 1, image.height - 1] * 2
    corners = np.nan_to_num(boxes).clip(0, bounds).round().astype(int).tolist()
    rows = list(zip(corners, map(class_colour, classes), captions))
    for (x1, y1, x2, y2), colour, _ in rows[::-1]:
        pen.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=line)
    taken = np.zeros((image.height, image.width), bool)
    for box, colour, caption in rows:
        text = _lettering(caption, font_size)
        if caption and (corner := _free_corner(box, text.size, taken)):
            left, top = corner
            taken[top : top + text.height, left : left + text.width] = True
            image.paste(colour, (left, top, left + text.width, top + text.height))
            image.paste("black", corner, text)
    return image


@lru_cache(maxsize=8)
def _font(size: int) -> Any:
    return ImageFont.load_default(size)


@lru_cache(maxsize=256)
def _lettering(caption: str, size: int) -> Image.Image:
    """A caption's mask. A video repeats the same few."""
    text = f" {' '.join(caption.split())[:_LONGEST_CAPTION]} "
    mask = Image.new("L", (math.ceil(_font(size).getlength(text)), round(size * 1.3)))
    ImageDraw.Draw(mask).text((0, 0), text, fill=255, font=_font(size))
    return mask


def _free_corner(
    box: Sequence[int], size: tuple[int, int], taken: Pixels
) -> tuple[int, int] | None:
    """A place for a caption that touches its box: above it, or else further and further down."""
    (x1, y1, x2, y2), (width, height) = box, size
    for y in (*range(y1 - height, y2, height), y2):
        for x in (x1, x2 + 1 - width):
            left, top = max(0, min(x, taken.shape[1] - width)), max(0, min(y, len(taken) - height))
            if not taken[top : top + height, left : left + width].any():
                return left, top
    return None


def contact_sheet(images: Sequence[Image.Image], columns: int, side: int = 320) -> Image.Image:
    gap, columns = 4, min(columns, len(images))
    pitch = side + gap
    sheet = Image.new(
        "RGB", (columns * pitch + gap, -(-len(images) // columns) * pitch + gap), "white"
    )
    for index, image in enumerate(images):
        tile = image.copy()
        tile.thumbnail((side, side))
        row, column = divmod(index, columns)
        left, top = (
            column * pitch + (side - tile.width) // 2,
            row * pitch + (side - tile.height) // 2,
        )
        sheet.paste(tile, (left + gap, top + gap))
    return sheet


def save_picture(image: Image.Image, path: files.PathLike) -> None:
    suffix = Path(path).suffix.lower()
    Image.preinit()  # the common formats; the full list imports fifty modules
    kind = Image.EXTENSION.get(suffix) or Image.registered_extensions().get(suffix, "PNG")
    with files.writing(path, durable=False) as file:
        try:
            image.save(file, kind, **({"quality": 92} if kind in ("JPEG", "MPO") else {}))
        except (ValueError, KeyError) as error:
            raise Error(f"cannot be written as {kind}: {error}", where=path) from error
