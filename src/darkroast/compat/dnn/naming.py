"""A network's layers as OpenCV 4 names them. It makes several of one Darknet section."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from darkroast.darknet.definition import DarknetDefinition
from darkroast.darknet.text import Section
from darkroast.graph.core import Graph, Layer
from darkroast.network.session import Session

_ACTIVATIONS = {
    "leaky": "ReLU",
    "relu": "ReLU",
    "logistic": "Sigmoid",
    "mish": "Mish",
    "swish": "Swish",
    "tanh": "TanH",
}
_SECTIONS = {
    "convolutional": ("conv", "Convolution"),
    "connected": ("fullyConnected", "InnerProduct"),
    "maxpool": ("pool", "Pooling"),
    "avgpool": ("avgpool", "Pooling"),
    "softmax": ("softmax", "Softmax"),
    "shortcut": ("shortcut", "Eltwise"),
    "upsample": ("upsample", "Resize"),
    "reorg": ("reorg", "Reorg"),
    "scale_channels": ("scale_channels", "Scale"),
    "sam": ("sam", "Eltwise"),
    "dropout": ("identity", "Identity"),
    "cost": ("identity", "Identity"),
}


@dataclass(frozen=True)
class Part:
    name: str
    type: str
    layer: int
    stage: str = "output"  # or a tap, or "input", "channels last" or "rows"
    params: Sequence[str] = ()


def parts_of(session: Session) -> list[Part]:
    graph, definition = session.graph, session.definition
    if isinstance(definition, DarknetDefinition):
        return [
            part
            for index, section in enumerate(definition.sections)
            for part in _section_parts(graph, index, section)
        ]
    layers = (entry for entry in enumerate(graph.layers) if not _is_input(graph, entry[1]))
    return [Part(layer.name, layer.type, index, params=layer.params) for index, layer in layers]


def _is_input(graph: Graph, layer: Layer) -> bool:
    return any(port.value in graph.inputs.values() for port in layer.outputs)


def _section_parts(graph: Graph, index: int, section: Section) -> Iterator[Part]:
    layer = graph.layers[index]
    if layer.type in ("yolo", "region", "Gaussian_yolo", "detection"):
        yield Part(f"permute_{index}", "Permute", index, "channels last")
        yield Part(
            "detection_out" if layer.type == "region" else f"yolo_{index}", "Region", index, "rows"
        )
        return
    if layer.type == "route":
        is_sliced, is_joined = section.int("groups", 1) > 1, len(section.ints("layers")) > 1
        prefix, kind = (
            ("concat", "Concat")
            if is_joined
            else ("slice", "Slice")
            if is_sliced
            else ("identity", "Identity")
        )
        yield Part(f"{prefix}_{index}", kind, index)
        return
    prefix, kind = _SECTIONS.get(layer.type, (layer.type, layer.type))
    by_role = {graph.params[key].role: key for key in layer.params}
    is_linear = "conv" in layer.taps
    roles = ["weights"] if "bn" in layer.taps else ["weights", "bias"]
    stage = "conv" if is_linear else "input" if layer.type == "cost" else "output"
    yield Part(
        f"{prefix}_{index}",
        kind,
        index,
        stage,
        [by_role[role] for role in roles if role in by_role],
    )
    if "bn" in layer.taps:
        yield Part(
            f"bn_{index}",
            "BatchNorm",
            index,
            "bn",
            [by_role[r] for r in ("mean", "variance", "scale", "bias")],
        )
    activation = (section.text("activation") or ("logistic" if is_linear else "linear")).lower()
    if activation != "linear":  # OpenCV has moved on to the next number by now
        yield Part(f"{activation}_{index + 1}", _ACTIVATIONS.get(activation, activation), index)
