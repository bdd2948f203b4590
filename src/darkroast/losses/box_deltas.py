"""AlexeyAB's box deltas for the IoU losses.

They are not the gradients of the measures that they are named after, and the normalisers in
published cfgs presume them, so each oddity is kept.
"""

import math

import torch
from torch import Tensor

from darkroast.detection.boxes import (
    area,
    aspect_gap,
    edges,
    enclosing_extent,
    ratio,
    shared_extent,
)


def iou_delta(predicted: Tensor, truth: Tensor, kind: str) -> Tensor:
    """The direction in which to move x, y, w and h."""
    shared = [shared_extent(predicted, truth, axis) for axis in (0, 1)]
    outer = [enclosing_extent(predicted, truth, axis) for axis in (0, 1)]
    overlap = shared[0] * shared[1]  # not clamped at 0
    union = area(predicted) + area(truth) - overlap
    enclosing = outer[0] * outer[1]
    apart = (shared[0] <= 0) | (shared[1] <= 0)
    has_iou_term = (union > 0) if kind == "iou" else (union > 0) & ~apart
    diagonal = outer[0] ** 2 + outer[1] ** 2
    distance = ratio(((predicted - truth)[..., :2] ** 2).sum(-1), diagonal**2)
    centres, sizes = [], []
    for axis, other in (0, 1), (1, 0):
        (low, high), (true_low, true_high) = edges(predicted, axis), edges(truth, axis)
        slopes = []  # of the measure, as each edge moves outwards
        for is_inner, is_outer in (
            (low > true_low, low < true_low),
            (high < true_high, high > true_high),
        ):
            d_overlap = is_inner * shared[other]
            d_union = predicted[..., 2 + other] - d_overlap
            slope = torch.where(has_iou_term, (union * d_overlap - overlap * d_union) / union**2, 0)
            if kind == "giou":
                slope += ratio(enclosing * d_union - union * is_outer * outer[other], enclosing**2)
            slopes.append(slope)
        centre, size = slopes[1] - slopes[0], slopes[1] + slopes[0]
        if kind in ("diou", "ciou"):
            past_high, past_low = (high > true_high) * outer[axis], (low < true_low) * outer[axis]
            centre += ratio(2 * (truth - predicted)[..., axis], diagonal)
            centre -= 2 * (past_high - past_low) * distance
            size += (past_high + past_low) * distance
        centres.append(centre)
        sizes.append(size)
    if kind == "ciou":
        gap = aspect_gap(predicted, truth)
        v = 4 / math.pi**2 * gap**2
        pull = 8 / math.pi**2 * gap * v / (1 - overlap / union + v + 1e-6)
        sizes = [sizes[0] + pull * predicted[..., 3], sizes[1] - pull * predicted[..., 2]]
    return torch.stack([*centres, *sizes], -1)
