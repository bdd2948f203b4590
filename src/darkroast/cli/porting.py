"""`dump`, `diff` and `convert`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from darkroast.cli import output
from darkroast.cli.options import (
    PREPARATION,
    DefinitionArgument,
    JsonFlag,
    Loading,
    WeightsArgument,
    note_unused,
    split_commas,
)
from darkroast.errors import Error, one_of

if TYPE_CHECKING:
    from darkroast.network.session import Session
    from darkroast.porting.diff import Row

_DIGITS, _THRESHOLD, _NMS = 6, 0.25, 0.45
_NOT_IN_OPENCV = ("MaxRoiPool", "NonMaxSuppression", "Scan")


def dump(
    loading: Loading,
    definition: DefinitionArgument,
    weights: WeightsArgument,
    source: Annotated[
        str,
        Argument(metavar="INPUT", help="A picture, or the input itself: .npy, .npz, .txt or .bin."),
    ],
    out: Annotated[str, Option(metavar="DIR", help="The folder to write.")],
    format: Annotated[str, Option(help="txt, npy or bin (raw float32).")] = "txt",
    digits: Annotated[int, Option(help="After the point, in txt.", min=0, max=50)] = _DIGITS,
    nhwc: Annotated[bool, Option("--nhwc", help="Write maps with their channels last.")] = False,
    layers: Annotated[list[str] | None, Option(help="Only these, such as 0,4-9 or conv1.")] = None,
    params: Annotated[bool, Option(help="Write the weights and biases.")] = True,
    batch_norm: Annotated[str, Option(help="raw, or folded into the weights and biases.")] = "raw",
    taps: Annotated[
        bool,
        Option("--taps", help="Also write a Darknet layer after its product and after batch norm."),
    ] = False,
    gradients: Annotated[
        bool,
        Option("--gradients", help="Also write the gradients of the loss, or of the outputs' sum."),
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Write the input, and every layer's output, weights and biases, as files.

    Example: `darkroast dump yolov3-tiny.cfg yolov3-tiny.weights dog.jpg --out reference`
    """
    from darkroast import files
    from darkroast.network.network import session_of
    from darkroast.porting import dump as dumping
    from darkroast.porting.inputs import holds_numbers, read_input

    if holds_numbers(source):
        loading.note_unused("on an input that is no picture", PREPARATION)
    note_unused(f"on --format {format}", digits=digits != _DIGITS and format != "txt")
    note_unused("with --no-params", batch_norm=batch_norm != "raw" and not params)
    session = session_of(loading.load(definition, weights))
    fold = one_of("--batch-norm", batch_norm, ("raw", "folded")) == "folded"
    options = dumping.DumpOptions(
        format, digits, nhwc, split_commas(layers), params, fold, taps, gradients
    )
    sources = files.Inputs([definition, weights, source, *loading.files])
    manifest = dumping.dump(session, read_input(session, source), out, options, sources)
    if json:
        output.print_json(manifest)
    else:
        output.result(f"wrote {len(manifest['layers'])} layers to {out}")


def diff(
    loading: Loading,
    a: Annotated[str, Argument(help="A dump folder: the reference.")],
    b: Annotated[str, Argument(help="Another: the port.")],
    model: Annotated[
        str | None,
        Option(metavar="DEFINITION", help="With --weights: also find each layer's own error."),
    ] = None,
    weights: Annotated[str | None, Option(metavar="FILE", help="The weights of --model.")] = None,
    tolerance: Annotated[
        float, Option(help="The error allowed, as a share of a layer's largest value.", min=0)
    ] = 1e-4,
    nhwc: Annotated[
        bool, Option("--nhwc", help="A side without a manifest has its channels last.")
    ] = False,
    html: Annotated[
        str | None, Option(metavar="FILE", help="Write a report with the feature maps.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Compare two dumps, name the first layer that differs, and test the usual causes.

    Example: `darkroast diff reference port --model net.cfg --weights net.weights --html
    report.html`
    """
    from darkroast import files, zoo
    from darkroast.network.network import session_of
    from darkroast.porting.diff import compare
    from darkroast.porting.dump_folders import DumpFolder
    from darkroast.porting.report import render, status

    if bool(model) != bool(weights) and not zoo.is_name(model):
        raise Error("--model and --weights go together", hint="give both, or neither")
    if not model:
        loading.note_unused("without --model")
    sides = DumpFolder(a, nhwc=nhwc), DumpFolder(b, nhwc=nhwc)
    note_unused("when both sides have a manifest", nhwc=nhwc and all(side.slots for side in sides))
    if html:
        read = [path for side in sides for path in side.paths()]
        files.Inputs([model, weights, *read]).protect(html)
    network = session_of(loading.load(model, weights)) if model else None
    comparison = compare(*sides, network, tolerance)
    if html:
        files.write_text(html, render(comparison, f"{a} against {b}"))
    if json:
        first = comparison.first_mismatch
        output.print_json(
            {
                "first_mismatch": first and first.slot.name,
                "cause": first and first.cause,
                "inputs": list(map(_row_json, comparison.inputs)),
                "layers": list(map(_row_json, comparison.layers)),
            }
        )
    else:
        output.print_table(
            [
                "layer",
                "type",
                ">largest error",
                ">relative",
                ">cosine",
                *[">own error"] * bool(model),
                "verdict",
            ],
            (
                [
                    row.slot.name,
                    row.slot.type,
                    f"{row.gap.max_abs:.2e}",
                    f"{row.gap.relative:.1e}",
                    f"{row.gap.cosine:.6f}",
                    *[f"{row.own.relative:.1e}" if row.own else ""] * bool(model),
                    status(row) + f": {row.cause}" * bool(row.cause),
                ]
                for row in (*comparison.inputs, *comparison.layers)
            ),
        )
        output.result("\n".join(["", *comparison.verdict()]))
    raise SystemExit(0 if comparison.agrees else 1)


def _row_json(row: "Row") -> dict[str, Any]:
    return {
        "name": row.slot.name,
        "type": row.slot.type,
        **asdict(row.gap),
        "cause": row.cause,
        "own": row.own and asdict(row.own),
    }


def convert(
    loading: Loading,
    definition: DefinitionArgument,
    weights: WeightsArgument,
    out: Annotated[
        str,
        Argument(help="An .onnx file, or a .prototxt, which gets a .caffemodel beside it."),
    ],
    heads: Annotated[str, Option(help="ONNX detectors: raw, logits, decoded or nms.")] = "raw",
    dynamic: Annotated[
        bool,
        Option(
            "--dynamic/--static",
            help="ONNX: leave the batch and the size open where the net allows.",
        ),
    ] = True,
    fp16: Annotated[bool, Option("--fp16", help="ONNX: half precision.")] = False,
    threshold: Annotated[float, Option(help="For --heads nms.", min=0, max=1)] = _THRESHOLD,
    nms: Annotated[float, Option(help="For --heads nms.", min=0, max=1)] = _NMS,
    fold: Annotated[
        bool, Option("--fold", help="Fold batch norm and scale into the convolutions.")
    ] = False,
    symmetric: Annotated[
        bool, Option("--symmetric", help="With --int8: signed, for TensorRT and most NPUs.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Convert to ONNX or to stock Caffe. The result is run against the source before it is written.

    Example: `darkroast convert yolov4-tiny.cfg yolov4-tiny.weights tiny.onnx --heads nms --names
    coco.names`
    """
    from darkroast import files
    from darkroast.network.export import ExportOptions
    from darkroast.network.network import session_of
    from darkroast.network.verification import MismatchError

    suffix = Path(out).suffix.lower()
    if suffix not in (".onnx", ".prototxt"):
        raise Error(
            "must end in .onnx or .prototxt",
            where=out,
            hint="those are the formats that darkroast converts to",
        )
    if loading.precision not in ("float32", "float16"):
        raise Error(
            f"a converted model cannot have --precision {loading.precision}",
            hint="choose float32 or float16",
        )
    fp16, loading = fp16 or loading.precision == "float16", replace(loading, precision="float32")
    note_unused("without --int8", symmetric=symmetric and not loading.int8)
    if heads != "nms":
        note_unused("without --heads nms", threshold=threshold != _THRESHOLD, nms=nms != _NMS)
    if suffix == ".prototxt":
        loading.note_unused("on a prototxt, which has no metadata", ("names", *PREPARATION))
    if suffix == ".prototxt" and (fp16 or heads != "raw" or loading.int8):
        raise Error("--fp16, --precision, --int8 and --heads are for ONNX", where=out)
    written = [out] if suffix == ".onnx" else [out, str(Path(out).with_suffix(".caffemodel"))]
    files.Inputs([definition, weights, *loading.files]).protect(*written)
    session = session_of(loading.load(definition, weights))
    try:
        details = (
            _to_onnx(
                session, out, ExportOptions(heads, dynamic, fp16, threshold, nms, fold, symmetric)
            )
            if suffix == ".onnx"
            else _to_caffe(session, out, fold)
        )
    except MismatchError as error:
        output.say(f"error: {error}")
        raise SystemExit(1) from None
    if json:
        output.print_json({"files": written, **details})
    else:
        output.result(f"wrote {' and '.join(written)}")
        output.result(
            f"largest error {details.pop('max_error'):.2e}"
            + " on the calibration pictures" * bool(session.pictures.calibrated_on)
            + " on noise" * bool(loading.int8 and not session.pictures.calibrated_on)
            + ", as |result - source| / (1 + |source|)"
        )
        for key, items in details.items():
            output.result(f"{key.replace('_', ' ')}: {', '.join(items) or 'none'}")


def _to_onnx(session: "Session", out: str, options: Any) -> dict[str, Any]:
    from darkroast.graph.dims import describe
    from darkroast.network.export import export_onnx

    result = export_onnx(session, out, options)
    if lacking := sorted(result.operators.intersection(_NOT_IN_OPENCV)):
        remedy = "; it loads --heads decoded --static" * (options.heads == "nms")
        output.say(
            f"note: OpenCV 4's dnn has no {' or '.join(lacking)}, so cannot load this{remedy}"
        )
    elif "height" in result.open_axes or "Shape" in result.operators:
        output.say("note: for OpenCV 4's dnn, add --static: it fails on many nets with open sizes")
    sizes = [" ".join(map(describe, shapes.values())) for shapes in result.verified_at]
    return {"max_error": result.error, "proved_at": sizes, "dynamic_axes": result.open_axes}


def _to_caffe(session: "Session", out: str, fold: bool) -> dict[str, Any]:
    from darkroast.porting.to_caffe import convert_to_caffe

    error, blobs = convert_to_caffe(session, out, fold=fold)
    return {"max_error": error, "outputs": list(blobs.values())}
