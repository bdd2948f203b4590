"""Running a network in 8 bits, and measuring what that costs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from darkroast import files
from darkroast.data.datasets import unlabelled
from darkroast.detection.scoring import Judged, rank
from darkroast.errors import Error
from darkroast.graph.core import Array, Graph
from darkroast.images.reading import Picture, read_picture
from darkroast.network import pictures
from darkroast.network.model import Model

_MOST_PICTURES = 100
_CONFIDENT, _FAINT, _NMS = 0.25, 0.005, 0.45


@dataclass(frozen=True)
class Calibration:
    model: Model
    sources: Sequence[Picture]

    def __call__(self, graph: Graph) -> Iterator[dict[str, Array]]:
        """Each picture as an input of this graph, whatever its batch and size."""
        value = self.model.graph.inputs[pictures.picture_input(self.model)[0]]
        batch, channels, height, width = graph.shape(value)
        for source in self.sources:
            planes = self.model.preparation.apply(read_picture(source, channels), (width, height))
            yield {value: np.stack([planes] * batch)}


def calibrate(model: Model, source: files.PathLike | Sequence[Picture]) -> None:
    if model.options.engine not in ("auto", "onnxruntime"):
        raise Error(
            f"INT8 runs on the onnxruntime engine, not {model.options.engine}",
            hint="leave the engine and the device out",
        )
    found = (
        [s.picture for s in unlabelled(os.fspath(source))]
        if isinstance(source, str | os.PathLike)
        else source
    )
    if not len(found):
        raise Error(
            "INT8 needs pictures to calibrate on, but none was found",
            hint="give a folder of typical ones",
        )
    pictures.picture_input(model)
    model.options = replace(
        model.options, calibration=Calibration(model, found[:: -(-len(found) // _MOST_PICTURES)])
    )


def describe_cost(model: Model) -> str:
    """How far 8 bits stray from float32 on the calibration pictures, which need no labels."""
    assert isinstance(model.options.calibration, Calibration)
    exact = Model(model.definition, model.weights, replace(model.options, calibration=None))
    exact.pictures, sources = model.pictures, model.options.calibration.sources
    lead = f"INT8 against float32 on {len(sources)} calibration pictures:"
    if pictures.is_detector(model):
        sides = (
            pictures.detect_all(m, pictures.prepare_all(m, sources), t, _NMS)
            for m, t in ((model, _FAINT), (exact, _CONFIDENT))
        )
        judged = [
            Judged(a.boxes, a.scores, a.classes, b.boxes, b.classes, b.scores < 0, (0, 0))
            for a, b in zip(*sides)
        ]
        aps = [
            r.average_precision()
            for r in rank(judged, pictures.class_count(model), 0.5, voc=False)
            if r.truths
        ]
        return (
            f"{lead} mAP50 {np.mean(aps):.3f}, taking float32's detections as the truth"
            if aps
            else f"{lead} float32 detects nothing"
        )
    errors = []
    for prepared in pictures.prepare_all(model, sources):
        graph, feeds = model.setting(prepared.planes[None])
        wanted = list(model.outputs_for(graph, feeds).values())[-1:]
        a, b = (m.run(graph, wanted, feeds)[wanted[0]] for m in (model, exact))
        errors.append((np.linalg.norm(a - b) / np.linalg.norm(b), a.argmax() == b.argmax()))
    error, same = np.mean(errors, 0)
    return f"{lead} relative error {error:.3f}, and the same largest output for {same:.0%}"
