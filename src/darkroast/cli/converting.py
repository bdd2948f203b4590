"""`convert`."""

from dataclasses import replace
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
)
from darkroast.errors import Error, require_torch, some

if TYPE_CHECKING:
    from darkroast.network.export import Exported, ExportOptions
    from darkroast.network.session import Session

_THRESHOLD, _NMS = 0.25, 0.45
_NOT_IN_OPENCV = ("MaxRoiPool", "NonMaxSuppression", "Scan")
# Each format's second file, and the flags that it honours of those that not all do.
_FORMATS = {
    ".onnx": (None, ("--heads", "--fp16", "--int8", "--fold")),
    ".prototxt": (".caffemodel", ("--fold",)),
    ".py": (".pt", ()),
    ".o": (".h", ("--heads", "--int8", "--fold", "--target", "--cpu")),
}


def convert(
    loading: Loading,
    definition: DefinitionArgument,
    weights: WeightsArgument,
    out: Annotated[
        str, Argument(help="An .onnx file, a .prototxt, PyTorch's source (.py) or a C object (.o).")
    ],
    heads: Annotated[
        str, Option(help="A detector's outputs: raw or logits; for ONNX also decoded or nms.")
    ] = "raw",
    dynamic: Annotated[
        bool,
        Option(
            "--dynamic/--static",
            help="ONNX and PyTorch: leave the batch and the size open where the net allows.",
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
    target: Annotated[
        str | None, Option(metavar="TRIPLE", help="An object's system, such as aarch64-linux-gnu.")
    ] = None,
    cpu: Annotated[
        str | None, Option(metavar="NAME", help="An object's CPU, such as cortex-a76 or haswell.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Convert to ONNX, Caffe, PyTorch or C. The result is run against the source first.

    Example: `darkroast convert yolov4-tiny.cfg yolov4-tiny.weights tiny.onnx --heads nms --names
    coco.names`
    """
    from darkroast import files
    from darkroast.network.export import ExportOptions
    from darkroast.network.network import session_of
    from darkroast.network.verification import MismatchError

    if (suffix := Path(out).suffix.lower()) not in _FORMATS:
        raise Error(
            "must end in .onnx, .prototxt, .py or .o",
            where=out,
            hint="those are the formats that darkroast converts to",
        )
    if loading.precision not in ("float32", "float16"):
        raise Error(
            f"a converted model cannot have --precision {loading.precision}",
            hint="choose float32 or float16",
        )
    fp16, loading = fp16 or loading.precision == "float16", replace(loading, precision="float32")
    given = {"--heads": heads != "raw", "--fp16": fp16, "--int8": loading.int8, "--fold": fold}
    _refuse_unhonoured(given | {"--target": target, "--cpu": cpu}, suffix, out)
    note_unused("without --int8", symmetric=symmetric and not loading.int8)
    if heads != "nms":
        note_unused("without --heads nms", threshold=threshold != _THRESHOLD, nms=nms != _NMS)
    if suffix in (".prototxt", ".py"):
        loading.note_unused(
            f"on a {suffix[1:]} file, which has no metadata", ("names", *PREPARATION)
        )
    if suffix == ".py":
        require_torch("converting to PyTorch")
    beside = _FORMATS[suffix][0]
    written = [out, str(Path(out).with_suffix(beside))] if beside else [out]
    files.Inputs([definition, weights, *loading.files]).protect(*written)
    session = session_of(loading.load(definition, weights))
    options = ExportOptions(heads, dynamic, fp16, threshold, nms, fold, symmetric)
    try:
        if suffix == ".o":
            details = _to_object(session, out, options, target, cpu)
        else:
            write = {".onnx": _to_onnx, ".prototxt": _to_caffe, ".py": _to_torch}[suffix]
            details = write(session, out, options)
    except MismatchError as error:
        output.say(f"error: {error}")
        raise SystemExit(1) from None
    if json:
        output.print_json({"files": written, **details})
        return
    output.result(f"wrote {' and '.join(written)}")
    source = " on the calibration pictures" if session.pictures.calibrated_on else " on noise"
    output.result(
        f"largest error {details.pop('max_error'):.2e}{source * bool(loading.int8)}, as "
        "|result - source| / (1 + |source|)"
    )
    for key, items in details.items():
        output.result(f"{key.replace('_', ' ')}: {', '.join(items) or 'none'}")


def _refuse_unhonoured(given: dict[str, object], suffix: str, out: str) -> None:
    for flag in filter(given.get, given):
        if flag not in _FORMATS[suffix][1]:
            able = (name for name, (_, flags) in _FORMATS.items() if flag in flags)
            raise Error(f"{flag} is for {some(able)}, not for {suffix}", where=out)


def _details(result: "Exported") -> dict[str, Any]:
    from darkroast.graph.dims import describe

    sizes = [" ".join(map(describe, shapes.values())) for shapes in result.verified_at]
    return {"max_error": result.error, "proved_at": sizes, "dynamic_axes": result.open_axes}


def _to_onnx(session: "Session", out: str, options: "ExportOptions") -> dict[str, Any]:
    from darkroast.network.export import export_onnx

    result = export_onnx(session, out, options)
    if lacking := sorted(result.operators.intersection(_NOT_IN_OPENCV)):
        remedy = "; it loads --heads decoded --static" * (options.heads == "nms")
        output.say(
            f"note: OpenCV 4's dnn has no {' or '.join(lacking)}, so cannot load this{remedy}"
        )
    elif "height" in result.open_axes or "Shape" in result.operators:
        output.say("note: for OpenCV 4's dnn, add --static: it fails on many nets with open sizes")
    return _details(result)


def _to_caffe(session: "Session", out: str, options: "ExportOptions") -> dict[str, Any]:
    from darkroast.porting.to_caffe import convert_to_caffe

    error, blobs = convert_to_caffe(session, out, fold=options.fold)
    return {"max_error": error, "outputs": list(blobs.values())}


def _to_torch(session: "Session", out: str, options: "ExportOptions") -> dict[str, Any]:
    from darkroast.porting.to_torch import convert_to_torch

    return _details(convert_to_torch(session, out, dynamic=options.dynamic))


def _to_object(
    session: "Session", out: str, options: "ExportOptions", triple: str | None, cpu: str | None
) -> dict[str, Any]:
    from darkroast.porting.to_object import convert_to_object

    result, machine = convert_to_object(session, out, options, triple, cpu)
    details = _details(result)
    del details["dynamic_axes"]
    return details | {"runs_on": [machine.target.triple, *machine.needs]}
