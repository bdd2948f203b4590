"""What training a Darknet net and a Caffe net have in common: passes over batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from darkroast.data.prefetch import Stream
from darkroast.engines.pytorch.devices import find_device
from darkroast.engines.pytorch.interpreter import Interpreter
from darkroast.engines.pytorch.precision import computing
from darkroast.engines.pytorch.runner import Tensors, to_array, to_tensor
from darkroast.engines.pytorch.training_ops import seeded
from darkroast.graph.core import PROGRESS, Array, Graph, Layer
from darkroast.network.session import Session
from darkroast.passes.pipelines import for_training
from darkroast.passes.structure import select
from darkroast.solver import events
from darkroast.solver.parameters import Parameters


@dataclass(frozen=True)
class Batch:
    graph: Graph
    feeds: Mapping[str, Any]  # by value name
    truth: Any = None


@dataclass(frozen=True)
class Objective:
    """A pass's loss, and where its backward pass starts: values, each with its gradient."""

    loss: Tensor
    roots: Sequence[tuple[Tensor, Tensor]]


class Job(ABC):
    def __init__(self, session: Session, *, max_iter: int, mixed_precision: bool) -> None:
        self.session, self.device = session, find_device(session.options.device)
        self.tensors = Tensors.of(session.weights, self.device).take(session.graph.params)
        self.parameters = Parameters(session.graph.params, self.tensors)
        self.test_sessions: list[Session] = []
        self._max_iter, self._mixed_precision = max_iter, mixed_precision
        self._interpreters = lru_cache(32)(self._compile)
        self._batches: list[Batch] = []  # of the current iteration
        self._values: dict[str, Tensor] = {}  # of the last pass
        self._iteration = 0

    @abstractmethod
    def streams(self) -> list[Stream[Any]]:
        """Every stream whose position an exact resume restores."""

    @abstractmethod
    def next_batch(self) -> Batch: ...

    @abstractmethod
    def values_needed(self, graph: Graph) -> Iterable[str]: ...

    @abstractmethod
    def objective(self, batch: Batch, values: Mapping[str, Tensor]) -> Objective: ...

    @abstractmethod
    def test(self, iteration: int) -> events.Tested: ...

    @abstractmethod
    def write_snapshot_weights(
        self, stem: str, hdf5: bool, diffs: Mapping[str, Array] | None
    ) -> str:
        """Write the weights of a solver file's snapshot, and return their path."""

    def reseed(self, seed: int) -> None:
        for stream in self.streams():
            stream.discard()
        for session in (self.session, *self.test_sessions):
            session.reseed(replace(session.shard, seed=seed))

    def pin_batches(self, streams: Iterable[Stream[Any]]) -> None:
        """Have the loader's threads page-lock what goes to a GPU, so that it copies in the
        background.
        """
        for stream in streams if self.device.type == "cuda" else ():
            stream.finish = _pinned

    def run_pass(self, iteration: int, index: int, *, backward: bool, observe: bool) -> Tensor:
        if not index:
            self._batches, self._iteration = [], iteration
        self._batches.append(self.next_batch())
        for key in self.parameters.learning(iteration + 1):
            self.tensors[key].requires_grad_().grad = self.parameters.gradients[key]
        with (
            torch.set_grad_enabled(backward),
            computing(self.device, self.session.options.precision),
        ):
            values = self._forward(index, observe)
            objective = self.objective(self._batches[-1], values)
            if roots := [
                (value, gradient) for value, gradient in objective.roots if value.requires_grad
            ]:
                torch.autograd.backward(
                    [value for value, _ in roots], [g.to(v.dtype) for v, g in roots]
                )
        self._values = (
            values if observe else {name: value.detach() for name, value in values.items()}
        )
        self.session.weights.touch()
        return objective.loss.detach()

    def _forward(self, index: int, observe: bool) -> dict[str, Tensor]:
        batch, shard = self._batches[index], self.session.shard
        graph = batch.graph
        interpreter = self._interpreters(graph, observe)
        feeds = {**self.session.states_for(graph), **batch.feeds}
        if PROGRESS in graph.constants:
            feeds[PROGRESS] = np.array((self._iteration + 1) / max(self._max_iter, 1), np.float32)
        with (
            seeded(self.device, shard.seed, shard.rank, self._iteration, index),
            torch.autocast(self.device.type, torch.bfloat16, enabled=self._mixed_precision),
        ):
            values = interpreter(
                {**self.tensors, **{name: to_tensor(x, self.device) for name, x in feeds.items()}}
            )
        self.session.states |= {
            state.initial: to_array(values[state.final].float()) for state in graph.states
        }
        for value in values.values() if observe else ():
            if value.requires_grad:
                value.retain_grad()
        return values

    def _compile(self, graph: Graph, observe: bool) -> Interpreter:
        wanted = [*self.values_needed(graph), *(state.final for state in graph.states)]
        if observe:
            return Interpreter(
                select(
                    graph, [*wanted, *(p.value for layer in graph.layers for p in layer.outputs)]
                ),
                self.device,
            )
        return Interpreter(
            for_training(
                select(graph, wanted),
                winograd=self.device.type == "cpu" and not self._mixed_precision,
            ),
            self.device,
        )

    def last_outputs(self) -> Mapping[str, Any]:
        return {}

    def after_update(self, iteration: int) -> None:
        self.session.weights.touch()

    def magnitudes(self) -> list[events.Magnitude]:
        def magnitude(layer: Layer, what: str, tensor: Tensor) -> events.Magnitude:
            gradient = tensor.grad if tensor.requires_grad else None
            diff = None if gradient is None else gradient.abs().mean().item()
            return events.Magnitude(layer.name, what, tensor.abs().mean().item(), diff)

        found = []
        for layer in self._batches[-1].graph.layers:
            found += [
                magnitude(layer, f"top blob {port.name}", self._values[port.value])
                for port in layer.outputs
            ]
            found += [
                magnitude(layer, f"param blob {i}", self.tensors[key])
                for i, key in enumerate(layer.params)
            ]
        return found

    def first_not_finite(self) -> str:
        """Run the iteration's batches again, this time looking at every layer."""

        def named(layer: Layer) -> str:
            return f"layer {layer.name} ({layer.type}, {layer.place})"

        for index, batch in enumerate(self._batches):
            for name, value in batch.graph.inputs.items():
                if value in batch.feeds and not _is_finite(torch.as_tensor(batch.feeds[value])):
                    return f"the input {name} is not finite"
            with torch.no_grad():
                values = self._forward(index, observe=True)
            for layer in batch.graph.layers:
                if not all(_is_finite(values[port.value]) for port in layer.outputs):
                    return f"the output of {named(layer)} is not finite"
        layers = self._batches[-1].graph.layers
        for layer in reversed(layers):
            if not all(_is_finite(self.tensors[key].grad) for key in layer.params):
                return f"the gradient of {named(layer)} is not finite"
        return f"the loss of {named(layers[-1])} is not finite"


def _is_finite(tensor: Tensor | None) -> bool:
    return tensor is None or bool(tensor.isfinite().all())


def _pinned(batch: Any) -> Any:
    if isinstance(batch, dict):
        return {name: _pinned(array) for name, array in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map(_pinned, batch))
    return torch.from_numpy(np.ascontiguousarray(batch)).pin_memory()
