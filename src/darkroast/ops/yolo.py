"""The YOLOv3 loss and decoder, with PaddlePaddle's signatures."""

from collections.abc import Sequence
from typing import Literal, overload

import numpy as np
import torch
from torch import Tensor

from darkroast.detection.boxes import to_corners
from darkroast.errors import Error
from darkroast.graph.dims import describe
from darkroast.losses.paddle import PaddleOptions, default_smoothing, paddle_loss, predicted_boxes


def _single(number: float) -> float:
    """Paddle keeps its real-valued attributes in float32, even for float64 input."""
    return float(np.float32(number))


def _pairs(anchors: Sequence[float]) -> tuple[tuple[float, float], ...]:
    if not len(anchors) or len(anchors) % 2 or min(anchors) <= 0:
        raise Error(
            f"anchors has {len(anchors)} numbers, but needs positive widths and heights in pairs"
        )
    return tuple((float(w), float(h)) for w, h in zip(anchors[::2], anchors[1::2]))


def _check_logits(x: Tensor, anchors: int, entries: int) -> None:
    if x.ndim != 4 or x.shape[1] != anchors * entries or not x.is_floating_point():
        raise Error(
            f"x is {describe(x.shape)} of {x.dtype}, but {anchors} anchors with {entries} entries "
            f"need floats of N x {anchors * entries} x H x W"
        )


@overload
def yolo_loss(
    x: Tensor,
    gt_box: Tensor,
    gt_label: Tensor,
    anchors: Sequence[float],
    anchor_mask: Sequence[int],
    class_num: int,
    ignore_thresh: float,
    downsample_ratio: int,
    gt_score: Tensor | None = ...,
    use_label_smooth: bool = ...,
    scale_x_y: float = ...,
    *,
    name: str | None = ...,
    return_masks: Literal[False] = ...,
) -> Tensor: ...


@overload
def yolo_loss(
    x: Tensor,
    gt_box: Tensor,
    gt_label: Tensor,
    anchors: Sequence[float],
    anchor_mask: Sequence[int],
    class_num: int,
    ignore_thresh: float,
    downsample_ratio: int,
    gt_score: Tensor | None = ...,
    use_label_smooth: bool = ...,
    scale_x_y: float = ...,
    *,
    name: str | None = ...,
    return_masks: Literal[True],
) -> tuple[Tensor, Tensor, Tensor]: ...


def yolo_loss(
    x: Tensor,
    gt_box: Tensor,
    gt_label: Tensor,
    anchors: Sequence[float],
    anchor_mask: Sequence[int],
    class_num: int,
    ignore_thresh: float,
    downsample_ratio: int,
    gt_score: Tensor | None = None,
    use_label_smooth: bool = True,
    scale_x_y: float = 1.0,
    *,
    name: str | None = None,
    return_masks: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """The YOLOv3 loss of one head, for each picture.

    `x` holds raw logits, (N, len(anchor_mask) * (5 + class_num), H, W). `gt_box` is (N, B, 4):
    centre and size as fractions, with rows of zeros as padding. `gt_label` and `gt_score` are
    (N, B). `anchors` lists every head's widths and heights in pixels. `name` is ignored.

    `return_masks` gives `(loss, objectness_mask, gt_match_mask)`.
    """
    pairs = _pairs(anchors)
    if not len(anchor_mask) or not all(0 <= index < len(pairs) for index in anchor_mask):
        raise Error(
            f"anchor_mask is {list(anchor_mask)}, but must choose among {len(pairs)} anchors"
        )
    _check_logits(x, len(anchor_mask), 5 + class_num)
    scores = torch.ones_like(gt_label) if gt_score is None else gt_score
    if (
        gt_label.ndim != 2
        or len(gt_label) != len(x)
        or gt_box.shape != (*scores.shape, 4)
        or scores.shape != gt_label.shape
    ):
        raise Error(
            f"gt_box is {describe(gt_box.shape)}, gt_label {describe(gt_label.shape)} and gt_score "
            f"{describe(scores.shape)}, but {len(x)} x B x 4 and twice {len(x)} x B are needed"
        )
    if gt_box.is_cpu:  # on a GPU the check would stall every step
        _check_truth(gt_box, gt_label, class_num)
    options = PaddleOptions(
        pairs,
        tuple(map(int, anchor_mask)),
        (x.shape[3] * downsample_ratio, x.shape[2] * downsample_ratio),
        _single(ignore_thresh),
        default_smoothing(class_num) if use_label_smooth else 0.0,
        _single(scale_x_y),
    )
    x = x if x.dtype == torch.float64 else x.float()
    result = paddle_loss(x, gt_box.to(x), gt_label.to(x.device), scores.to(x), options)
    return result if return_masks else result[0]


def _check_truth(boxes: Tensor, labels: Tensor, classes: int) -> None:
    real = (boxes[..., 2:] >= 1e-6).all(-1)
    outside = ((boxes[..., :2] < 0) | (boxes[..., :2] > 1)).any(-1)
    if (bad := real & (outside | (labels < 0) | (labels >= classes))).any():
        picture, index = bad.nonzero()[0].tolist()
        raise Error(
            f"box {index} of picture {picture} is {boxes[picture, index].tolist()} with label "
            f"{labels[picture, index].item()}",
            hint=f"boxes are centre and size as fractions, and labels run from 0 to {classes - 1}",
        )


@torch.no_grad()
def yolo_box(
    x: Tensor,
    img_size: Tensor,
    anchors: Sequence[float],
    class_num: int,
    conf_thresh: float,
    downsample_ratio: int,
    clip_bbox: bool = True,
    scale_x_y: float = 1.0,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
    *,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Decode one head into corners (N, rows, 4) in pixels and scores (N, rows, class_num).

    `anchors` lists this head's own, and `img_size` is (N, 2): height, then width. Rows are ordered
    by anchor, row and column; those under `conf_thresh` are zero. `name` is ignored.
    """
    pairs = _pairs(anchors)
    _check_logits(x, len(pairs), 5 + class_num + iou_aware)
    batch, _, height, width = x.shape
    if img_size.shape != (batch, 2):
        raise Error(f"img_size is {describe(img_size.shape)}, but {batch}x2 is needed")
    logits = x[:, len(pairs) * iou_aware :].reshape(batch, len(pairs), -1, height, width)
    confidence = logits[:, :, 4].sigmoid()
    if iou_aware:
        factor = _single(iou_aware_factor)
        confidence = confidence ** (1 - factor) * x[:, : len(pairs)].sigmoid() ** factor
    fractions = x.new_tensor(pairs) / x.new_tensor([width, height]) / downsample_ratio
    extent = img_size.to(x).flip(1)[:, None]
    boxes = predicted_boxes(logits, fractions, _single(scale_x_y)).reshape(batch, -1, 4)
    boxes = to_corners(boxes * extent.repeat(1, 1, 2))
    if clip_bbox:  # each corner on its own side only, as Paddle does
        boxes = torch.cat([boxes[..., :2].clamp(min=0), boxes[..., 2:].minimum(extent - 1)], -1)
    scores = (logits[:, :, 5:].sigmoid() * confidence[:, :, None]).permute(0, 1, 3, 4, 2)
    kept = confidence.reshape(batch, -1, 1) >= _single(conf_thresh)
    return torch.where(kept, boxes, 0), scores.reshape(batch, -1, class_num) * kept
