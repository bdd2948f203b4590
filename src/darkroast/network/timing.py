"""Where a network spends its time."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import median

import numpy as np

from darkroast.errors import Error, require_torch
from darkroast.graph.core import Array, Graph, Layer
from darkroast.network.session import Session
from darkroast.network.stepping import run_layer, step_through
from darkroast.passes.structure import select


@dataclass(frozen=True)
class Timing:
    """Median seconds. Layers are timed alone, so they add up to more than the optimised whole."""

    whole: float
    forward: Mapping[str, float]
    backward: Mapping[str, float]


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    work()
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        durations.append(time.perf_counter() - start)
    return median(durations)


def time_layers(session: Session, repeats: int, *, backward: bool) -> Timing:
    if repeats < 1:
        raise Error(f"{repeats} repeats were asked for, but at least 1 is needed")
    if backward:
        require_torch("timing the backward pass")
    graph, random = session.graph, np.random.default_rng(0)
    feeds = {
        value: random.random(graph.shape(value), np.float32) for value in graph.inputs.values()
    }
    forwards, backwards = {}, {}
    for index, values in step_through(session, graph, feeds):
        layer = graph.layers[index]
        forwards[layer.name] = median_seconds(
            partial(run_layer, session, graph, layer, values), repeats
        )
        if backward:
            backwards[layer.name] = _backward_seconds(session, graph, layer, values, repeats)
    whole = median_seconds(partial(session.run, graph, graph.outputs.values(), feeds), repeats)
    return Timing(whole, forwards, backwards)


def _backward_seconds(
    session: Session, graph: Graph, layer: Layer, values: Mapping[str, Array], repeats: int
) -> float:
    import torch

    from darkroast.engines.pytorch.devices import find_device
    from darkroast.engines.pytorch.interpreter import Interpreter
    from darkroast.passes.pipelines import for_training

    if not layer.inputs:
        return 0.0
    device = find_device(session.options.device)
    part = for_training(
        select(graph, [port.value for port in layer.outputs], [port.value for port in layer.inputs])
    )
    arrays = {
        **session.states_for(graph),
        **values,
        **{key: session.weights[key] for key in part.params},
    }
    leaves = {
        name: torch.tensor(arrays[name], device=device, requires_grad=True)
        for name in (*part.inputs, *part.params)
    }
    roots = [y for y in Interpreter(part, device)(leaves).values() if y.requires_grad]
    seeds = [torch.ones_like(y) for y in roots]

    def run() -> None:
        torch.autograd.grad(
            roots, list(leaves.values()), seeds, retain_graph=True, allow_unused=True
        )
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    return median_seconds(run, repeats) if roots else 0.0
