"""Training a Caffe net: its data layers, its weighted losses and its test nets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from darkroast.caffe.definition import CaffeDefinition
from darkroast.data.batches import GivenBatches
from darkroast.data.dataset import Dataset
from darkroast.data.prefetch import Stream
from darkroast.engines.pytorch.runner import to_array
from darkroast.errors import Error, some
from darkroast.evaluation.scores import score_dataset, scores_of_passes, test_passes
from darkroast.files import PathLike
from darkroast.graph.core import Array, BoxListRange, Graph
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
        self.deployed: tuple[Session, Dataset] | None = None  # scored in place of the test nets
        self.keeps_every_blob = False
        self._box_capacity = 1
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
        lists = [name for name, x in session.graph.labels.items() if isinstance(x, BoxListRange)]
        feeds = {name: self._padded(x) if name in lists else x for name, x in inputs.items()}
        graph = session.graph_for({name: tuple(array.shape) for name, array in feeds.items()})
        return PassInput(graph, {graph.inputs[name]: array for name, array in feeds.items()})

    def _padded(self, rows: Array | Tensor) -> Tensor:
        """A batch's list of boxes in one of a few lengths, so that few graphs are built."""
        while self._box_capacity < rows.shape[-2]:
            self._box_capacity *= 2
        spare = self._box_capacity - rows.shape[-2]
        return F.pad(torch.as_tensor(rows), (0, 0, 0, spare), value=-1)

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

    def scored_session(self) -> Session:
        return self.deployed[0] if self.deployed else self.session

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
        if self.deployed:
            own = score_dataset(*self.deployed)
            return events.Tested(iteration, [own], [None], next(iter(own.values())))
        self.last_test_outputs = [{} for _ in self._tests]
        results = [
            scores_of_passes(net, self._test_passes(i)) for i, (net, _) in enumerate(self._tests)
        ]
        scores, losses, by_class = zip(*results) if results else ((), (), ())
        return events.Tested(iteration, scores, losses, by_class=by_class)

    def _test_passes(self, index: int) -> Iterator[tuple[dict[str, Array], float]]:
        for outputs, loss in test_passes(*self._tests[index]):
            self.last_test_outputs[index] = outputs
            yield outputs, loss
