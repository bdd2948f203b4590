"""Precision, recall and average precision, by Darknet's protocol, Pascal VOC's and COCO's."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from darkroast.detection.matching import (
    DARKNET,
    EvalImage,
    Matching,
    Protocol,
    gather,
    marked,
    match,
)
from darkroast.graph.core import Array

COCO_OVERLAPS: list[float] = np.linspace(0.5, 0.95, 10).tolist()


@dataclass(frozen=True)
class Counts:
    tp: int
    fp: int
    fn: int

    @property
    def precision(self) -> float:
        return self.tp / max(self.tp + self.fp, 1)

    @property
    def recall(self) -> float:
        return self.tp / max(self.tp + self.fn, 1)

    @property
    def f1(self) -> float:
        return 2 * self.tp / max(2 * self.tp + self.fp + self.fn, 1)


@dataclass(frozen=True)
class Ranking:
    """Detections over a whole dataset, best first: one class's, unless they are `merged`."""

    scores: Array
    is_tp: Array  # a true positive
    truths: int

    def above(self, threshold: float) -> "Ranking":
        count = np.count_nonzero(self.scores > threshold)
        return Ranking(self.scores[:count], self.is_tp[:count], self.truths)

    @property
    def counts(self) -> Counts:
        tp = int(np.count_nonzero(self.is_tp))
        return Counts(tp, len(self.is_tp) - tp, self.truths - tp)

    def curve(self) -> tuple[Array, Array]:
        """The recall at each true positive, and the best precision at that recall or beyond."""
        places = np.flatnonzero(self.is_tp) + 1
        found = np.arange(1, len(places) + 1)
        return found / max(self.truths, 1), np.maximum.accumulate((found / places)[::-1])[::-1]

    def precision_at(self, recalls: Array) -> Array:
        recall, precision = self.curve()
        return np.asarray(np.append(precision, 0)[np.searchsorted(recall, recalls)])

    def average_precision(self, protocol: Protocol = DARKNET) -> float:
        """The area under the curve, or its mean at evenly spaced recalls."""
        ranking = self.above(protocol.floor)
        if not protocol.points:
            return float(ranking.curve()[1].sum()) / max(self.truths, 1)
        # COCO's own code takes a recall of 7 in 20 to fall short of its 0.35000000000000003.
        slack = 0 if protocol.is_coco else 1e-12
        return float(ranking.precision_at(np.linspace(0, 1, protocol.points) - slack).mean())

    def best_threshold(self, floor: float) -> float | None:
        """A short number above which F1 is highest, or None if no threshold finds anything.

        `floor` lies below every score.
        """
        if not self.is_tp.any():
            return None
        f1 = np.cumsum(self.is_tp) / (np.arange(1, len(self.is_tp) + 1) + self.truths)
        following = np.append(self.scores[1:], np.float32(floor))
        last = np.where(self.scores > following, f1, 0).argmax()  # no threshold parts a tie
        low, high = following[last], self.scores[last]
        middle = (float(low) + float(high)) / 2
        rounded = (round(middle, digits) for digits in range(1, 10))
        return next((t for t in rounded if low < np.float32(t) < high), float(low))


def merged(rankings: Sequence[Ranking]) -> Ranking:
    scores = np.concatenate([ranking.scores for ranking in rankings])
    is_tp = np.concatenate([ranking.is_tp for ranking in rankings])
    order = np.argsort(-scores, kind="stable")
    return Ranking(scores[order], is_tp[order], sum(ranking.truths for ranking in rankings))


def by_class(classes: Array, scores: Array, is_tp: Array, truths: Array) -> list[Ranking]:
    """Split detections that are in order of class, then best first. `truths` counts each class."""
    ends = np.searchsorted(classes, np.arange(1, len(truths) + 1))
    return list(map(Ranking, np.split(scores, ends), np.split(is_tp, ends), truths.tolist()))


def rankings_of(matching: Matching) -> list[Ranking]:
    pool, kept = matching.pool, matching.counted
    is_tp = marked(matching.hits.found, len(kept))
    truths = np.bincount(pool.truth.classes[matching.wanted], minlength=pool.classes)
    return by_class(
        pool.found.classes[kept], pool.scores[kept], is_tp[kept], truths[: pool.classes]
    )


def rank(images: Iterable[EvalImage], classes: int, overlap: float) -> list[Ranking]:
    """Each class's ranking, by Darknet's protocol."""
    return rankings_of(match(gather(images, classes, DARKNET, overlap), overlap))


def average_precisions(rankings: Sequence[Ranking], protocol: Protocol) -> list[float]:
    """NaN for a class that the protocol leaves out."""
    return [
        ranking.average_precision(protocol)
        if ranking.truths or (protocol.averages_absent and label != protocol.background)
        else math.nan
        for label, ranking in enumerate(rankings)
    ]


def mean_of(aps: Iterable[float], empty: float = 0) -> float:
    return fmean([ap for ap in aps if not math.isnan(ap)] or [empty])
