"""Running a network on pictures: detection and classification."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from darkroast.data.prefetch import map_ahead
from darkroast.detection.boxes import from_corners, library, to_corners
from darkroast.detection.decode import decode_candidates
from darkroast.detection.hierarchy import absolute
from darkroast.detection.nms import greedy_keep
from darkroast.errors import Error
from darkroast.graph import emit
from darkroast.graph.builder import Builder
from darkroast.graph.core import Array, Graph
from darkroast.graph.dims import describe, example
from darkroast.graph.heads import BoxHead, CostHead, GridHead, RowsHead
from darkroast.images.fitting import Size
from darkroast.images.reading import Picture, read_picture
from darkroast.network.results import Classification, Detections
from darkroast.network.session import Session

_GPU_BATCH = 16
_THRESHOLD = "detection threshold"


@dataclass(frozen=True)
class Prepared:
    planes: Array
    source: Size

    @property
    def size(self) -> Size:
        return self.planes.shape[2], self.planes.shape[1]


def picture_input(session: Session) -> tuple[str, tuple[int, ...]]:
    name, shape = next(iter(session.definition.input_shapes.items()), ("", ()))
    if len(shape) != 4:
        raise Error(
            f"takes {describe(shape)}, which is not a picture",
            where=session.definition.path,
            hint="use forward",
        )
    return name, shape


def prepare_picture(session: Session, picture: Picture) -> Prepared:
    _, (_, channels, height, width) = picture_input(session)
    pixels, preparation = read_picture(picture, channels), session.preparation
    source = pixels.shape[1], pixels.shape[0]
    size = source if preparation.fit == "own" else (width, height)
    if (mean := preparation.mean) is not None:
        covers = mean[0].size == 1 or (mean.shape[1] >= height and mean.shape[2] >= width)
        if len(mean) not in (1, channels) or not covers:
            raise Error(
                f"the mean is {describe(mean.shape)}, but the input is "
                f"{describe((channels, height, width))}"
            )
    return Prepared(preparation.apply(pixels, size), source)


def prepare_all(session: Session, pictures: Sequence[Picture]) -> Iterator[Prepared]:
    mapper = map_ahead if len(pictures) > 1 else map
    return mapper(lambda picture: prepare_picture(session, picture), pictures)


def _batches(
    session: Session, prepared: Iterable[Prepared], most: int | None
) -> Iterator[tuple[Graph, dict[str, Array], list[Prepared]]]:
    """A GPU wants several pictures at once. A CPU is fastest with one, which stays in its cache."""
    is_batched = (
        session.options.device != "cpu"
        and not session.graph.states
        and session.preparation.fit != "own"
    )
    items, (name, _) = iter(prepared), picture_input(session)
    while batch := list(islice(items, (most or _GPU_BATCH) if is_batched else 1)):
        x = np.stack([item.planes for item in batch]) if is_batched else batch[0].planes[None]
        graph = session.graph_for({name: x.shape})
        yield graph, {graph.inputs[name]: x}, batch


def box_heads(graph: Graph) -> list[BoxHead]:
    return [head for head in graph.heads if isinstance(head, BoxHead)]


def _detectors(graph: Graph) -> list[BoxHead | RowsHead]:
    return [head for head in graph.heads if isinstance(head, BoxHead | RowsHead)]


def is_detector(session: Session) -> bool:
    return bool(_detectors(session.graph))


def class_count(session: Session) -> int:
    if heads := _detectors(session.graph):
        return max(head.classes for head in heads)
    graph = _with_scores(session, session.graph)
    return graph.shape(graph.outputs["scores"])[1]


def _names(session: Session, classes: Array) -> list[str]:
    names = session.pictures.names
    return [str(index) if names is None else names[index] for index in classes.tolist()]


def detect_all(
    session: Session,
    prepared: Iterable[Prepared],
    threshold: float,
    nms: float | None,
    *,
    classes: Collection[int] | None = None,
    agnostic: bool = False,
    batch: int | None = None,
) -> Iterator[Detections]:
    """Each picture's detections, of `classes` alone. With `agnostic`, NMS works across classes.

    `batch` is the most pictures to run at once. With 1, none is read before its turn.
    """
    if not is_detector(session):
        raise Error(
            "has no detection head",
            where=session.definition.path,
            hint=(
                "detect needs [yolo], [region], [detection] or DetectionOutput; try classify or "
                "forward"
            ),
        )
    for name, value in ("threshold", threshold), ("nms", nms or 0):
        if not 0 <= value <= 1:
            raise Error(f"{name} is {value}, but must be from 0 to 1", hint="25 % is 0.25")
    thresholds = np.full(class_count(session), threshold, np.float32)
    if classes is not None:
        thresholds[~np.isin(np.arange(len(thresholds)), list(classes))] = np.inf
    for graph, feeds, items in _batches(session, prepared, batch):
        find = _boxes_of_heads if box_heads(graph) else _boxes_of_rows
        picture, boxes, scores, labels = find(
            session, graph, feeds, items, thresholds, nms, agnostic
        )
        for index, item in enumerate(items):
            (own,) = np.nonzero(picture == index)
            own = own[np.argsort(-scores[own], kind="stable")]
            corners = boxes[own] * np.array(item.source * 2, np.float32)
            yield Detections(
                corners, scores[own], labels[own], _names(session, labels[own]), item.source
            )


def _with_candidates(graph: Graph) -> Graph:
    net = Builder(graph)
    picture, found = decode_candidates(net, box_heads(graph), net.input(_THRESHOLD, ()))
    return replace(
        net.graph,
        outputs={"picture": picture.name, "boxes": found.boxes.name, "scores": found.scores.name},
    )


def _boxes_of_heads(
    session: Session,
    graph: Graph,
    feeds: dict[str, Array],
    batch: list[Prepared],
    thresholds: Array,
    nms: float | None,
    agnostic: bool,
) -> list[Array]:
    """Each detection's picture, corners as fractions of the source, score and class."""
    head = box_heads(graph)[-1]
    graph = session.derived(_with_candidates, graph)
    feeds = {**feeds, graph.inputs[_THRESHOLD]: np.array(thresholds.min())}
    values = session.run(graph, graph.outputs.values(), feeds)
    picture, boxes, scores = (values[value] for value in graph.outputs.values())
    xp, count = library(scores), scores.shape[1]
    rows, classes = xp.where(scores > thresholds)
    picture, boxes, scores = picture[rows], boxes[rows], scores[rows, classes]
    if session.preparation.fit == "letterbox" and not isinstance(
        head, GridHead
    ):  # Darknet skips YOLOv1's
        zooms = np.array(
            [session.preparation.zoom(item.source, item.size) * 2 for item in batch], np.float32
        )
        zoom, centre = (
            a if xp is np else boxes.new_tensor(a)
            for a in (zooms, np.array([0.5, 0.5, 0, 0], np.float32))
        )
        # The margin is a true half here, though the paste rounded it down; Darknet does the same.
        boxes = (boxes - centre) * zoom[picture] + centre
    found: list[Any] = [picture, to_corners(boxes), scores, classes]
    if nms:
        kept = greedy_keep(
            boxes,
            scores,
            picture if agnostic else picture * count + classes,
            nms,
            head.suppression.distance_power,
        )
        found = [column[kept] for column in found]
    return found if xp is np else [column.cpu().numpy() for column in found]


def _boxes_of_rows(
    session: Session,
    graph: Graph,
    feeds: dict[str, Array],
    batch: list[Prepared],
    thresholds: Array,
    nms: float | None,
    agnostic: bool,
) -> list[Array]:
    """A DetectionOutput layer has done its own NMS."""
    output = next(head.output for head in reversed(graph.heads) if isinstance(head, RowsHead))
    rows = session.run(graph, [output], feeds)[output].reshape(-1, 7)
    rows = rows[(rows[:, 2] > thresholds[rows[:, 1].astype(int)]) & (rows[:, 1] >= 0)]
    if agnostic and nms:
        rows = rows[greedy_keep(from_corners(rows[:, 3:]), rows[:, 2], rows[:, 0], nms)]
    return [rows[:, 0], rows[:, 3:], rows[:, 2], rows[:, 1].astype(np.int64)]


def _with_scores(session: Session, graph: Graph) -> Graph:
    """A graph whose one output is each class's score."""
    outputs = session.outputs_for(graph, [graph.inputs[picture_input(session)[0]]]).values()
    return session.derived(_scores_among, graph, frozenset(outputs), session.definition.path)


def _scores_among(graph: Graph, outputs: frozenset[str], path: str) -> Graph:
    ends = [
        (layer.role, p.value) for layer in graph.layers for p in layer.outputs if p.value in outputs
    ]
    logits = {layer.inputs[0].value for layer in graph.layers if layer.role == "softmax_loss"}
    net = Builder(graph)
    y = net.value(
        (
            [value for role, value in ends if role == "softmax" or value in logits]
            or [v for _, v in ends]
        )[-1]
    )
    if y.rank < 2 or any(example(size) != 1 for size in y.shape[2:]) or _detectors(graph):
        raise Error(
            f"gives {describe(y.shape)}, not one score for each class",
            where=path,
            hint="use detect for a detector, and forward for any other network",
        )
    scores = emit.softmax(emit.flatten(y), 1) if y.name in logits else emit.flatten(y)
    if tree := next(
        (head.tree for head in graph.heads if isinstance(head, CostHead) and head.tree), None
    ):
        scores = absolute(scores, tree)
    return replace(net.graph, outputs={"scores": scores.name})


def classify_all(
    session: Session, prepared: Iterable[Prepared], top: int
) -> Iterator[Classification]:
    if top < 1:
        raise Error(f"top is {top}, but must be at least 1")
    for base, feeds, _ in _batches(session, prepared, None):
        graph = _with_scores(session, base)
        for scores in session.run(graph, graph.outputs.values(), feeds)[graph.outputs["scores"]]:
            best = np.argsort(-scores, kind="stable")[:top]
            yield Classification(best, scores[best], _names(session, best))
