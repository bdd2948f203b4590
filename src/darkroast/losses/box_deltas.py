"""AlexeyAB's box deltas for the IoU losses.

They are not the gradients of the measures that they are named after, and the normalisers in
published cfgs presume them, so each oddity is kept.
"""

import math

import torch
from torch import Tensor

from darkroast.detection.boxes import area, aspect_gap, ratio, to_corners


def iou_delta(predicted: Tensor, truth: Tensor, kind: str) -> Tensor:
    """The direction in which to move x, y, w and h. Both axes are worked on at once."""
    (low, high), (true_low, true_high) = (to_corners(b).split(2, -1) for b in (predicted, truth))
    shared = high.minimum(true_high) - low.maximum(true_low)
    outer = high.maximum(true_high) - low.minimum(true_low)
    overlap = shared[..., :1] * shared[..., 1:]  # not clamped at 0
    union = (area(predicted) + area(truth))[..., None] - overlap
    has_iou_term = union > 0
    if kind != "iou":
        has_iou_term &= (shared > 0).all(-1, keepdim=True)
    # The slopes of the measure as the low edges, and the high ones, move outwards.
    is_inner = torch.stack([low > true_low, high < true_high])
    is_outer = torch.stack([low < true_low, high > true_high])
    across = predicted[..., 2:].flip(-1)
    d_overlap = is_inner * shared.flip(-1)
    d_union = across - d_overlap
    slopes = torch.where(has_iou_term, (union * d_overlap - overlap * d_union) / union**2, 0)
    if kind == "giou":
        enclosing = outer[..., :1] * outer[..., 1:]
        slopes += ratio(enclosing * d_union - union * is_outer * outer.flip(-1), enclosing**2)
    centre, size = slopes[1] - slopes[0], slopes[1] + slopes[0]
    if kind in ("diou", "ciou"):
        offset, diagonal = (truth - predicted)[..., :2], outer.square().sum(-1, keepdim=True)
        distance = ratio(offset.square().sum(-1, keepdim=True), diagonal**2)
        past_low, past_high = is_outer * outer
        centre += ratio(2 * offset, diagonal)
        centre -= 2 * (past_high - past_low) * distance
        size += (past_high + past_low) * distance
    if kind == "ciou":
        gap = aspect_gap(predicted, truth)[..., None]
        v = 4 / math.pi**2 * gap**2
        pull = 8 / math.pi**2 * gap * v / (1 - overlap / union + v + 1e-6) * across
        size[..., 0] += pull[..., 0]
        size[..., 1] -= pull[..., 1]
    return torch.cat([centre, size], -1)
