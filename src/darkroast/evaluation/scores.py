"""Scoring a network on labelled data."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, TypeAlias

import numpy as np

from darkroast.data.samples import Sample
from darkroast.detection.boxes import to_corners
from darkroast.detection.scoring import EvalImage, Ranking, rank
from darkroast.errors import one_of, require
from darkroast.graph.core import Array
from darkroast.network import pictures
from darkroast.network.session import Session

Track: TypeAlias = Callable[[Sequence[Any]], Iterable[Any]]  # such as a progress bar

PROTOCOLS = ("darknet", "voc07", "voc12", "coco")
_THRESHOLD, _COCO_THRESHOLD, _NMS = 0.005, 0.001, 0.45


@dataclass(frozen=True)
class DetectorScore:
    protocol: str
    map: float
    ap: Sequence[float]  # NaN for a class that the protocol leaves out
    rankings: Sequence[Ranking]
    more: Mapping[str, float] = field(default_factory=dict)


def eval_images(
    session: Session,
    samples: Sequence[Sample],
    threshold: float,
    *,
    clip: bool,
    nms: float = _NMS,
    track: Track = iter,
) -> Iterator[EvalImage]:
    """Each picture's detections beside its truth."""
    prepared = pictures.prepare_all(session, [sample.picture for sample in samples])
    detections = pictures.detect_all(session, prepared, threshold, nms)
    for sample, found in zip(track(samples), detections):
        extent = np.array(found.size * 2, np.float32)
        yield EvalImage(
            found.boxes.clip(0, extent) if clip else found.boxes,
            found.scores,
            found.classes,
            to_corners(sample.boxes[:, :4]) * extent,
            sample.boxes[:, 4].astype(int),
            sample.boxes[:, 5] > 0,
            found.size,
        )


def score_detector(
    session: Session,
    samples: Sequence[Sample],
    protocol: str = "darknet",
    *,
    overlap: float = 0.5,
    points: int = 0,
    track: Track = iter,
) -> DetectorScore:
    if one_of("protocol", protocol, PROTOCOLS) == "coco":
        require("faster_coco_eval", extra="train", purpose="the COCO protocol")
    threshold = _COCO_THRESHOLD if protocol == "coco" else _THRESHOLD
    images = list(eval_images(session, samples, threshold, clip=protocol != "darknet", track=track))
    classes = pictures.class_count(session)
    rankings = rank(images, classes, overlap, voc=protocol.startswith("voc"))
    more: dict[str, float] = {}
    if protocol == "coco":
        aps, more = _coco(images, classes)
    else:
        # Darknet counts a class without truths as 0; the others leave it out.
        aps = [
            ranking.average_precision(11 if protocol == "voc07" else points)
            if ranking.truths or protocol == "darknet"
            else math.nan
            for ranking in rankings
        ]
    return DetectorScore(
        protocol, fmean([ap for ap in aps if not math.isnan(ap)] or [0]), aps, rankings, more
    )


def _coco(images: Sequence[EvalImage], classes: int) -> tuple[list[float], dict[str, float]]:
    from faster_coco_eval import COCO, COCOeval_faster

    def entries(
        image: int, boxes: Array, labels: Array, key: str, values: Array
    ) -> Iterator[dict[str, Any]]:
        for (x1, y1, x2, y2), label, value in zip(boxes.tolist(), labels.tolist(), values.tolist()):
            size = [x2 - x1, y2 - y1]
            yield {
                "image_id": image,
                "category_id": label,
                "bbox": [x1, y1, *size],
                "area": math.prod(size),
                key: value,
            }

    truths: list[dict[str, Any]] = []
    results: list[dict[str, Any]] = []
    for image, picture in enumerate(images):
        truths += entries(
            image, picture.true_boxes, picture.true_classes, "iscrowd", picture.difficult * 1
        )
        results += entries(image, picture.boxes, picture.classes, "score", picture.scores)
    if not truths or not results:
        present = {entry["category_id"] for entry in truths}
        return [0.0 if label in present else math.nan for label in range(classes)], {
            "map50": 0.0,
            "map75": 0.0,
        }
    truth = COCO(
        {
            "images": [{"id": image} for image in range(len(images))],
            "categories": [{"id": label, "name": str(label)} for label in range(classes)],
            "annotations": [{**entry, "id": number} for number, entry in enumerate(truths, 1)],
        }
    )
    evaluation = COCOeval_faster(
        truth, truth.loadRes(results), "bbox", print_function=lambda *_: None
    )
    evaluation.run()
    precision = evaluation.eval["precision"][..., 0, -1].mean((0, 1))  # any area, 100 detections
    aps = [float(value) if value >= 0 else math.nan for value in precision]
    return aps, {"map50": float(evaluation.stats[1]), "map75": float(evaluation.stats[2])}


def label_ranks(
    session: Session, samples: Sequence[Sample], top: int, track: Track = iter
) -> Iterator[int]:
    """Where each picture's own class comes among the best `top`, from 0; `top` if it does not."""
    results = pictures.classify_all(
        session, pictures.prepare_all(session, [s.picture for s in samples]), top
    )
    for sample, result in zip(track(samples), results):
        best = result.classes.tolist()
        yield best.index(sample.label) if sample.label in best else top


def score_classifier(
    session: Session, samples: Sequence[Sample], track: Track = iter
) -> dict[str, float]:
    ranks = np.array(list(label_ranks(session, samples, 5, track)))
    return {"top1": float((ranks < 1).mean()), "top5": float((ranks < 5).mean())}


def test_passes(session: Session, count: int) -> Iterator[tuple[dict[str, Array], float]]:
    """A Caffe net's outputs and loss on each of its data layers' next batches."""
    for _ in range(count):
        graph, feeds = session.setting(None)
        values = session.run(graph, [*graph.outputs.values(), *graph.losses], feeds)
        loss = sum(weight * float(values[value].sum()) for value, weight in graph.losses.items())
        yield {name: values[value] for name, value in graph.outputs.items()}, loss


def mean_of_passes(
    passes: Iterable[tuple[dict[str, Array], float]],
) -> tuple[dict[str, Any], float]:
    """Each output's mean, as a float where it is one number, and the mean loss."""
    totals: dict[str, Any] = {}
    losses = []
    for outputs, loss in passes:
        totals = {
            name: totals.get(name, 0) + array.astype(np.float64) for name, array in outputs.items()
        }
        losses.append(loss)
    means = {name: total / len(losses) for name, total in totals.items()}
    return {name: mean if np.ndim(mean) else float(mean) for name, mean in means.items()}, fmean(
        losses
    )
