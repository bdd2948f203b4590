"""Labelled pictures as people have them: lists, folders, Pascal VOC and COCO."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from darkroast import files
from darkroast.data import findings as found
from darkroast.data.findings import Findings
from darkroast.data.labels import BoxList, read_boxes
from darkroast.errors import Error, Place, Where
from darkroast.graph.core import Array
from darkroast.images.reading import SUFFIXES, pictures_in

_NO_BOXES = np.zeros((0, 6), np.float32)


@dataclass(frozen=True, slots=True)
class Sample:
    picture: str
    listed: Where
    boxes: Array  # rows of x, y, w, h, class, difficult
    label: int = -1  # a classifier's
    size: tuple[int, int] = (0, 0)  # the upright width and height, once they are known


def _listed_pictures(path: str, findings: Findings) -> Iterator[tuple[str, Where]]:
    if os.path.isdir(path):
        yield from ((picture, picture) for picture in pictures_in(path))
        return
    for number, line in files.numbered_lines(files.read_text(path)):
        if line.startswith("#"):
            continue
        # A list of VOC's ImageSets holds names alone.
        spellings = line, re.sub(r"\s+#.*", "", line), f"JPEGImages/{line}.jpg"
        located = (files.locate(spelling, path) for spelling in spellings)
        if picture := next(filter(os.path.isfile, located), None):
            yield picture, Place(path, number)
        else:
            findings.add(found.MISSING_PICTURE, Place(path, number), line[:300])


def unlabelled(path: str) -> list[Sample]:
    """A list's pictures alone."""
    findings = Findings()
    samples = [
        Sample(picture, where, _NO_BOXES) for picture, where in _listed_pictures(path, findings)
    ]
    findings.report()
    return samples


def read_detection_set(
    path: str, classes: int, names: Sequence[str] | None, findings: Findings
) -> list[Sample]:
    indices = {name.casefold(): i for i, name in enumerate(names or ())} | {
        name: i for i, name in enumerate(names or ())
    }
    if path.lower().endswith(".json"):
        samples = _read_coco(path, classes, indices, findings)
    else:
        samples, labelled = [], 0
        for picture, where in _listed_pictures(path, findings):
            if (boxes := read_boxes(picture, classes, indices, findings)) is None:
                findings.add(found.MISSING_LABELS, where, picture)
            labelled += boxes is not None
            samples.append(Sample(picture, where, _NO_BOXES if boxes is None else boxes))
        if samples and not labelled:
            findings.add(found.NO_LABELS, path)
    if not samples:
        findings.add(found.NO_PICTURES, path)
    return samples


def read_classification_set(path: str, labels: Sequence[str], findings: Findings) -> list[Sample]:
    """A picture's class is the label in its path: the last whole word that is one, else the
    last part of one.
    """
    indices = {label: index for index, label in enumerate(labels) if label}
    any_label = "|".join(map(re.escape, sorted(indices, key=len, reverse=True)))
    patterns = [
        re.compile(rf"{before}({any_label}){after}")
        for before, after in (
            (r"(?<![^/\\])", r"(?=[/\\][^/\\]*$)"),
            (r"(?<![^\W_])", r"(?![^\W_])"),
            ("", ""),
        )
    ]
    samples = []
    for picture, where in _listed_pictures(path, findings):
        if matches := next(filter(None, (pattern.findall(picture) for pattern in patterns)), None):
            samples.append(Sample(picture, where, _NO_BOXES, indices[matches[-1]]))
        else:
            findings.add(found.NO_CLASS_IN_PATH, where, picture)
    if not samples:
        findings.add(found.NO_PICTURES, path)
    return samples


def _read_json(path: str) -> Any:
    try:
        return json.loads(files.read_text(path))
    except json.JSONDecodeError as error:
        raise Error(f"is not JSON: {error.msg}", where=Place(path, error.lineno)) from None
    except (RecursionError, ValueError):
        raise Error("is nested too deeply, or holds too long a number", where=path) from None


def _not_coco(path: str, error: Exception) -> Error:
    hint = "it needs images, annotations with a bbox, and categories"
    return Error(
        f"is not a COCO annotation file ({type(error).__name__}: {error})", where=path, hint=hint
    )


def coco_names(path: str) -> list[str]:
    """The categories in the order of their ids, which is how Darknet numbers them."""
    try:
        return [
            str(entry["name"])
            for entry in sorted(_read_json(path)["categories"], key=lambda entry: entry["id"])
        ]
    except (KeyError, TypeError) as error:
        raise _not_coco(path, error) from None


def _read_coco(path: str, classes: int, names: dict[str, int], findings: Findings) -> list[Sample]:
    content, samples = _read_json(path), []
    try:
        categories = sorted(content["categories"], key=lambda entry: entry["id"])
        labels = {entry["id"]: names.get(str(entry["name"]).casefold()) for entry in categories}
        # Darknet's names differ from COCO's in a few places, such as "motorbike".
        if len(categories) == classes and all(
            label in (None, i) for i, label in enumerate(labels.values())
        ):
            labels = {entry["id"]: index for index, entry in enumerate(categories)}
        annotations = defaultdict(list)
        for entry in content["annotations"]:
            annotations[entry["image_id"]].append(entry)
        for image in content["images"]:
            where = f"{path}, image {image['id']}"
            if (picture := _coco_picture(image["file_name"], path)) is None:
                findings.add(found.MISSING_PICTURE, where, image["file_name"])
                continue
            boxes = BoxList(classes, findings)
            for entry in annotations[image["id"]]:
                x, y, w, h = map(float, entry["bbox"])
                if (label := labels.get(entry["category_id"])) is None:
                    findings.add(
                        found.UNKNOWN_CLASS,
                        where,
                        f"category {entry['category_id']} is not among the names",
                    )
                else:
                    size = image["width"], image["height"]
                    boxes.add_corners(
                        where, label, (x, y, x + w, y + h), size, bool(entry.get("iscrowd"))
                    )
            samples.append(Sample(picture, where, boxes.array()))
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise _not_coco(path, error) from None
    return samples


def _coco_picture(name: str, path: str) -> str | None:
    """`annotations/instances_val2017.json` keeps its pictures in `val2017` or `images/val2017`."""
    split = Path(path).stem.rpartition("_")[2]
    folders = "", "images/", f"{split}/", f"images/{split}/", "JPEGImages/", "data/"
    return next(
        filter(os.path.isfile, (files.locate(folder + name, path) for folder in folders)), None
    )


def is_picture_list(text: str) -> bool:
    first = next(
        (line for _, line in files.numbered_lines(text[:4096]) if not line.startswith("#")), ""
    )
    return "=" not in first or os.path.splitext(first)[1].lower() in SUFFIXES
