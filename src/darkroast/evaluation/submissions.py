"""Detections in the files that the Pascal VOC and COCO servers take, as Darknet's `valid`
writes them.
"""

import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from darkroast import files
from darkroast.detection.matching import EvalImage

# COCO's category numbers skip these.
_COCO_IDS = [
    number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
]


def write_voc(
    folder: str, prefix: str, names: Sequence[str], results: Iterable[tuple[str, EvalImage]]
) -> None:
    lines: list[list[str]] = [[] for _ in names]
    for path, found in results:
        identifier = Path(path).name.partition(".")[0]
        for label, score, box in zip(
            found.classes, found.scores, (found.boxes + 1).clip(max=found.size * 2)
        ):
            lines[label].append(f"{identifier} {score:f} {' '.join(f'{edge:f}' for edge in box)}\n")
    taken: set[str] = set()
    for name, content in zip(names, lines):
        stem = files.unique(re.sub(r"[^\w. -]", "_", prefix + name), taken)
        files.write_text(os.path.join(folder, f"{stem}.txt"), "".join(content))


def write_coco(path: str, classes: int, results: Iterable[tuple[str, EvalImage]]) -> None:
    entries = []
    for picture, found in results:
        identifier = int(["0", *re.findall(r"\d+", Path(picture).stem)][-1])
        for label, score, (x1, y1, x2, y2) in zip(
            found.classes.tolist(), found.scores.tolist(), found.boxes.tolist()
        ):
            category = _COCO_IDS[label] if classes <= len(_COCO_IDS) else label + 1
            box = [round(value, 6) for value in (x1, y1, x2 - x1, y2 - y1)]
            entries.append(
                json.dumps(
                    {
                        "image_id": identifier,
                        "category_id": category,
                        "bbox": box,
                        "score": round(score, 6),
                    }
                )
            )
    files.write_text(path, "[\n" + ",\n".join(entries) + "\n]\n")
