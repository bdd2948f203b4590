"""What 8 bits cost a network: its score, and how far its results stray."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from darkroast.darknet.data_file import DataFile, read_data_file
from darkroast.data.detection_sets import unlabelled
from darkroast.data.samples import Sample
from darkroast.detection.decode import decode_all
from darkroast.detection.matching import gather
from darkroast.errors import Error
from darkroast.evaluation.scores import eval_images, label_ranks, protocol_named, score_pool
from darkroast.graph.builder import Builder
from darkroast.graph.core import Array, Graph
from darkroast.network import pictures
from darkroast.network.calibration import MOST_PICTURES, feeds_of, one_picture_graph, spread
from darkroast.network.int8 import against_float32, map_of_present, output_errors, relative_error
from darkroast.network.session import Session
from darkroast.projects.reading import class_folders_of, read_dataset, splits_of

_MOST_SCORED, _RESAMPLINGS = 500, 16
_FLOPS_FOR_STRAYING, _MOST_FOR_STRAYING = 1e11, 16


@dataclass(frozen=True)
class Pictures:
    training: Sequence[Sample]
    calibrating: Sequence[Sample]
    scored: Sequence[Sample]
    has_labels: bool
    inputs: Sequence[str | None]  # the files that were read for them

    @property
    def scores_its_own(self) -> bool:
        """Whether the score comes from the calibration pictures, and so may flatter."""
        own = {sample.picture for sample in self.calibrating}
        return any(sample.picture in own for sample in self.scored)


def read_pictures(path: str, session: Session) -> Pictures:
    """Labels are used where there are any, and the net is a detector or a classifier."""
    data = read_data_file(path)
    listed = [*data.layout.splits.values()]
    inputs = [data.path, data.names_path, data.labels_path, *(x for own in listed for x in own)]
    names = splits_of(data) if "train" in data.layout.splits else ["valid"]
    has_labels = pictures.is_detector(session) or (_is_classifier(session) and _has_classes(data))
    if has_labels:
        dataset = read_dataset(data, session, names, open_pictures=True)
        splits = [dataset.splits[name] for name in names]
        if has_labels := bool(dataset.class_counts(names[-1]).any()):
            dataset.findings.report()
    if not has_labels:
        splits = [unlabelled(*data.needed(name)) for name in names]
    if not all(splits):
        raise Error("has no picture to calibrate on", where=path, hint="give some typical ones")
    calibrating = spread(splits[0])
    scored: Sequence[Sample] = splits[-1]
    if len(splits) == 1 and len(scored) >= 2 * MOST_PICTURES:
        taken = set(map(id, calibrating))
        scored = [sample for sample in scored if id(sample) not in taken]
    scored = spread(scored, _MOST_SCORED)
    held = set(map(id, scored))
    training = [sample for sample in splits[0] if id(sample) not in held] or splits[0]
    return Pictures(training, calibrating, scored, has_labels, inputs)


def _has_classes(data: DataFile) -> bool:
    """Whether the data names classes, or has a folder for each."""
    return bool(data.labels_path or data.names_path) or len(class_folders_of(data)) > 1


def _is_classifier(session: Session) -> bool:
    try:
        return not pictures.is_detector(session) and bool(pictures.class_count(session))
    except Error:
        return False


@dataclass(frozen=True)
class Measure:
    """A score in two steps, so that it can be taken again on a sample of the pictures."""

    key: str  # in the JSON
    name: str
    results: Callable[[Session], Sequence[Any]]  # one for each picture
    score: Callable[[Sequence[Any]], float]

    def chance(self, before: Sequence[Any], after: Sequence[Any]) -> float:
        """The standard error of the drop from one to the other."""
        draws = np.random.default_rng(0).integers(len(before), size=(_RESAMPLINGS, len(before)))
        scores = [
            [self.score([side[i] for i in draw]) for side in (before, after)] for draw in draws
        ]
        return float(np.diff(scores).std())


def measure_for(exact: Session, data: Pictures) -> Measure:
    """With no labels, float32's own results stand for the truth."""
    samples, sources = data.scored, [sample.picture for sample in data.scored]
    rules = replace(protocol_named("darknet"), background=pictures.background_class(exact))

    def mean(results: Sequence[float]) -> float:
        return float(np.mean(results))

    if pictures.is_detector(exact):
        classes = pictures.class_count(exact)
        if data.has_labels:
            return Measure(
                "map",
                "mAP50",
                lambda net: list(eval_images(net, samples, rules.floor, clip=rules.clips)),
                lambda images: score_pool(gather(images, classes, rules, 0.5), 0.5).map,
            )
        return Measure(
            "agreement",
            "mAP50 against float32's detections",
            lambda net: against_float32(net, exact, sources),
            lambda images: 1 if (score := map_of_present(images, classes)) is None else score,
        )
    if data.has_labels:
        return Measure(
            "top1", "top-1", lambda net: [r == 0 for r in label_ranks(net, samples, 1)], mean
        )
    if _is_classifier(exact):
        return Measure(
            "agreement",
            "share of float32's best classes",
            lambda net: [same for _, same in output_errors(net, exact, sources)],
            mean,
        )
    return Measure(
        "agreement",
        "1 - relative error",
        lambda net: [1 - error for error, _ in output_errors(net, exact, sources)],
        mean,
    )


def ends(session: Session, graph: Graph) -> list[str]:
    """The values that decide a net's results: what its heads, softmaxes or selections read."""
    if heads := pictures.box_heads(graph):
        return [head.source for head in heads]
    picture = graph.inputs[pictures.picture_input(session)[0]]
    outputs = session.outputs_for(graph, [picture]).values()
    closing = {
        port.value: [source.value for source in layer.inputs[:2]]
        for layer in graph.layers
        for port in layer.outputs
        if layer.role in ("softmax", "selection")
    }
    return [value for output in outputs for value in closing.get(output, [output])]


class Straying:
    """The relative error of a net's results, which is far steadier than its score."""

    def __init__(self, exact: Session, samples: Sequence[Sample]) -> None:
        graph = one_picture_graph(exact)
        flops = max(sum(map(graph.flops, graph.nodes)), 1)
        count = min(max(int(_FLOPS_FOR_STRAYING / flops), 2), _MOST_FOR_STRAYING)
        self._feeds = list(feeds_of(exact, graph, [s.picture for s in spread(samples, count)]))
        self._wanted = ends(exact, graph)
        if heads := pictures.box_heads(graph):  # most of a head's logits are of no consequence
            net = Builder(graph)
            self._wanted, graph = [decode_all(net, heads).scores.name], net.graph
        self._graph = graph
        self._expected = self._run(exact)

    def _run(self, session: Session) -> list[Array]:
        runs = [session.run(self._graph, self._wanted, feeds) for feeds in self._feeds]
        return [np.concatenate([run[value].ravel() for run in runs]) for value in self._wanted]

    def __call__(self, narrow: Session) -> float:
        return float(np.mean(list(map(relative_error, self._run(narrow), self._expected))))
