"""Running a network in 8 bits, and measuring what that costs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from darkroast import files
from darkroast.data.detection_sets import unlabelled
from darkroast.detection.matching import EvalImage
from darkroast.detection.scoring import rank
from darkroast.errors import Error
from darkroast.graph.core import Array, Graph
from darkroast.images.reading import Picture, read_picture
from darkroast.network import pictures
from darkroast.network.session import Session

_MOST_PICTURES = 100
_CONFIDENT, _FAINT, _NMS = 0.25, 0.005, 0.45


@dataclass(frozen=True)
class Calibration:
    session: Session
    sources: Sequence[Picture]

    def __call__(self, graph: Graph) -> Iterator[dict[str, Array]]:
        """Each picture as an input of this graph, whatever its batch and size."""
        value = self.session.graph.inputs[pictures.picture_input(self.session)[0]]
        batch, channels, height, width = graph.shape(value)
        for source in self.sources:
            planes = self.session.preparation.apply(read_picture(source, channels), (width, height))
            yield {value: np.stack([planes] * batch)}


def calibrate(session: Session, source: files.PathLike | Sequence[Picture]) -> None:
    options = session.options
    if options.engine not in ("auto", "onnxruntime") or options.device != "cpu":
        raise Error(
            f"INT8 runs on the onnxruntime engine and the CPU, not {options.engine} on "
            f"{options.device}",
            hint="leave the engine, the device and the precision out",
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
    pictures.picture_input(session)
    session.options = replace(
        session.options,
        calibration=Calibration(session, found[:: -(-len(found) // _MOST_PICTURES)]),
    )


def describe_cost(session: Session) -> str:
    """How far 8 bits stray from float32 on the calibration pictures, which need no labels."""
    assert isinstance(session.options.calibration, Calibration)
    exact = Session(session.definition, session.weights, replace(session.options, calibration=None))
    exact.pictures, sources = session.pictures, session.options.calibration.sources
    lead = f"INT8 against float32 on {len(sources)} calibration pictures:"
    if pictures.is_detector(session):
        sides = (
            pictures.detect_all(m, pictures.prepare_all(m, sources), t, _NMS)
            for m, t in ((session, _FAINT), (exact, _CONFIDENT))
        )
        images = [
            EvalImage(a.boxes, a.scores, a.classes, b.boxes, b.classes, b.scores < 0, (0, 0))
            for a, b in zip(*sides)
        ]
        aps = [
            r.average_precision()
            for r in rank(images, pictures.class_count(session), 0.5)
            if r.truths
        ]
        return (
            f"{lead} mAP50 {np.mean(aps):.3f}, taking float32's detections as the truth"
            if aps
            else f"{lead} float32 detects nothing"
        )
    errors = []
    for prepared in pictures.prepare_all(session, sources):
        graph, feeds = session.setting(prepared.planes[None])
        wanted = list(session.outputs_for(graph, feeds).values())[-1:]
        a, b = (m.run(graph, wanted, feeds)[wanted[0]] for m in (session, exact))
        errors.append((np.linalg.norm(a - b) / np.linalg.norm(b), a.argmax() == b.argmax()))
    error, same = np.mean(errors, 0)
    return f"{lead} relative error {error:.3f}, and the same largest output for {same:.0%}"
