"""PaddlePaddle's YOLOv3 operators and spatial pyramid pooling, on torch tensors."""

from darkroast.errors import require_torch

require_torch("darkroast.ops")

from darkroast.ops.pyramid import spatial_pyramid_pool  # noqa: E402
from darkroast.ops.yolo import yolo_box, yolo_loss  # noqa: E402

__all__ = ["spatial_pyramid_pool", "yolo_box", "yolo_loss"]
