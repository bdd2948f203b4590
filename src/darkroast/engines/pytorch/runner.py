"""Running a graph on PyTorch, over the same weights that a solver trains."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from darkroast.engines import EngineOptions
from darkroast.engines.pytorch.devices import find_device, use_threads
from darkroast.engines.pytorch.interpreter import Interpreter
from darkroast.engines.pytorch.precision import computing
from darkroast.graph.core import Array, Graph
from darkroast.graph.weights import Weights
from darkroast.passes.pipelines import for_training


class Tensors:
    """A network's weights as tensors on one device: the `Mirror` of its `Weights`."""

    def __init__(self, weights: Weights, device: torch.device) -> None:
        self.weights, self.device = weights, device
        self._tensors: dict[str, Tensor] = {}

    @classmethod
    def of(cls, weights: Weights, device: torch.device) -> "Tensors":
        if weights.mirror is None:
            weights.mirror = cls(weights, device)
        assert isinstance(weights.mirror, cls) and weights.mirror.device == device
        return weights.mirror

    def take(self, keys: Iterable[str]) -> dict[str, Tensor]:
        keys = list(keys)
        for key in keys:
            if key not in self._tensors:
                self._tensors[key] = torch.tensor(self.weights[key], device=self.device)
                self.weights.release([key])
        return {key: self._tensors[key] for key in keys}

    def pull(self, key: str) -> Array | None:
        return to_array(self._tensors[key]) if key in self._tensors else None

    def push(self, key: str, array: Array) -> bool:
        if key in self._tensors:
            self._tensors[key].data.copy_(to_tensor(array, self.device))
        return key in self._tensors


def to_array(tensor: Tensor) -> Array:
    """On the CPU the result may share the tensor's memory."""
    return tensor.detach().cpu().contiguous().numpy()


def to_tensor(data: Array | Tensor, device: torch.device) -> Tensor:
    if not isinstance(data, Tensor):
        if min(data.strides, default=0) < 0:  # NumPy calls a reversed axis of one contiguous
            data = data.copy()
        data = torch.from_numpy(np.require(data, requirements=["W", "C"]))
    return data.to(device, non_blocking=True)


def changes_weights(graph: Graph) -> bool:
    return any(node.op == "TrainingBatchNorm" for node in graph.all_nodes())


class TorchRunner:
    """It reads the live tensors, so unlike a compiled model it never goes stale."""

    def __init__(self, graph: Graph, weights: Weights, options: EngineOptions) -> None:
        use_threads(options.threads)
        self._precision = options.precision
        self._device = find_device(options.device)
        self._interpreter = Interpreter(
            graph if options.optimize == "none" else for_training(graph), self._device
        )
        self._params = Tensors.of(weights, self._device).take(graph.params)
        self._changed = weights if changes_weights(graph) else None

    def on_device(self, feeds: Mapping[str, Array | Tensor]) -> dict[str, Tensor]:
        inputs = {
            name: to_tensor(feeds[name], self._device) for name in self._interpreter.graph.inputs
        }
        with torch.no_grad(), computing(self._device, self._precision):
            results = self._interpreter({**self._params, **inputs})
        if self._changed:
            self._changed.touch()
        return results

    def __call__(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        # A copy, as an output may be a view of an input or of a parameter.
        return {name: to_array(y).copy() for name, y in self.on_device(feeds).items()}
