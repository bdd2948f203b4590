"""A network as a prototxt and a caffemodel, verified against the source before they are written."""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from darkroast import files
from darkroast.caffe.blobs import fill_blob
from darkroast.caffe.definition import CaffeDefinition, NetState, NetText
from darkroast.caffe.schema import Message, drop_fork_fields, message_class
from darkroast.caffe.text import net_text
from darkroast.graph.core import Array
from darkroast.graph.weights import Weights
from darkroast.network.pictures import box_heads
from darkroast.network.session import Session
from darkroast.network.verification import largest_error, sample_inputs
from darkroast.passes.pipelines import frozen
from darkroast.passes.structure import prune
from darkroast.porting.folding import folded_layers
from darkroast.porting.stock_layers import StockNet


def convert_to_caffe(
    session: Session, path: files.PathLike, *, fold: bool
) -> tuple[float, dict[str, str]]:
    """Write `path` and the caffemodel beside it. Return the largest error, and the blob of
    each output.
    """
    labels = {top for tops in session.data_tops for top in tops[1:]}
    graph = session.graph
    feeds = sample_inputs(graph, [name for name in graph.inputs if name not in labels])
    if isinstance(session.definition, CaffeDefinition):
        net, outputs = (
            _upgraded(session, session.definition, fold),
            session.outputs_for(graph, feeds),
        )
        blobs, shapes = {name: name for name in outputs}, session.definition.input_shapes
        text = net_text(net if fold else session.definition.message)
    else:
        outputs = {
            head.layer: graph.layers[int(head.layer)].inputs[0].value for head in box_heads(graph)
        } or graph.outputs
        part = frozen(prune(replace(graph, outputs=outputs)), session.weights, fold=fold)
        stock = StockNet(part, Path(session.definition.path).stem)
        net, blobs, shapes = (
            stock.message,
            {name: stock.tops[value] for name, value in part.outputs.items()},
            {},
        )
        text = net_text(net)
    for layer in net.layer:
        drop_fork_fields(layer)
    values = session.run(graph, outputs.values(), feeds, plain=True)
    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "converted.caffemodel")
        with files.writing(weights, durable=False) as file:
            file.write(net.SerializeToString())
        state = (
            session.definition.state
            if isinstance(session.definition, CaffeDefinition)
            else NetState()
        )
        # Under the source's path, the files that the text names are found as before.
        definition = CaffeDefinition(
            NetText.parse(text, session.definition.path), state, input_shapes=dict(shapes.items())
        )
        result = Session(definition, Weights(), session.options)
        result.load_weights([weights])
        error = _compare(
            result,
            list(feeds.values()),
            {blobs[name]: values[value] for name, value in outputs.items()},
            labels,
        )
        with files.replacing(path) as prototxt:
            prototxt.write_text(text, encoding="utf-8")
            with files.replacing(Path(path).with_suffix(".caffemodel")) as caffemodel:
                shutil.copyfile(weights, caffemodel)
    return error, blobs


def _compare(
    result: Session, inputs: list[Array], expected: Mapping[str, Array], labels: set[str]
) -> float:
    graph, feeds = result.setting(
        dict(zip((name for name in result.graph.inputs if name not in labels), inputs))
    )
    wanted = result.values_named(graph, expected)
    values = result.run(graph, wanted.values(), feeds, plain=True)
    return largest_error(expected, {name: values[value] for name, value in wanted.items()})


def _upgraded(session: Session, definition: CaffeDefinition, fold: bool) -> Message:
    """The layers of the chosen phase, with their blobs."""
    graph, net = session.graph, message_class("NetParameter")(name=definition.message.name)
    folded = folded_layers(graph, session.weights) if fold else {}
    absorbed = {layer.name for entry in folded.values() for layer in entry.absorbed}
    for original, layer in zip(definition.layers, graph.layers):
        if layer.name in absorbed:
            continue
        copy = net.layer.add()
        copy.MergeFromString(original.SerializeToString())
        copy.ClearField("blobs")
        arrays = [
            session.weights[key].reshape(shape)
            for key, shape in zip(layer.params, layer.param_shapes)
        ]
        if entry := folded.get(layer.name):
            arrays, copy.top[0] = [entry.weights, entry.bias], entry.absorbed[-1].outputs[0].name
            (
                copy.inner_product_param if layer.type == "InnerProduct" else copy.convolution_param
            ).bias_term = True
            for spec in copy.param:  # folded weights are this layer's own
                spec.ClearField("name")
        for array in arrays:
            fill_blob(copy.blobs.add(), array)
    return net
