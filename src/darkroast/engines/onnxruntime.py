"""The ONNX Runtime engine."""

import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from darkroast.engines import EngineOptions, Runner
from darkroast.engines.cores import default_threads
from darkroast.errors import Error
from darkroast.graph.core import Array, Graph
from darkroast.graph.weights import Weights
from darkroast.passes.activations import cheapen_mish
from darkroast.passes.folding import fold_affine, fold_constants
from darkroast.passes.structure import bind, distinct_outputs, drop_identities

_INLINE_BYTES = 1024


def import_onnxruntime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    module: ModuleType = onnxruntime
    return module


def session_options(threads: int | None) -> Any:
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads = threads or default_threads()
    options.log_severity_level = 4
    return options


def open_session(model: bytes | str, options: Any) -> Any:
    return import_onnxruntime().InferenceSession(model, options, ["CPUExecutionProvider"])


def optimise(graph: Graph, options: EngineOptions) -> Graph:
    if options.optimize != "none":
        graph = cheapen_mish(fold_affine(fold_constants(drop_identities(graph))))
    return distinct_outputs(graph)


def compile_onnxruntime(
    graph: Graph, weights: Weights, options: EngineOptions, *, cache: bool
) -> Runner:
    from darkroast.graph.serialise import to_onnx

    runtime = import_onnxruntime()
    graph = optimise(bind(graph, weights), options)
    settings = session_options(options.threads)
    # Large arrays go to the runtime directly: protobuf would copy them twice, and stops at 2 GB.
    large = {
        k: v for k, v in graph.constants.items() if v.nbytes > _INLINE_BYTES and v.dtype.kind == "f"
    }
    values = [runtime.OrtValue.ortvalue_from_numpy(array) for array in large.values()]
    if large:
        settings.add_external_initializers(list(large), values)
    model = to_onnx(graph, external=dict.fromkeys(large, 0))
    return SessionRunner(open_session(model.SerializeToString(), settings), graph, values)


class SessionRunner:
    def __init__(self, session: Any, graph: Graph, borrowed: object = None) -> None:
        self._session = session
        self._borrowed = borrowed  # memory that the session may point into
        self._inputs = [entry.name for entry in session.get_inputs()]
        self._outputs = list(graph.outputs)

    def __call__(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        try:
            results = self._session.run(None, {name: feeds[name] for name in self._inputs})
        except Exception as error:
            if not type(error).__module__.startswith("onnxruntime"):
                raise
            raise Error(
                f"the network cannot run on this input: {error}",
                hint="check the range of any labels or indices among the inputs",
            ) from error
        return dict(zip(self._outputs, results))
