"""The model to start from: what fine-tuning needs of any format."""

import os
from pathlib import Path
from typing import Any, Protocol

from darkroast import files, zoo
from darkroast.darknet.definition import looks_like_cfg
from darkroast.data.dataset import Dataset
from darkroast.data.names import checked_names, read_names
from darkroast.errors import Error
from darkroast.finetuning.budget import Budget
from darkroast.finetuning.darknet import DarknetStock
from darkroast.finetuning.folder import RunFiles
from darkroast.finetuning.recipe import Task
from darkroast.network.loading import read_definition
from darkroast.network.session import Session
from darkroast.solver.schedules import Schedule
from darkroast.training.request import Request


class Stock(Protocol):
    session: Session
    suffixes: tuple[str, str]  # of a definition and of its weights
    has_head: bool  # whether the weights reach the layers that give the classes

    def numbered(self, dataset: Dataset) -> Dataset:
        """With its classes as the trained net will number them."""

    def prepare(self, task: Task, budget: Budget, folder: RunFiles) -> str:
        """Write the definition and the weights to train from. Return the recipe, in a line."""

    def request(self, folder: RunFiles) -> Request:
        """For a solver that trains what `prepare` wrote."""

    def finish(self, trained: Session, schedule: Schedule, folder: RunFiles) -> None:
        """Write the result, with the schedule that the run turned out to have."""


def open_stock(
    definition: str, weights: str, *, dialect: str, partial: bool, preparation: dict[str, Any]
) -> Stock:
    path = os.fspath(zoo.definition_file(definition))
    if looks_like_cfg(text := read_definition(path)):
        if preparation:
            raise Error(f"is a cfg, which has no place for --{next(iter(preparation))}", where=path)
        return DarknetStock(text, path, zoo.weights_file(weights), dialect, partial, 0)
    from darkroast.finetuning.caffe import CaffeStock

    return CaffeStock(definition, weights, partial, preparation | {"dialect": dialect})


def stock_names(
    definition: str, weights: str, given: files.PathLike | None, classes: int
) -> list[str] | None:
    """Those given, or the zoo's, or those of the one list of that length beside the model."""
    if source := given or zoo.class_names(weights):
        return checked_names(source, classes)[:classes]
    for model in map(Path, (weights, definition)):
        beside = [*model.parent.glob("*.names"), *model.parent.glob("*names.list")]
        own = [path for path in beside if path.stem == model.stem]
        lists = {tuple(read_names(path, classes)) for path in own or beside}
        if len(fitting := [names for names in lists if len(names) == classes]) == 1:
            return list(fitting[0])
    return None
