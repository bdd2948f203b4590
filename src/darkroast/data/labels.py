"""A picture's boxes, from a Darknet label file or a Pascal VOC one."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from xml.etree import ElementTree

import numpy as np

from darkroast import files
from darkroast.data import findings as found
from darkroast.data.findings import Findings
from darkroast.errors import Error, Place, Where
from darkroast.graph.core import Array
from darkroast.images.reading import opening, upright_size

_LABEL_BYTES = 2**24
_PICTURE_FOLDERS = ("jpegimages", "images", "raw")


class BoxList:
    """Checked rows of x, y, w, h, class and whether the box is difficult."""

    def __init__(self, classes: int, findings: Findings) -> None:
        self._classes, self._findings = classes, findings
        self._rows: list[tuple[float, ...]] = []
        self._seen: set[tuple[float, ...]] = set()

    def add(
        self, where: Where, label: float, box: Sequence[float], difficult: bool = False
    ) -> None:
        row = (*box, label, difficult)
        if not all(map(math.isfinite, row)) or label != int(label):
            self._findings.add(
                found.MALFORMED_LABEL, where, "needs a whole class number and finite coordinates"
            )
        elif not 0 <= label < self._classes:
            self._findings.add(
                found.UNKNOWN_CLASS,
                where,
                f"class {label:g}, but there are {self._classes} classes",
            )
        elif max(box) > 2:
            self._findings.add(
                found.PIXEL_COORDINATES, where, " ".join(f"{value:g}" for value in box)
            )
        elif min(box[2:]) <= 0 or any(abs(box[i] - 0.5) >= (1 + box[i + 2]) / 2 for i in (0, 1)):
            self._findings.add(found.EMPTY_BOX, where)
        else:
            if row in self._seen:
                self._findings.add(found.DUPLICATE_BOX, where)
            self._seen.add(row)
            self._rows.append(row)

    def add_corners(
        self,
        where: Where,
        label: int,
        corners: Sequence[float],
        size: Sequence[float],
        difficult: bool,
    ) -> None:
        x1, y1, x2, y2 = (value / extent for value, extent in zip(corners, [*size, *size]))
        self.add(where, label, ((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1), difficult)

    def array(self) -> Array:
        return np.array(self._rows, np.float32).reshape(-1, 6)


def label_paths(picture: str) -> Iterator[str]:
    """Where a picture's labels may be, in order of preference."""
    stem = os.path.splitext(picture)[0]
    parts = re.split(r"[\\/]", stem)
    folders = [i for i in range(len(parts) - 2, -1, -1) if parts[i].lower() in _PICTURE_FOLDERS]
    for suffix, sibling in (".txt", "labels"), (".xml", "Annotations"), (".xml", "annotations"):
        yield stem + suffix
        yield from ("/".join([*parts[:i], sibling, *parts[i + 1 :]]) + suffix for i in folders)
        yield "/".join([*parts[:-1], sibling, parts[-1]]) + suffix


def read_boxes(
    picture: str, classes: int, names: Mapping[str, int], findings: Findings
) -> Array | None:
    """None if the picture has no label file."""
    path = next(filter(os.path.isfile, label_paths(picture)), None)
    if path is None:
        return None
    boxes = BoxList(classes, findings)
    try:
        text = files.read_text(path, _LABEL_BYTES)
        if path.endswith(".xml"):
            _read_voc(text, path, picture, names, boxes, findings)
        else:
            _read_darknet(text, path, boxes, findings)
    except Error as error:
        findings.add(found.MALFORMED_LABEL, error.where, error.message)
    return boxes.array()


def _number(text: str | None) -> float:
    return float((text or "").strip().replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def _read_darknet(text: str, path: str, boxes: BoxList, findings: Findings) -> None:
    for number, line in files.numbered_lines(text):
        if not (content := line.partition("#")[0]):
            continue
        # Between fields that spaces separate, a comma is a decimal one.
        fields = [field.rstrip(",") for field in content.replace(";", " ").split()]
        try:
            label, x, y, w, h = map(_number, fields if len(fields) > 1 else content.split(","))
        except ValueError:
            findings.add(found.MALFORMED_LABEL, Place(path, number), repr(line[:60]))
        else:
            boxes.add(Place(path, number), label, (x, y, w, h))


def _read_voc(
    text: str, path: str, picture: str, names: Mapping[str, int], boxes: BoxList, findings: Findings
) -> None:
    if "<!ENTITY" in text:
        raise Error("defines XML entities, which are not read", where=path)
    try:
        root = ElementTree.fromstring(text.strip())
        size: Sequence[float] = [
            _number(root.findtext(f"{{*}}size/{{*}}{side}") or "0") for side in ("width", "height")
        ]
        if not min(size) > 0:
            with opening(picture) as image:
                size = upright_size(image)
        for index, item in enumerate(root.findall("{*}object"), 1):
            name, where = (item.findtext("{*}name") or "").strip(), f"{path}, object {index}"
            corners = [
                _number(item.findtext(f"{{*}}bndbox/{{*}}{tag}"))
                for tag in ("xmin", "ymin", "xmax", "ymax")
            ]
            is_difficult = (item.findtext("{*}difficult") or "").strip().lower() in ("1", "true")
            if (label := names.get(name, names.get(name.casefold()))) is None:
                findings.add(found.UNKNOWN_CLASS, where, f"{name!r} is not among the names")
            else:
                boxes.add_corners(where, label, corners, size, is_difficult)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise Error(f"is not a Pascal VOC annotation: {error}", where=path) from None
