"""PaddlePaddle's YOLOv3 loss in a plain PyTorch loop: learn to find a bright square."""

import torch
from torch import nn

from darkroast.ops import yolo_box, yolo_loss

ANCHORS, STRIDE, SIDE = [12, 12], 8, 32


def squares(count):
    corners = torch.randint(0, SIDE - 12, (count, 2))
    pictures = torch.rand(count, 1, SIDE, SIDE) * 0.2
    for picture, (x, y) in zip(pictures, corners):
        picture[0, y : y + 12, x : x + 12] = 1
    return pictures, torch.cat([corners + 6, torch.full((count, 2), 12)], 1)[:, None] / SIDE


torch.manual_seed(0)
blocks = [(nn.Conv2d(n, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()) for n in (1, 16, 16)]
model = nn.Sequential(
    *(layer for block in blocks for layer in block), nn.Conv2d(16, 6, 3, padding=1)
)
optimiser = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(150):
    pictures, boxes = squares(16)
    labels = torch.zeros(16, 1, dtype=torch.int32)
    loss = yolo_loss(
        model(pictures), boxes, labels, ANCHORS, [0], 1, 0.7, STRIDE, use_label_smooth=False
    )
    optimiser.zero_grad()
    loss.mean().backward()
    optimiser.step()

pictures, boxes = squares(64)
corners, scores = yolo_box(
    model.eval()(pictures), torch.full((64, 2), SIDE), ANCHORS, 1, 0.01, STRIDE, clip_bbox=False
)
best = corners[range(64), scores[..., 0].argmax(1)]
error = ((best[:, :2] + best[:, 2:]) / 2 - boxes[:, 0, :2] * SIDE).abs().mean()
print(f"mean error of the centres, in pixels: {error:.2f}")
