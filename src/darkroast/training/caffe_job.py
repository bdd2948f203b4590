"""Training a Caffe net: its data layers, its weighted losses and its test nets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from darkroast.caffe.definition import CaffeDefinition
from darkroast.data.batches import GivenBatches
from darkroast.data.prefetch import Stream
from darkroast.engines.pytorch.runner import to_array
from darkroast.errors import Error, some
from darkroast.evaluation.scores import mean_of_passes, test_passes
from darkroast.files import PathLike
from darkroast.graph.core import Array, Graph
from darkroast.network.session import Session
from darkroast.solver import events
from darkroast.solver.settings import Settings
from darkroast.training.job import Job, PassInput
from darkroast.training.step import Objective


class CaffeJob(Job):
    def __init__(
        self,
        session: Session,
        settings: Settings,
        tests: Sequence[tuple[Session, int]],
        data: Iterable[Any] | None,
        *,
        precision: str,
    ) -> None:
        super().__init__(session, max_iter=settings.max_iter, precision=precision)
        self.definition = cast(CaffeDefinition, session.definition)
        self._tests, self.test_sessions = tests, [test for test, _ in tests]
        self._given = None if data is None else Stream(GivenBatches(data), workers=0)
        self.held_inputs: dict[str, Any] = {}  # what a pycaffe script has put in the input blobs
        self.keeps_every_blob = False
        self.last_test_outputs: list[Mapping[str, Array]] = []
        self.pin_batches(session.streams)

    def streams(self) -> list[Stream[Any]]:
        own = [self._given] if self._given else self.session.streams
        return [*own, *(stream for test in self.test_sessions for stream in test.streams)]

    def next_batch(self) -> PassInput:
        session = self.session
        if self._given:
            batch = next(self._given)
            inputs = session.inputs_from(
                batch if isinstance(batch, Mapping) else dict(zip(session.graph.inputs, batch))
            )
        else:
            inputs = self.held_inputs | session.inputs_from(None)
        if absent := [name for name in session.graph.inputs if name not in inputs]:
            raise Error(
                f"nothing feeds the input {some(absent)}",
                where=session.definition.path,
                hint="use a data layer, or give the solver batches as data=",
            )
        graph = session.graph_for({name: tuple(array.shape) for name, array in inputs.items()})
        return PassInput(graph, {graph.inputs[name]: array for name, array in inputs.items()})

    def values_needed(self, graph: Graph) -> list[str]:
        return [
            *graph.losses,
            *(graph.named_values() if self.keeps_every_blob else graph.outputs).values(),
        ]

    def objective(self, graph: Graph, values: Mapping[str, Tensor]) -> Objective:
        if not graph.losses:
            raise Error(
                "has no loss to train",
                where=self.session.definition.path,
                hint="add a loss layer or a loss_weight",
            )
        loss = torch.stack(
            [values[value].float().sum() * weight for value, weight in graph.losses.items()]
        ).sum()
        return Objective(loss, [(loss, torch.ones_like(loss))])

    def snapshot_suffix(self, hdf5: bool) -> str:
        return ".caffemodel.h5" if hdf5 else ".caffemodel"

    def write_weights(self, path: PathLike, diffs: Mapping[str, Array] | None = None) -> None:
        self.definition.write_weights(path, self.session.graph, self.session.weights, diffs=diffs)

    def smaller_passes(self) -> str:
        return "halve the data layer's batch_size and double the solver's iter_size"

    def last_outputs(self) -> Mapping[str, Any]:
        return {
            name: array
            for name, array in sorted(self.last_blobs().items())
            if name in self.session.graph.outputs
        }

    def last_blobs(self) -> dict[str, Array]:
        """Those that the last pass kept."""
        named = self._batches[-1].graph.named_values() if self._batches else {}
        return {
            name: to_array(self._values[v].float())
            for name, v in named.items()
            if v in self._values
        }

    def test(self, iteration: int) -> events.Tested:
        self.last_test_outputs = [{} for _ in self._tests]
        results = [mean_of_passes(self._test_passes(index)) for index in range(len(self._tests))]
        return events.Tested(
            iteration, [scores for scores, _ in results], [loss for _, loss in results]
        )

    def _test_passes(self, index: int) -> Iterator[tuple[dict[str, Array], float]]:
        for outputs, loss in test_passes(*self._tests[index]):
            self.last_test_outputs[index] = outputs
            yield outputs, loss
