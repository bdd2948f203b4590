"""OpenCV's `DetectionModel` and `ClassificationModel`."""

from typing import Any, Self

import numpy as np

from darkroast.compat.dnn.blobs import blobFromImage
from darkroast.compat.dnn.net import Net, PathOrBuffer, readNet
from darkroast.compat.unsupported import StandIn
from darkroast.detection.boxes import from_corners
from darkroast.detection.nms import greedy_keep
from darkroast.errors import Error
from darkroast.graph.core import Array


class _Model(StandIn):
    def __init__(
        self,
        model: Net | PathOrBuffer = None,
        config: PathOrBuffer = None,
        *,
        network: Net | None = None,
    ) -> None:
        self._net: Net = network or (model if isinstance(model, Net) else readNet(model, config))
        height, width = next(iter(self._net._session.definition.input_shapes.values()))[-2:]
        self._params: dict[str, Any] = {"size": (width, height)}

    def _set(self, **params: Any) -> Self:
        self._params |= params
        return self

    def setInputParams(
        self,
        scale: Any = 1.0,
        size: Any = None,
        mean: Any = 0,
        swapRB: bool = False,
        crop: bool = False,
    ) -> None:
        self._set(
            scalefactor=scale,
            size=self._params["size"] if size is None else size,
            mean=mean,
            swapRB=swapRB,
            crop=crop,
        )

    def setInputSize(
        self, size: Any = None, height: int | None = None, *, width: int | None = None
    ) -> Self:
        return self._set(size=size if height is None else (width or size, height))

    def setInputMean(self, mean: Any) -> Self:
        return self._set(mean=mean)

    def setInputScale(self, scale: Any) -> Self:
        return self._set(scalefactor=scale)

    def setInputSwapRB(self, swapRB: bool) -> Self:
        return self._set(swapRB=swapRB)

    def setInputCrop(self, crop: bool) -> Self:
        return self._set(crop=crop)

    def setPreferableBackend(self, backendId: int) -> Self:
        self._net.setPreferableBackend(backendId)
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        self._net.setPreferableTarget(targetId)
        return self

    def predict(self, frame: Array) -> tuple[Array, ...]:
        self._net.setInput(blobFromImage(frame, **self._params))
        return tuple(self._net.forward(self._net.getUnconnectedOutLayersNames()))


class ClassificationModel(_Model):
    def classify(self, frame: Array) -> tuple[int, float]:
        scores = self.predict(frame)[-1].ravel()
        return int(scores.argmax()), float(scores.max())


class DetectionModel(_Model):
    _across_classes = False

    def setNmsAcrossClasses(self, value: bool) -> Self:
        self._across_classes = value
        return self

    def getNmsAcrossClasses(self) -> bool:
        return self._across_classes

    def detect(
        self, frame: Array, confThreshold: float = 0.5, nmsThreshold: float = 0.0
    ) -> tuple[Any, Any, Any]:
        """Class numbers, scores, and boxes as whole left, top, width and height inside the
        frame.
        """
        kind = self._net.getLayer(self._net.getLayerNames()[-1]).type
        if kind not in ("Region", "DetectionOutput"):
            raise Error(
                f"the network ends in a {kind}, but a detector ends in [yolo], [region] or "
                "DetectionOutput"
            )
        extent, outputs = np.array(frame.shape[1::-1], np.float32), self.predict(frame)
        if kind == "Region":
            rows = np.concatenate(outputs)
            classes, scores = rows[:, 5:].argmax(1), rows[:, 5:].max(1)
            size = (rows[:, 2:4] * extent).astype(np.int32)
            corner = (rows[:, :2] * extent).astype(np.int32) - size // 2
        else:
            rows = outputs[-1].reshape(-1, 7)
            classes, scores = rows[:, 1], rows[:, 2]
            corner = (rows[:, 3:5] * extent).astype(np.int32)
            size = (rows[:, 5:] * extent).astype(np.int32) - corner + 1
        corner = corner.clip(0, extent - 1)
        boxes = np.hstack([corner, np.minimum(size, extent - corner).clip(1)])
        (kept,) = np.nonzero((scores >= confThreshold) & (scores > 0))
        if nmsThreshold and kind == "Region":
            centred = from_corners(np.hstack([boxes[kept, :2], boxes[kept, :2] + boxes[kept, 2:]]))
            kept = kept[
                greedy_keep(
                    centred, scores[kept], classes[kept] * (not self._across_classes), nmsThreshold
                )
            ]
        if not len(kept):
            return (), (), ()
        return classes[kept].astype(np.int32), scores[kept], boxes[kept].astype(np.int32)
