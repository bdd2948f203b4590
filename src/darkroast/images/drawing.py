"""Boxes and captions on pictures."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from darkroast import files
from darkroast.images.reading import Picture, Pixels, read_picture, to_image

_GOLDEN_TURN = 0.61803  # keeps the hues of neighbouring classes far apart


def class_colour(index: int) -> tuple[int, int, int]:
    red, green, blue = colorsys.hsv_to_rgb((0.12 + index * _GOLDEN_TURN) % 1, 0.65, 1.0)
    return round(red * 255), round(green * 255), round(blue * 255)


def draw_boxes(
    picture: Picture, boxes: Pixels, classes: Sequence[int], captions: Sequence[str]
) -> Image.Image:
    """A copy of the picture with boxes (corners, in pixels) on it, the first one on top."""
    image = to_image(read_picture(picture)).copy()
    pen = ImageDraw.Draw(image)
    line = max(1, round(max(image.size) / 320))
    font = ImageFont.load_default(max(10, max(image.size) // 48))
    bounds = [image.width - 1, image.height - 1] * 2
    rows = list(zip(boxes.clip(0, bounds).tolist(), map(class_colour, classes), captions))[::-1]
    for (x1, y1, x2, y2), colour, _ in rows:
        pen.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=line)
    for (x1, y1, _, _), colour, caption in rows:
        if caption:
            _, _, width, height = pen.textbbox((0, 0), f" {caption} ", font=font)
            left, top = max(0, min(x1, image.width - width)), max(0, y1 - height - line)
            pen.rectangle((left, top, left + width, top + height + line), fill=colour)
            pen.text((left, top), f" {caption} ", fill="black", font=font)
    return image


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
        image.save(file, kind, **({"quality": 92} if kind == "JPEG" else {}))
