"""The ONNX Runtime engine."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from darkroast.engines import EngineOptions, Runner, cache
from darkroast.engines.cores import default_threads
from darkroast.errors import Error
from darkroast.graph.core import Array, Graph
from darkroast.graph.weights import Weights
from darkroast.passes.pipelines import for_onnxruntime
from darkroast.passes.structure import bind

_INLINE_BYTES = 1024
_MODEL = "model.onnx"


def import_onnxruntime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    module: ModuleType = onnxruntime
    return module


def session_options(options: EngineOptions) -> Any:
    settings = import_onnxruntime().SessionOptions()
    settings.intra_op_num_threads = options.threads or default_threads()
    settings.log_severity_level = 4
    if options.takes_turns:
        settings.add_session_config_entry("session.force_spinning_stop", "1")
    return settings


def open_session(model: bytes | str, options: Any) -> Any:
    return import_onnxruntime().InferenceSession(model, options, ["CPUExecutionProvider"])


def compile_onnxruntime(
    graph: Graph, weights: Weights, options: EngineOptions, *, cached: bool
) -> Runner:
    if options.calibration:
        return _quantised(graph, weights, options)
    if not cached or cache.folder() is None:
        return _compile(graph, weights, options)
    key = cache.key_of(bind(graph, weights), options.optimize, import_onnxruntime().__version__)
    if entry := cache.find(key):
        settings = session_options(options)
        settings.graph_optimization_level = (
            import_onnxruntime().GraphOptimizationLevel.ORT_DISABLE_ALL
        )
        with suppress(Exception):  # another process may have just evicted it
            return SessionRunner(open_session(str(entry / _MODEL), settings), graph)
    runners = []

    def write(folder: Path) -> None:
        try:
            runners.append(_compile(graph, weights, options, folder))
        except Exception as error:  # such as a full disk; anything else comes again below
            raise OSError from error

    cache.store(key, write)
    return runners[0] if runners else _compile(graph, weights, options)


def _compile(
    graph: Graph, weights: Weights, options: EngineOptions, keep_in: Path | None = None
) -> Runner:
    from darkroast.graph.serialise import to_onnx

    graph, settings = for_onnxruntime(graph, weights, options.optimize), session_options(options)
    # Large arrays go to the runtime directly: protobuf would copy them twice, and stops at 2 GB.
    large = {
        k: v for k, v in graph.constants.items() if v.nbytes > _INLINE_BYTES and v.dtype.kind == "f"
    }
    values = [import_onnxruntime().OrtValue.ortvalue_from_numpy(array) for array in large.values()]
    if large:
        settings.add_external_initializers(list(large), values)
    if keep_in:
        settings.optimized_model_filepath = str(keep_in / _MODEL)
        settings.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights.bin"
        )
    return SessionRunner(
        open_session(to_onnx(graph, external=large).SerializeToString(), settings), graph
    )


def _quantised(graph: Graph, weights: Weights, options: EngineOptions) -> Runner:
    from darkroast.engines.quantising import quantise
    from darkroast.graph.serialise import to_onnx

    assert options.calibration
    graph = for_onnxruntime(graph, weights, "startup")
    model = quantise(to_onnx(graph), options.calibration(graph))
    return SessionRunner(open_session(model.SerializeToString(), session_options(options)), graph)


class SessionRunner:
    def __init__(self, session: Any, graph: Graph) -> None:
        self._session = session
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
