"""Writing a run's split as a `.data` file, which every command reads."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from darkroast import files
from darkroast.darknet.data_file import read_data_file
from darkroast.data.dataset import Dataset
from darkroast.data.samples import Sample
from darkroast.detection.boxes import to_corners
from darkroast.errors import Error, warn
from darkroast.finetuning.folder import SPLITS, RunFiles
from darkroast.projects.reading import read_dataset


def write_split(dataset: Dataset, folder: RunFiles) -> None:
    """As Darknet's lists of pictures. Where those would not find the labels, as COCO files."""
    files.write_text(folder.names, "".join(f"{name}\n" for name in dataset.names))
    for split in SPLITS:
        lines = (f"{os.path.abspath(sample.picture)}\n" for sample in dataset.splits[split])
        files.write_text(folder.listing(split, ".txt"), "".join(lines))
    _write_data_file(dataset, folder, ".txt")
    if _reads_back(dataset, folder.data):
        return
    if not dataset.is_detection:
        warn(
            "lists pictures whose paths do not tell their classes clearly",
            where=folder.data,
            hint="score the model on the data's own folders",
        )
        return
    for split in SPLITS:
        files.write_text(
            folder.listing(split, ".json"), _coco(dataset.splits[split], dataset.names)
        )
    _write_data_file(dataset, folder, ".json")


def _write_data_file(dataset: Dataset, folder: RunFiles, suffix: str) -> None:
    paths = {split: folder.listing(split, suffix) for split in SPLITS} | {"names": folder.names}
    paths |= {} if dataset.is_detection else {"labels": folder.names}
    lines = [f"{key} = {os.path.abspath(path)}\n" for key, path in paths.items()]
    files.write_text(folder.data, "".join([f"classes = {len(dataset.names)}\n", *lines]))


def _reads_back(dataset: Dataset, path: Path) -> bool:
    try:
        read = read_dataset(read_data_file(path), None, SPLITS, open_pictures=False)
    except Error:
        return False
    return all(
        len(read.splits[split]) == len(samples)
        and all(
            a.label == b.label and np.array_equal(a.boxes, b.boxes)
            for a, b in zip(read.splits[split], samples)
        )
        for split, samples in dataset.splits.items()
    )


def _coco(samples: Sequence[Sample], names: Sequence[str]) -> str:
    images, annotations = [], list[dict[str, object]]()
    for number, sample in enumerate(samples, 1):
        (width, height), path = sample.size, os.path.abspath(sample.picture)
        images.append({"id": number, "file_name": path, "width": width, "height": height})
        corners = to_corners(sample.boxes[:, :4].astype(np.float64)) * (sample.size * 2)
        for (x1, y1, x2, y2), (label, is_difficult) in zip(corners, sample.boxes[:, 4:]):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": int(label) + 1,
                    "bbox": [round(value, 4) for value in (x1, y1, x2 - x1, y2 - y1)],
                    "area": round((x2 - x1) * (y2 - y1), 2),
                    "iscrowd": int(is_difficult),
                }
            )
    categories = [{"id": number, "name": name} for number, name in enumerate(names, 1)]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})
