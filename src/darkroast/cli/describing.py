"""`info` and `time`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from darkroast.cli import output
from darkroast.cli.options import DefinitionArgument, JsonFlag, Loading, OptionalWeights


def _size(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def info(
    loading: Loading,
    definition: DefinitionArgument,
    weights: OptionalWeights = None,
    json: JsonFlag = False,
) -> None:
    """List a network's layers, shapes, parameters and arithmetic, and check its weights.

    Example: `darkroast info yolov4-tiny.cfg yolov4-tiny.weights`
    """
    net = loading.load(definition, weights)
    parameters, flops = (
        sum(layer.parameters for layer in net.layers),
        sum(layer.flops for layer in net.layers),
    )
    from darkroast.network.network import session_of

    inputs = session_of(net).definition.input_shapes
    if json:
        output.print_json(
            {
                "format": "darknet" if net.dialect else "caffe",
                "dialect": net.dialect,
                "inputs": inputs,
                "outputs": net.outputs,
                "parameters": parameters,
                "flops": flops,
                "layers": [asdict(layer) for layer in net.layers],
            }
        )
        return
    output.print_table(
        ["layer", "type", "from", "output", ">parameters", ">MFLOP"],
        (
            [
                layer.name,
                layer.type,
                ",".join(layer.inputs)[:40],
                _size(layer.shape),
                f"{layer.parameters:,}" if layer.parameters else "",
                f"{layer.flops / 1e6:,.1f}" if layer.flops else "",
            ]
            for layer in net.layers
        ),
    )
    output.result(
        f"\n{f'Darknet, {net.dialect} dialect' if net.dialect else 'Caffe'}: {len(net.layers)} "
        "layers"
    )
    output.result(
        "inputs: " + ", ".join(f"{name} ({_size(shape)})" for name, shape in inputs.items())
    )
    output.result(
        "outputs: "
        + ", ".join(f"{name} ({_size(net.shapes[name]) or 'scalar'})" for name in net.outputs)
    )
    output.result(
        f"{parameters:,} parameters ({parameters * 4 / 1e6:,.1f} MB), {flops / 1e9:,.3f} GFLOP for "
        "each picture"
    )


def time(
    loading: Loading,
    definition: DefinitionArgument,
    weights: OptionalWeights = None,
    backward: Annotated[
        bool, Option("--backward", help="Time the backward pass too, on PyTorch.")
    ] = False,
    repeats: Annotated[int, Option(help="The runs whose median is shown.")] = 10,
    json: JsonFlag = False,
) -> None:
    """Time each layer alone, and the optimised network as a whole.

    Example: `darkroast time yolov4-tiny.cfg --threads 1`
    """
    from darkroast.network.network import session_of
    from darkroast.network.timing import time_layers

    net = loading.load(definition, weights)
    timing = time_layers(session_of(net), repeats, backward=backward)
    total = sum(timing.forward.values()) + sum(timing.backward.values())
    rows = [
        {
            "name": layer.name,
            "type": layer.type,
            "flops": layer.flops,
            "forward_ms": timing.forward[layer.name] * 1e3,
            **({"backward_ms": timing.backward[layer.name] * 1e3} if backward else {}),
            "share": (timing.forward[layer.name] + timing.backward.get(layer.name, 0)) / total,
        }
        for layer in net.layers
    ]
    if json:
        output.print_json({"forward_ms": timing.whole * 1e3, "layers": rows})
        return
    formats = {"flops": ",", "forward_ms": ".3f", "backward_ms": ".3f", "share": ".1%"}
    headers = [f">{key.replace('_', ' ')}" if key in formats else key for key in rows[0]]
    output.print_table(
        headers,
        ([format(value, formats.get(key, "")) for key, value in row.items()] for row in rows),
    )
    output.result(
        f"\nforward: {sum(timing.forward.values()) * 1e3:.2f} ms layer by layer, "
        f"{timing.whole * 1e3:.2f} ms optimised"
    )
