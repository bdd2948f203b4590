"""Choosing an engine for a graph, and readying the graph for it."""

import importlib.util
from dataclasses import replace

from darkroast.engines import EngineOptions, Runner, native
from darkroast.errors import Error, one_of, require_torch
from darkroast.graph.core import TORCH_ONLY, Graph
from darkroast.graph.weights import Weights
from darkroast.passes.structure import drop_gradients

ENGINES = ("auto", "native", "onnxruntime", "openvino", "torch")
OPTIMIZATIONS = ("speed", "startup", "none")
# OpenVINO loses the state of some loops, and its region and NMS operators follow other rules.
# A graph that has one of them runs on ONNX Runtime.
_NOT_FOR_OPENVINO = ("Scan", "MaxRoiPool", "NonMaxSuppression")
_FLOPS_FOR_NATIVE = 100_000_000  # on a smaller graph, ONNX Runtime is as fast


def checked(options: EngineOptions) -> EngineOptions:
    """Refuse options that cannot work here, before any work is done."""
    one_of("engine", options.engine, ENGINES)
    one_of("optimize", options.optimize, OPTIMIZATIONS)
    if options.threads is not None and options.threads < 1:
        raise Error(f"threads is {options.threads}, but at least 1 is needed")
    if options.device != "cpu":
        one_of("device", options.device.partition(":")[0], ("cpu", "cuda"))
        if options.engine not in ("auto", "torch"):
            raise Error(
                f"the {options.engine} engine runs on the CPU, not on {options.device}",
                hint="leave the engine out, or choose torch",
            )
        options = replace(options, engine="torch")
    if options.engine == "torch":
        require_torch("the torch engine")
        from darkroast.engines.pytorch.devices import find_device

        find_device(options.device)
    if options.engine == "native" and (reason := native.unsupported_reason()):
        raise Error(f"the native engine cannot run here: {reason}", hint="leave the engine out")
    if options.engine == "openvino":
        from darkroast.engines.openvino import import_openvino

        import_openvino()
    return options


def prepare(graph: Graph, weights: Weights, options: EngineOptions, *, cache: bool) -> Runner:
    """Compile a graph. With `cache`, the optimised model is kept on disk for later processes."""
    graph = drop_gradients(graph)
    special = next((node for node in graph.all_nodes() if node.op in TORCH_ONLY), None)
    if special and options.engine != "torch":
        if options.engine != "auto":
            raise Error(
                f"{graph.describe(special)} runs only on the torch engine",
                hint="leave the engine out, or choose torch",
            )
        require_torch(graph.describe(special))
    if special or options.engine == "torch":
        from darkroast.engines.pytorch.runner import TorchRunner

        return TorchRunner(graph, weights, options)
    if suits_native(graph, options):
        from darkroast.engines.native.runner import compile_native

        if runner := compile_native(graph, weights, options, cached=cache):
            return runner
    if _suits_openvino(graph, options):
        from darkroast.engines.openvino import compile_openvino

        return compile_openvino(graph, weights, options)
    from darkroast.engines.onnxruntime import compile_onnxruntime

    return compile_onnxruntime(graph, weights, options, cached=cache)


def suits_native(graph: Graph, options: EngineOptions) -> bool:
    if options.engine != "auto" or options.calibration or options.optimize == "none":
        return options.engine == "native"
    work = sum(graph.flops(node) for node in graph.nodes if node.op == "Conv")
    return work >= _FLOPS_FOR_NATIVE and native.unsupported_reason() is None


def _suits_openvino(graph: Graph, options: EngineOptions) -> bool:
    ops = {node.op for node in graph.nodes}
    if options.engine != "auto" or options.calibration:
        return options.engine == "openvino" and ops.isdisjoint(_NOT_FOR_OPENVINO)
    # It fuses Mish into the convolution. On other nets it is no faster, and far slower to start.
    is_faster = "Softplus" in ops and options.optimize == "speed"
    return (
        is_faster
        and ops.isdisjoint(_NOT_FOR_OPENVINO)
        and importlib.util.find_spec("openvino") is not None
    )
