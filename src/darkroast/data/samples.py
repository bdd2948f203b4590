"""A labelled picture, and the lists and folders that name pictures."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from darkroast import files
from darkroast.data import findings as found
from darkroast.data.findings import Findings
from darkroast.data.folders import PICTURE_FOLDERS, Folder, is_picture, locate, parent_of
from darkroast.errors import Place, Where
from darkroast.graph.core import Array
from darkroast.images.reading import pictures_in

NO_BOXES = np.zeros((0, 6), np.float32)


@dataclass(frozen=True, slots=True)
class Sample:
    picture: str
    listed: Where
    boxes: Array  # rows of x, y, w, h, class, difficult
    label: int = -1  # a classifier's
    # The upright width and height: as the labels state them, if at all, until it is inspected.
    size: tuple[int, int] = (0, 0)
    fingerprint: bytes = b""  # of the file, once it is inspected


def listed_pictures(
    path: str, findings: Findings, *, is_export: bool = False
) -> Iterator[tuple[str, Where]]:
    if os.path.isdir(path):
        yield from ((picture, picture) for picture in pictures_in(path))
        return
    text, by_stem = files.read_text(path), None
    for number, line in files.numbered_lines(text):
        if line.startswith("#"):
            continue
        picture = None
        if not is_picture(line):  # a list of VOC's ImageSets holds names alone
            by_stem = _voc_pictures(path) if by_stem is None else by_stem
            picture = by_stem.get(files.unquote(line))
        spellings = dict.fromkeys([line, re.sub(r"\s+#.*", "", line), f"JPEGImages/{line}.jpg"])
        located = (locate(spelling, path, is_export=is_export) for spelling in spellings)
        if picture := picture or next(filter(os.path.isfile, located), None):
            yield picture, Place(path, number)
        else:
            findings.add(found.MISSING_PICTURE, Place(path, number), line[:300])


def _voc_pictures(listing: str) -> dict[str, str]:
    home = listing
    for _ in range(3):
        home = parent_of(home)
        if folder := Folder(home).folder(*PICTURE_FOLDERS):
            stems = {os.path.splitext(p)[0][len(folder) + 1 :]: p for p in pictures_in(folder)}
            return {stem.replace(os.sep, "/"): picture for stem, picture in stems.items()}
    return {}


def is_picture_list(text: str) -> bool:
    first = next(
        (line for _, line in files.numbered_lines(text[:4096]) if not line.startswith("#")), ""
    )
    return "=" not in first or is_picture(first)
