"""The ONNX Runtime engine."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from threading import RLock
from types import ModuleType
from typing import Any

from darkroast.engines import EngineOptions, Runner, cache
from darkroast.engines.cores import default_threads
from darkroast.engines.forks import PerProcess
from darkroast.engines.providers import PROVIDERS, providers_for
from darkroast.errors import Error
from darkroast.graph.core import Array, Graph
from darkroast.graph.weights import Weights
from darkroast.passes.pipelines import for_onnxruntime, for_provider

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
    # Without VNNI, the quicker 8-bit products overflow.
    settings.add_session_config_entry("session.x64quantprecision", "1")
    if options.takes_turns:
        settings.add_session_config_entry("session.force_spinning_stop", "1")
    return settings


def open_session(model: bytes | str, options: Any) -> Any:
    return import_onnxruntime().InferenceSession(model, options, ["CPUExecutionProvider"])


def check_provider(options: EngineOptions) -> None:
    providers_for(options.device, options.precision)
    provider = PROVIDERS[options.device.partition(":")[0]]
    if provider.name not in import_onnxruntime().get_available_providers():
        raise Error(
            f"device {options.device} was asked for, but this ONNX Runtime has no {provider.name}",
            hint=f"it comes with {provider.package}, which replaces the build that is installed",
        )


def compile_onnxruntime(
    graph: Graph, weights: Weights, options: EngineOptions, *, cached: bool
) -> Runner:
    start: Callable[[], Any]
    if options.device != "cpu":
        start = partial(_open_on_provider, graph, weights, options)
    else:
        is_cached = cached and cache.folder() is not None
        start = partial(_open_cached if is_cached else _open, graph, weights, options)
    return SessionRunner(start, graph, one_at_a_time=options.device.startswith("directml"))


def _open_cached(graph: Graph, weights: Weights, options: EngineOptions) -> Any:
    runtime = import_onnxruntime()
    key = cache.key_of(graph, weights, options.optimize, runtime.__version__)
    if entry := cache.find(key):
        settings = session_options(options)
        settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        with suppress(Exception):  # another process may have just evicted it
            return open_session(str(entry / _MODEL), settings)
    sessions = []

    def write(folder: Path) -> None:
        try:
            sessions.append(_open(graph, weights, options, folder))
        except Exception as error:  # such as a full disk; anything else comes again below
            raise OSError from error

    cache.store(key, write)
    return sessions[0] if sessions else _open(graph, weights, options)


def _open(
    graph: Graph, weights: Weights, options: EngineOptions, keep_in: Path | None = None
) -> Any:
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
    return open_session(to_onnx(graph, external=large).SerializeToString(), settings)


def _open_on_provider(graph: Graph, weights: Weights, options: EngineOptions) -> Any:
    from darkroast.graph.serialise import to_onnx

    model = to_onnx(for_provider(graph, weights, options.optimize, options.precision))
    providers, settings = providers_for(options.device, options.precision), session_options(options)
    settings.enable_mem_pattern = not options.device.startswith("directml")  # which forbids it
    session = import_onnxruntime().InferenceSession(model.SerializeToString(), settings, providers)
    # Left to itself, the runtime moves to the CPU when a provider fails, at the start or later.
    session.disable_fallback()
    if (wanted := providers[0][0]) not in session.get_providers():
        raise Error(
            f"ONNX Runtime could not start its {wanted} on {options.device}",
            hint="check the driver, and that the libraries which it needs are installed",
        )
    return session


class SessionRunner:
    def __init__(self, start: Callable[[], Any], graph: Graph, *, one_at_a_time: bool) -> None:
        self._session = PerProcess(start)
        self._turn: PerProcess[Any] = PerProcess(RLock if one_at_a_time else nullcontext)
        self._inputs = [entry.name for entry in self._session().get_inputs()]
        self._outputs = list(graph.outputs)

    def __call__(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        try:
            with self._turn():
                results = self._session().run(None, {name: feeds[name] for name in self._inputs})
        except Exception as error:
            if not type(error).__module__.startswith("onnxruntime"):
                raise
            raise Error(
                f"the network cannot run on this input: {error}",
                hint="check the range of any labels or indices among the inputs",
            ) from error
        return dict(zip(self._outputs, results))
