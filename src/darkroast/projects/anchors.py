"""Anchor boxes for a dataset, by k-means on IoU."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from darkroast.darknet.definition import INPUT
from darkroast.data.samples import Sample
from darkroast.detection.boxes import best_anchor, centred, iou
from darkroast.errors import Error
from darkroast.graph.core import Array
from darkroast.graph.heads import RegionHead, YoloHead
from darkroast.network.loading import load
from darkroast.network.network import session_of

_STARTS, _ROUNDS, _MOST_BOXES = 5, 300, 20_000


@dataclass(frozen=True)
class Anchors:
    sizes: Array  # widths and heights in input pixels, by rising area
    mean_iou: float  # of each box with its best anchor

    def __str__(self) -> str:
        digits = 0 if self.sizes.max() > 32 and self.sizes.min() >= 1 else 4
        return ", ".join(f"{w:.{digits}f},{h:.{digits}f}" for w, h in self.sizes)


def find_anchors(
    samples: Sequence[Sample], count: int, size: tuple[int, int], seed: int = 0
) -> Anchors:
    sizes = np.concatenate([sample.boxes[:, 2:4] for sample in samples]).astype(np.float64) * size
    random = np.random.default_rng(seed)
    chosen = random.permutation(sizes)[:_MOST_BOXES]
    if not 0 < count <= (distinct := len(np.unique(chosen, axis=0))):
        raise Error(
            f"{count} anchors were asked for, but the labels have {distinct} distinct box sizes"
        )
    best = max(
        (_cluster(chosen, count, random) for _ in range(_STARTS)),
        key=lambda a: _fits(chosen, a).mean(),
    )
    return Anchors(best[np.argsort(best.prod(1))], float(_fits(sizes, best).mean()))


def _fits(sizes: Array, anchors: Array) -> Array:
    return np.asarray(iou(centred(sizes)[:, None], centred(anchors)).max(1))


def _cluster(sizes: Array, count: int, random: np.random.Generator) -> Array:
    anchors = sizes[[random.integers(len(sizes))]]
    while len(anchors) < count:  # k-means++: a box that fits badly is the likelier next seed
        misfit = (1 - _fits(sizes, anchors)) ** 2 + 1e-12
        anchors = np.vstack([anchors, random.choice(sizes, p=misfit / misfit.sum())])
    for _ in range(_ROUNDS):
        nearest = best_anchor(sizes, anchors)
        members = np.bincount(nearest, minlength=count)[:, None]
        sums = np.column_stack([np.bincount(nearest, side, count) for side in sizes.T])
        previous, anchors = anchors, np.where(members > 0, sums / members.clip(1), anchors)
        if np.allclose(previous, anchors):
            break
    return anchors


def anchor_layout(cfg: str) -> tuple[int, tuple[int, int]]:
    """How many anchors a cfg has, and the width and height in the units that they are given in."""
    graph = session_of(load(cfg)).graph
    head = next((head for head in graph.heads if isinstance(head, YoloHead | RegionHead)), None)
    if head is None:
        raise Error("has no head with anchors", where=cfg)
    height, width = graph.shape(head.source if isinstance(head, RegionHead) else INPUT)[2:]
    return len(head.anchors), (width, height)
