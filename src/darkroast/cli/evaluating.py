"""`eval`."""

import math
import os
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from darkroast.cli import output
from darkroast.cli.options import DataOption, DefinitionArgument, JsonFlag, Loading, WeightsArgument
from darkroast.errors import Error

if TYPE_CHECKING:
    from darkroast.data.dataset import Dataset
    from darkroast.network.session import Session


def evaluate(
    loading: Loading,
    definition: DefinitionArgument,
    weights: WeightsArgument,
    data: DataOption = None,
    protocol: Annotated[
        str, Option(help="How a detector is scored: darknet, voc07, voc12 or coco.")
    ] = "darknet",
    iou: Annotated[float, Option(help="The overlap that makes a detection correct.")] = 0.5,
    iterations: Annotated[
        int | None, Option(help="The batches of a Caffe test net: 50, or its solver's test_iter.")
    ] = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="Write precision_recall.png and classes.csv here.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Score a detector or a classifier on labelled data, or run a Caffe test net.

    Example: `darkroast eval net.cfg backup/net_final.weights --data obj.data --protocol coco`
    """
    from darkroast.evaluation.scores import score_classifier
    from darkroast.network.network import session_of
    from darkroast.projects.reading import read_validation

    if data is None:
        document = _run_test_nets(loading, definition, weights, iterations, json)
    else:
        session = session_of(loading.load(definition, weights))
        dataset = read_validation(data, session)
        output.say(dataset.summary)
        if dataset.is_detection:
            document = _score_detector(session, dataset, protocol, iou, out, json)
        else:
            document = {
                "protocol": "top-k",
                **score_classifier(session, dataset.splits["valid"], output.track),
            }
            if not json:
                output.result(
                    f"top-1 {document['top1']:.4f}, top-5 {document['top5']:.4f} on "
                    f"{len(dataset.splits['valid'])} pictures"
                )
    if json:
        output.print_json(document)


def _score_detector(
    session: "Session", dataset: "Dataset", protocol: str, iou: float, out: str | None, json: bool
) -> dict[str, Any]:
    from darkroast import files
    from darkroast.evaluation.scores import score_detector

    samples = dataset.splits["valid"]
    if out:
        files.make_folder(out)
    score = score_detector(session, samples, protocol, overlap=iou, track=output.track)
    rows = [
        (name, ranking.truths, ap)
        for name, ranking, ap in zip(dataset.names, score.rankings, score.ap)
    ]
    if out:
        from darkroast.evaluation.charts import draw_precision_recall

        files.write_csv(os.path.join(out, "classes.csv"), [("name", "truths", "ap"), *rows])
        draw_precision_recall(
            os.path.join(out, "precision_recall.png"), score.rankings, dataset.names, score.ap
        )
    if not json:
        output.print_table(
            ["class", ">truths", ">AP"],
            ((name, n, "-" if math.isnan(ap) else f"{ap:.4f}") for name, n, ap in rows),
        )
        overlaps = "0.50:0.95" if protocol == "coco" else f"{iou:.2f}"
        more = "".join(f", {name} {value:.6f}" for name, value in score.more.items())
        output.result(
            f"\nmAP@{overlaps} = {score.map:.6f}{more} ({protocol} protocol, {len(samples)} "
            "pictures)"
        )
    classes = [{"name": name, "ap": ap, "truths": truths} for name, truths, ap in rows]
    return {"protocol": protocol, "map": score.map, **score.more, "classes": classes}


def _run_test_nets(
    loading: Loading, definition: str, weights: str, iterations: int | None, json: bool
) -> dict[str, Any]:
    import numpy as np

    from darkroast.evaluation.scores import mean_of_passes, test_passes
    from darkroast.evaluation.solver_nets import open_test_nets
    from darkroast.network.network import session_of

    options = {"engine": loading.engine, "device": loading.device, "threads": loading.threads}
    nets = open_test_nets(definition, weights, allow_python=loading.allow_python, **options)
    nets = nets or [(session_of(loading.load(definition, weights)), 50)]
    if not nets[0][0].definition.sources:
        raise Error("has no data to be scored on", where=definition, hint="pass --data")
    if iterations is not None and iterations < 1:
        raise Error(f"--iterations is {iterations}, but at least 1 is needed")
    results = []
    for index, (session, passes) in enumerate(nets):
        scores, loss = mean_of_passes(test_passes(session, iterations or passes))
        results.append({"outputs": scores, "loss": loss, **_accuracies(session, scores)})
        for name, value in scores.items() if not json else ():
            shown = np.array2string(np.asarray(value), precision=6, threshold=20)
            output.result(f"{f'test net {index}: ' * (len(nets) > 1)}{name} = {shown}")
    return {"protocol": "caffe", **results[0], "test_nets": results}


def _accuracies(session: "Session", scores: dict[str, Any]) -> dict[str, Any]:
    layers = [
        layer
        for layer in getattr(session.definition, "layers", ())
        if layer.type == "Accuracy" and layer.top
    ]
    return {
        f"top{layer.accuracy_param.top_k}": scores[layer.top[0]]
        for layer in layers
        if layer.top[0] in scores
    }
