"""A network as `net.py` and its state dict, verified against the source before they are written."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from darkroast import files
from darkroast.errors import Error
from darkroast.graph import emit
from darkroast.graph.builder import Builder
from darkroast.graph.core import Array, Graph
from darkroast.graph.heads import RegionHead, RowsHead
from darkroast.network.export import (
    Exported,
    ExportOptions,
    before_selection,
    most_flexible,
    with_outputs,
)
from darkroast.network.pictures import box_heads
from darkroast.network.session import Session, Shapes
from darkroast.network.verification import MismatchError, largest_error, reference_of, sample_inputs
from darkroast.passes.structure import prune
from darkroast.torch_source.writer import Source, tidied

_DECODED = ExportOptions("decoded")


def convert_to_torch(session: Session, path: files.PathLike, *, dynamic: bool) -> Exported:
    """Write `path`, and the state dict beside it."""
    state_path = Path(path).with_suffix(".pt")
    if recurrent := next((node for node in session.graph.nodes if node.body), None):
        raise Error(
            f"{session.graph.describe(recurrent)} is recurrent, and cannot be written out",
            hint="to_torch() runs it, with darkroast installed",
        )
    text, state, result = most_flexible(
        session, partial(_attempt, session, state_path.name), dynamic=dynamic
    )
    with files.writing(state_path) as file:
        torch.save(state, file)
    files.write_text(path, text)
    return result


def _attempt(
    session: Session, state_file: str, whole: Graph, axes: tuple[str, ...], sizes: list[Shapes]
) -> tuple[str, Mapping[str, torch.Tensor], Exported]:
    graph = with_outputs(session, whole, list(sizes[0]), ExportOptions())
    source = Source(tidied(graph), _dropouts(session))
    if heads := box_heads(whole):
        source.add_decoding(heads, _decoding(session, whole, list(sizes[0])))
    text, exact = source.text(Path(session.definition.path).name, state_file), reference_of(session)
    net = _instance(source, text, session)
    errors = [_verify(exact, net, shapes) for shapes in sizes]
    # Noise may leave an SSD no detection, so what it would choose from is verified too.
    if (part := before_selection(graph)).outputs != graph.outputs:
        body = Source(tidied(part), {})
        first = _instance(body, body.text("", ""), session)
        errors += [_verify(exact, first, shapes, before_selection) for shapes in sizes]
    return text, net.state_dict(), Exported(max(errors), axes, sizes, frozenset())


def _instance(source: Source, text: str, session: Session) -> Any:
    module = ModuleType("converted")
    exec(compile(text, "the converted module", "exec"), vars(module))
    state = (net := module.Net().eval()).state_dict()
    for name, array in (source.parts.state_dict(session.weights) | source.stored).items():
        state[name].copy_(torch.tensor(array).reshape(state[name].shape))
    return net


def _dropouts(session: Session) -> dict[int, float]:
    """Each layer that keeps a value where a uniform random number reaches a constant."""
    graph = session.definition.build(session.definition.input_shapes, training=True)
    random = {node.outputs[0] for node in graph.nodes if node.op == "Uniform"}
    return {
        node.layer: graph.constants[node.inputs[1]].item()
        for node in graph.nodes
        if node.op == "GreaterOrEqual" and node.layer is not None
        if node.inputs[0] in random and node.inputs[1] in graph.constants
    }


def _decoding(session: Session, whole: Graph, inputs: list[str]) -> Graph:
    """From the images, and the outputs of `forward`."""
    net, heads = Builder(whole), []
    net.graph.nodes = []
    for head in box_heads(whole):
        if isinstance(head, RegionHead):
            y, shape = net.value(head.output), net.value(head.activated).shape
            ends = (node.op for node in whole.nodes if head.output in node.outputs)
            if is_by_cell := "Transpose" in ends:  # AlexeyAB's buffer, which keeps the centre raw
                y = emit.transpose(y, 0, 3, 1, 2)
            y = emit.reshape(y, *shape)
            if is_by_cell:
                centre, rest = emit.split(y, [2, shape[2] - 2], 2)
                y = emit.concat([emit.sigmoid(centre), rest], 2)
            head = replace(head, activated=y.name)
        heads.append(head)
    graph = with_outputs(session, replace(net.graph, heads=[*heads]), inputs, _DECODED)
    given = {"images": whole.inputs[inputs[0]]} | {head.layer: head.output for head in heads}
    return replace(prune(graph), inputs=given)


def _verify(
    source: Session, net: Any, shapes: Shapes, cut: Callable[[Graph], Graph] = prune
) -> float:
    whole = source.graph_for(shapes)
    graph = prune(cut(with_outputs(source, whole, list(shapes), ExportOptions())))
    feeds = sample_inputs(graph, list(graph.inputs))
    tensors = [torch.from_numpy(array) for array in feeds.values()]

    def expected_of(own: Graph) -> dict[str, Array]:
        values = source.run(own, own.outputs.values(), feeds, plain=True)
        return {name: values[value] for name, value in own.outputs.items()}

    expected = expected_of(graph)
    try:
        with torch.no_grad():
            got = net(*tensors)
            if box_heads(whole):
                expected |= expected_of(with_outputs(source, whole, list(shapes), _DECODED))
                got |= zip(("boxes", "scores"), net.decode(got, tensors[0]))
    except (RuntimeError, IndexError, TypeError) as error:
        raise MismatchError(f"PyTorch cannot run the converted module: {error}") from error
    arrays = {name: tensor.detach().numpy() for name, tensor in got.items()}
    for head in whole.heads:
        for name in (name for name, value in graph.outputs.items() if value == head.output):
            if isinstance(head, RowsHead):
                expected[name], arrays[name] = _common_rows(expected[name], arrays[name])
    return largest_error(expected, arrays, boxes=["boxes"])


def _common_rows(expected: Array, got: Array) -> tuple[Array, Array]:
    """Nearly all of the detections, each beside its nearest: rounding decides the close calls."""
    a, b = expected.reshape(-1, 7), got.reshape(-1, 7)
    distances = (abs(a[:, None] - b) / (1 + abs(a[:, None]))).max(2)
    sure = distances.min(1).argsort()[: len(a) - len(a) // 10]
    return a[sure], b[distances.argmin(1)[sure]]
