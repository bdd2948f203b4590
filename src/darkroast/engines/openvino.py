"""The OpenVINO engine."""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from darkroast.engines import EngineOptions, Runner
from darkroast.engines.cores import usable_cores
from darkroast.errors import require
from darkroast.graph.core import Array, Graph
from darkroast.graph.weights import Weights
from darkroast.passes.pipelines import for_openvino


def import_openvino() -> ModuleType:
    """OpenVINO reports on its users through a separate package, and does without it if it
    is absent.
    """
    modules: dict[str, Any] = sys.modules
    is_hidden = modules.setdefault("openvino_telemetry", None) is None
    try:
        return require("openvino", extra="openvino", purpose="the openvino engine")
    finally:
        if is_hidden:
            del modules["openvino_telemetry"]


def compile_openvino(graph: Graph, weights: Weights, options: EngineOptions) -> Runner:
    from darkroast.graph.serialise import to_onnx

    graph = for_openvino(graph, weights, options.optimize)
    return _Request(compile_model(to_onnx(graph).SerializeToString(), options.threads), graph)


def compile_model(model: bytes, threads: int | None) -> Any:
    core = import_openvino().Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # its default is bfloat16 where the CPU has it
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads or usable_cores(),
        "ENABLE_CPU_PINNING": False,
    }
    return core.compile_model(core.read_model(model), "CPU", settings)


class _Request:
    def __init__(self, compiled: Any, graph: Graph) -> None:
        self._request = compiled.create_infer_request()
        self._inputs, self._outputs = list(graph.inputs.values()), list(graph.outputs)

    def __call__(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        results = self._request.infer(
            [np.asarray(feeds[name]) for name in self._inputs], share_inputs=True
        )
        return dict(zip(self._outputs, results.values()))
