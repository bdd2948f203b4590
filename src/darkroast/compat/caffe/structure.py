"""A net's layers and blobs as pycaffe lists them, with the Split layers that Caffe inserts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from darkroast.caffe.schema import Message
from darkroast.graph.core import Graph


@dataclass
class Listed:
    name: str
    type: str
    index: int  # in the graph; a Split has that of the layer before it
    bottoms: list[str] = field(default_factory=list)
    tops: list[str] = field(default_factory=list)
    is_split: bool = False


def list_layers(graph: Graph, definitions: Sequence[Message]) -> list[Listed]:
    reads = Counter(port.value for layer in graph.layers for port in layer.inputs)
    copies: dict[str, list[str]] = {}
    listed = []
    for index, (layer, definition) in enumerate(zip(graph.layers, definitions)):
        bottoms = [
            copies[port.value].pop(0) if port.value in copies else port.name
            for port in layer.inputs
        ]
        listed.append(Listed(definition.name, layer.type, index, bottoms, list(definition.top)))
        for position, port in enumerate(layer.outputs):
            is_weighted = bool(definition.loss_weight and definition.loss_weight[position])
            if (uses := reads[port.value] + is_weighted) > 1:
                name = f"{port.name}_{definition.name}_{position}_split"
                tops = [f"{name}_{use}" for use in range(uses)]
                copies[port.value] = tops[is_weighted:]
                listed.append(Listed(name, "Split", index, [port.name], tops, is_split=True))
    return listed
