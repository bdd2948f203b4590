"""Fine-tuning a Caffe SSD or classifier: the recipe as a training net and a solver."""

from typing import Any

import numpy as np

from darkroast import files
from darkroast.caffe.definition import CaffeDefinition, NetState, NetText
from darkroast.caffe.text import net_text
from darkroast.data.dataset import Dataset, with_background
from darkroast.engines import EngineOptions
from darkroast.errors import Error, warn
from darkroast.finetuning.budget import Budget
from darkroast.finetuning.caffe_nets import Deploy
from darkroast.finetuning.folder import RunFiles
from darkroast.finetuning.recipe import NEW_ROW_SCALE, WARMUP, Task
from darkroast.graph.weights import Weights
from darkroast.network import pictures
from darkroast.network.loading import load
from darkroast.network.network import session_of
from darkroast.network.session import Session
from darkroast.solver.schedules import Schedule
from darkroast.training.request import Request

_SOLVER = """\
# darkroast finetune: {summary}; {budget}
train_net: "train.prototxt"
type: "Adam"
base_lr: {rate:g}
momentum: 0.9
momentum2: 0.99
lr_policy: "poly"
power: 1
warmup_iter: {warmup}
max_iter: {iterations}
iter_size: {passes}
average_loss: 20
snapshot_prefix: "model"
"""


class CaffeStock:
    suffixes = ".prototxt", ".caffemodel"

    def __init__(
        self, path: str, weights: files.PathLike, partial: bool, preparation: dict[str, Any]
    ) -> None:
        """`preparation` has `load`'s options for pictures."""
        self.session = session_of(load(path, weights, partial=partial, seed=0, **preparation))
        definition = self.session.definition
        assert isinstance(definition, CaffeDefinition)
        pictures.picture_input(self.session)
        self._deploy, self.has_head = Deploy(definition), True
        if self.session.preparation.mean is None and self.session.preparation.scale == 1:
            warn(
                "does not say how pictures are prepared, so they are BGR from 0 to 255",
                where=path,
                hint="pass the --mean and --scale that the model was trained with",
            )

    def numbered(self, dataset: Dataset) -> Dataset:
        return with_background(dataset) if dataset.is_detection else dataset

    def prepare(self, task: Task, budget: Budget, folder: RunFiles) -> str:
        stock, deploy = self.session, self._deploy
        _, (_, channels, height, width) = pictures.picture_input(stock)
        width, height = task.choices.size or (width, height)
        known = [0, *task.known] if task.dataset.is_detection else list(task.known)
        deploy.change_classes(before := pictures.class_count(stock), len(known))
        deploy.take_pictures((channels, height, width), stock.preparation)
        text = net_text(deploy.net)
        start = Session(
            CaffeDefinition(NetText.parse(text, stock.definition.path), NetState()),
            Weights(task.seed),
            EngineOptions(),
        )
        self._move_weights(start, known, before, task.seed)
        iterations = budget.expected_iterations(task.seconds_per_iteration(start.graph))
        rate, passes = (
            task.rate(stock, list(stock.graph.params), iterations),
            task.passes(start.graph),
        )
        parts = [f"{width}x{height}", f"batch {task.batch}", f"Adam from {rate:g} down to 0"]
        summary = ", ".join([*parts, *["no mirroring"] * (not task.flips), f"seed {task.seed}"])
        solver = _SOLVER.format(
            summary=summary,
            budget=budget,
            rate=rate,
            warmup=WARMUP,
            iterations=iterations,
            passes=passes,
        )
        files.write_text(folder.definition, text)
        files.write_text(
            folder.checkpoints / "train.prototxt",
            net_text(deploy.training_net(task, task.batch // passes)),
        )
        files.write_text(folder.checkpoints / "solver.prototxt", solver)
        start.definition.write_weights(folder.start, start.graph, start.weights)
        return summary

    def _move_weights(
        self, target: Session, known: list[int | None], before: int, seed: int
    ) -> None:
        """A class that the model knows keeps its rows. A new one starts out saying little."""
        stock, heads = self.session, {layer.name: layer for layer in self._deploy.class_layers}
        random = np.random.default_rng(seed)
        for old, layer in zip(stock.graph.layers, target.graph.layers):
            for source, key in zip(old.params, layer.params):
                array, shape = stock.weights[source], target.graph.params[key].shape
                if layer.name in heads:
                    is_turned = heads[layer.name].inner_product_param.transpose
                    rows = (array.T if is_turned else array).reshape(
                        -1, before, array.size // (array.shape[-1] if is_turned else len(array))
                    )
                    spread = NEW_ROW_SCALE * rows.std() * (array.ndim > 1)
                    fresh = random.normal(0, spread, (len(rows), len(known), rows.shape[2]))
                    for at, label in enumerate(known):
                        fresh[:, at] = fresh[:, at] if label is None else rows[:, label]
                    array = fresh.reshape(-1, rows.shape[2])
                    array = array.T if is_turned else array
                if array.size != np.prod(shape):
                    raise Error(
                        f"layer {layer.name} has weights that fit only the net's own size and "
                        "classes",
                        where=stock.definition.path,
                        hint="leave --size out",
                    )
                target.weights[key] = array.copy()

    def request(self, folder: RunFiles) -> Request:
        return Request(
            folder.checkpoints / "solver.prototxt",
            weights=[folder.start],
            deployed=folder.definition,
        )

    def finish(self, trained: Session, schedule: Schedule, folder: RunFiles) -> None:
        trained.definition.write_weights(folder.weights, trained.graph, trained.weights)
