"""What a network's methods return."""

from collections.abc import Mapping
from dataclasses import dataclass

from PIL import Image

from darkroast.graph.core import Array
from darkroast.images.drawing import draw_boxes
from darkroast.images.reading import Picture


@dataclass(frozen=True, eq=False)
class Detections:
    """One picture's detections, best first. A box that passes in two classes is listed twice."""

    boxes: Array  # x1, y1, x2, y2 in the picture's pixels, not clipped to it
    scores: Array
    classes: Array
    names: list[str]
    size: tuple[int, int] = (0, 0)  # the picture's width and height; zeros if not known

    def __len__(self) -> int:
        return len(self.scores)

    def draw(self, picture: Picture) -> Image.Image:
        """A copy of the picture with the boxes, names and scores on it."""
        captions = [f"{name} {score:.2f}" for name, score in zip(self.names, self.scores)]
        return draw_boxes(picture, self.boxes, self.classes.tolist(), captions)


@dataclass(frozen=True, eq=False)
class Classification:
    """One picture's likeliest classes, best first."""

    classes: Array
    scores: Array
    names: list[str]


@dataclass(frozen=True, eq=False)
class Gradients:
    loss: float
    blobs: Mapping[str, Array]  # of a name that is written in place, for its first value
    params: Mapping[str, tuple[Array, ...]]


@dataclass(frozen=True)
class LayerInfo:
    name: str
    type: str
    shape: tuple[int, ...]  # of its first output
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    parameters: int  # floats stored for it; a shared array counts for its owner
    flops: int  # twice the multiply-adds, for one picture
    line: int | None
