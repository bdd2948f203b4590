"""Quantisation-aware training: the 8-bit net learns to give what the float32 one does.

That needs no labels and no loss of the net's own, so it serves any format and any task.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from darkroast.data.prefetch import Stream
from darkroast.data.samples import Sample
from darkroast.engines import EngineOptions
from darkroast.engines.pytorch.devices import find_device, use_threads
from darkroast.finetuning.budget import Budget, Pace, PacedSchedule, Progress, Watch
from darkroast.graph.core import Array, Graph
from darkroast.graph.weights import Weights
from darkroast.images.reading import read_picture
from darkroast.losses.imitation import imitation
from darkroast.network import pictures
from darkroast.network.calibration import Calibrator, feeds_of
from darkroast.network.int8 import with_table
from darkroast.network.session import Session
from darkroast.passes.rounded_training import with_rounding
from darkroast.passes.structure import select
from darkroast.shrinking.judging import ends
from darkroast.solver import events
from darkroast.solver.loop import Loop
from darkroast.solver.optimiser import Optimiser
from darkroast.solver.ranks import Ranks
from darkroast.solver.schedules import Schedule
from darkroast.solver.settings import Settings
from darkroast.training.job import Job, PassInput
from darkroast.training.step import Objective

_BATCH, _WARMUP = 4, 10
_RATE = 5e-5  # of a typical weight: the net is to move by less than its rounding does
_LEAST_CROP = 0.7  # of a side
_CLOSING_SHARE = 0.5  # of the time before training, which scoring will take again after it


def train_rounded(
    narrow: Session, samples: Sequence[Sample], budget: Budget, began: float, watch: Watch
) -> tuple[Session, int]:
    """The same 8-bit net with other weights, and the iterations that they took."""
    use_threads(narrow.options.threads)
    job = _RoundedJob(narrow, samples)
    keys = [key for key, param in narrow.graph.params.items() if param.role == "weights"]
    typical = np.median([np.sqrt(np.square(narrow.weights[key]).mean()) for key in keys])
    schedule = Schedule("poly", _RATE * float(typical), warmup=_WARMUP, first=1)
    pace = Pace(budget, Progress(), began)
    pace.reserve = _CLOSING_SHARE * pace.seconds()
    paced = PacedSchedule(current=lambda: pace.fitted(schedule))
    settings = Settings("Adam", paced, sys.maxsize, momentum=0.9, average_loss=20)
    loop = Loop(settings, job, Optimiser("Adam", job.parameters), _NoSnapshots(), Ranks(job.device))
    with watch(0, pace) as watcher:
        loop.listeners.append(watcher)
        while not pace.is_last and budget.iterations != 0:
            pace.begin(loop.iteration)
            loop.step(1)
    trained = Session(narrow.definition, _copy(job.session), narrow.options)
    trained.pictures = narrow.pictures
    return trained, loop.iteration


def _copy(session: Session) -> Weights:
    weights = Weights(session.weights.seed)
    weights.declare(session.graph.params)
    weights.update({key: session.weights[key].copy() for key in session.graph.params})
    return weights


class _NoSnapshots:
    def is_due(self, iteration: int, settings: Settings) -> bool:
        return False

    def write(self, iteration: int, settings: Settings) -> Sequence[str]:
        return []

    def restore(self, path: str, settings: Settings) -> tuple[int, Settings]:
        return 0, settings


class _RoundedJob(Job):
    def __init__(self, narrow: Session, samples: Sequence[Sample]) -> None:
        table, device = narrow.options.int8, narrow.options.device
        assert table
        options = EngineOptions("torch", str(find_device(device)), narrow.options.threads)
        super().__init__(
            Session(narrow.definition, _copy(narrow), options), max_iter=1, precision="float32"
        )
        self._teacher, self._samples = with_table(narrow, None), samples
        name, shape = pictures.picture_input(narrow)
        rows = _BATCH if len(narrow.definition.input_shapes) == 1 or narrow.data_tops else shape[0]
        self._whole = whole = narrow.graph_for({name: (rows, *shape[1:])})
        self._input, self._ends = whole.inputs[name], ends(narrow, whole)
        self._heads = {head.source: head for head in whole.heads}
        nodes = [node for name, node in Calibrator(narrow).products.items() if name in table.layers]
        self._graph = with_rounding(select(whole, self._ends), table, nodes)
        self._stream = Stream(self._pictures)

    def _pictures(self, index: int) -> dict[str, Array]:
        """Crops and mirror images, so that few pictures go further."""
        random, crops = np.random.default_rng(index), []
        rows, channels, _, _ = self._whole.shape(self._input)
        for number in random.integers(len(self._samples), size=rows):
            pixels = read_picture(self._samples[number].picture, channels)
            kept = np.ceil(random.uniform(_LEAST_CROP, 1, 2) * pixels.shape[:2]).astype(int)
            top, left = random.integers(pixels.shape[:2] - kept + 1)
            crop = pixels[top : top + kept[0], left : left + kept[1]]
            crops.append(np.ascontiguousarray(crop[:, :: random.choice([1, -1])]))
        each = list(feeds_of(self._teacher, self._whole, crops))
        return each[0] | {self._input: np.stack([feeds[self._input][0] for feeds in each])}

    def streams(self) -> list[Stream[Any]]:
        return [self._stream]

    def next_batch(self) -> PassInput:
        feeds = next(self._stream)
        taught = self._teacher.run(self._whole, self._ends, feeds)
        return PassInput(self._graph, feeds | {f"taught {x}": taught[x] for x in self._ends})

    def values_needed(self, graph: Graph) -> list[str]:
        return list(graph.outputs.values())

    def objective(self, graph: Graph, values: Mapping[str, Tensor]) -> Objective:
        roots, costs = [], []
        for end, value in graph.outputs.items():
            own = values[value]
            gradient, cost = imitation(self._heads.get(end), own, values[f"taught {end}"])
            roots.append((own, gradient / len(own)))
            costs.append(cost / len(own))
        return Objective(torch.stack(costs).sum(), roots)

    def test(self, iteration: int) -> events.Tested:
        return events.Tested(iteration, [], [])

    def snapshot_suffix(self, hdf5: bool) -> str:
        return self.session.definition.weights_suffixes[0]

    def smaller_passes(self) -> str:
        return "give a smaller --input-shape, or leave the training out"
