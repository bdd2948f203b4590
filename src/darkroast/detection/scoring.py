"""Average precision, by Darknet's protocol and by Pascal VOC's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from darkroast.detection.boxes import from_corners, iou
from darkroast.graph.core import Array


@dataclass(frozen=True)
class EvalImage:
    """One picture's detections and truths. Boxes are corners in pixels."""

    boxes: Array
    scores: Array
    classes: Array
    true_boxes: Array
    true_classes: Array
    difficult: Array
    size: tuple[int, int]  # width, height


@dataclass(frozen=True)
class Ranking:
    """One class's detections over a whole dataset, best first."""

    scores: Array
    is_tp: Array  # a true positive
    ious: Array
    truths: int

    @property
    def precision(self) -> Array:
        return np.asarray(np.cumsum(self.is_tp) / np.arange(1, len(self.is_tp) + 1))

    @property
    def recall(self) -> Array:
        return np.asarray(np.cumsum(self.is_tp) / max(self.truths, 1))

    def average_precision(self, points: int = 0) -> float:
        """The area under the precision envelope, or its mean at evenly spaced recalls."""
        envelope = np.maximum.accumulate(self.precision[::-1])[::-1]
        if not points:
            return float((np.diff(self.recall, prepend=0) * envelope).sum())
        first = np.searchsorted(self.recall, np.linspace(0, 1, points) - 1e-12)
        return float(np.append(envelope, 0)[first].mean())


def rank(
    pictures: Sequence[EvalImage], classes: int, overlap: float, *, voc: bool
) -> list[Ranking]:
    """Match detections to truths. VOC counts a box's last row and column of pixels as inside it."""
    matched = [_match(picture, overlap, voc) for picture in pictures]
    scores, labels, is_tp, ious = (np.concatenate(column) for column in zip(*matched))
    counted = [picture.true_classes[~picture.difficult] for picture in pictures]
    truths = np.bincount(np.concatenate(counted), minlength=classes)
    order = np.lexsort((-scores, labels))
    bounds = np.searchsorted(labels[order], np.arange(classes + 1))
    return [
        Ranking(scores[part], is_tp[part], ious[part], int(count))
        for part, count in zip(np.split(order, bounds[1:]), truths[:classes])
    ]


def _match(picture: EvalImage, threshold: float, voc: bool) -> tuple[Array, Array, Array, Array]:
    order = np.argsort(-picture.scores, kind="stable")
    scores, labels = picture.scores[order], picture.classes[order]
    if not len(picture.true_boxes):
        return scores, labels, np.zeros(len(order), bool), np.zeros(len(order))
    grow = np.array([0, 0, voc, voc])
    with np.errstate(all="ignore"):
        ious = iou(
            from_corners(picture.boxes[order] + grow)[:, None],
            from_corners(picture.true_boxes + grow),
        )
    ious = np.where(labels[:, None] == picture.true_classes, np.nan_to_num(ious), 0)
    # Darknet looks at difficult boxes only when no other fits; VOC takes the best of all.
    preferred = ious if voc else ious + (~picture.difficult & (ious > threshold))
    matches = preferred.argmax(1)
    best = ious[np.arange(len(order)), matches]
    (hits,) = np.nonzero(best > threshold)
    is_tp = np.zeros(len(order), bool)
    is_tp[hits[np.unique(matches[hits], return_index=True)[1]]] = True
    counted = ~((best > threshold) & picture.difficult[matches])
    return scores[counted], labels[counted], is_tp[counted], best[counted]
