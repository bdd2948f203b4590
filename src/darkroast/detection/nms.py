"""Non-maximum suppression, for NumPy arrays and torch tensors alike."""

from typing import Any

import numpy as np

from darkroast.detection.boxes import Boxes, diou, iou, library

_BLOCK = 128


def greedy_keep(
    boxes: Boxes,
    scores: Boxes,
    groups: Boxes,
    threshold: float,
    distance_power: float | None = None,
) -> Boxes:
    """The indices that survive, by group and then by falling score.

    Within a group, each surviving box removes the weaker ones that overlap it by more than
    `threshold`. Blocks of boxes are settled at once, so there is no loop over single boxes.
    """
    xp = library(boxes)
    order = _stable_order(-scores)
    order = order[_stable_order(groups[order])]
    boxes, groups = boxes[order], groups[order]
    keep = xp.ones_like(groups) > 0

    def clashes(rows: Any, columns: slice) -> Boxes:
        a, b = boxes[rows][:, None], boxes[columns][None]
        overlap = iou(a, b) if distance_power is None else diou(a, b, distance_power)
        return (overlap > threshold) & (groups[rows][:, None] == groups[columns][None])

    size = _BLOCK if xp is np else 16 * _BLOCK
    with np.errstate(all="ignore"):
        for start in range(0, len(order), size):
            block = slice(start, start + size)
            alive = keep[block]
            if start:
                (earlier,) = xp.where(keep[:start] & (groups[:start] == groups[start]))
                alive = ~clashes(earlier, block).any(0)
            removes, kept = xp.triu(clashes(block, block), 1), alive
            # Each round fixes at least one more box, and in practice a few rounds fix all.
            while bool(((again := alive & ~(removes & kept[:, None]).any(0)) != kept).any()):
                kept = again
            keep[block] = kept
    return order[keep]


def _stable_order(keys: Boxes) -> Boxes:
    return np.argsort(keys, kind="stable") if library(keys) is np else keys.argsort(stable=True)
