"""One fine-tune, from the data to the report."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from darkroast import zoo
from darkroast.darknet.data_file import DataFile, read_data_file
from darkroast.data.classes import NameIndex
from darkroast.data.dataset import Dataset
from darkroast.data.splitting import with_split
from darkroast.engines.pytorch.devices import find_device, use_threads
from darkroast.errors import Error, some, warn
from darkroast.evaluation.report import write_report
from darkroast.finetuning.budget import Budget, Pace, Progress, Watch
from darkroast.finetuning.fitting import Fitting
from darkroast.finetuning.folder import RunFiles, RunState
from darkroast.finetuning.recipe import Choices, Task
from darkroast.finetuning.split_files import write_split
from darkroast.finetuning.stock import Stock, open_stock, stock_names
from darkroast.network import pictures
from darkroast.network.calibration import spread
from darkroast.projects.reading import read_dataset, splits_of
from darkroast.solver import events
from darkroast.training.records import recording
from darkroast.training.solver import open_solver, run_of

_MOST_TESTED = 300  # pictures, in the tests during a run
_REPORT_SECONDS = 3  # beside scoring the pictures


@dataclass(frozen=True)
class Order:
    """What the caller asks. `finetune --help` documents the fields."""

    definition: str
    weights: str
    data: str
    out: str
    budget: Budget | None
    choices: Choices
    began: float  # by `time.monotonic`
    seed: int | None = None
    names: str | None = None
    resume: bool = False
    device: str | None = None
    precision: str | None = None
    threads: int | None = None
    workers: int | None = None
    dialect: str = "auto"
    partial: bool = False
    preparation: dict[str, Any] = field(default_factory=dict)  # `load`'s options for pictures


@dataclass(frozen=True)
class Finetuned:
    folder: RunFiles
    dataset: Dataset
    iterations: int
    progress: Progress
    scores: dict[str, Any] | None  # `eval`'s, on the validation pictures; None if it was stopped


def finetune(order: Order, say: Callable[[str], None], watch: Watch) -> Finetuned:
    """`say` is told each decision, and `watch` gives a listener for a run at some iteration."""
    device = find_device(order.device or best_device())
    use_threads(order.threads)
    stock = open_stock(
        order.definition,
        order.weights,
        dialect=order.dialect,
        partial=order.partial,
        preparation=order.preparation,
    )
    data = read_data_file(order.data)
    dataset = _read(data, stock, order.out)
    inputs = [
        *(zoo.definition_file(order.definition), zoo.weights_file(order.weights), order.names),
        *(data.path, data.names_path, data.labels_path),
        *(path for paths in data.layout.splits.values() for path in paths),
    ]
    with RunFiles.claimed(order.out, stock.suffixes) as folder:
        earlier = folder.read_state() if order.resume else None
        seed = earlier.seed if earlier and order.seed is None else order.seed or 0
        dataset = with_split(dataset, seed)
        say(dataset.summary)
        task = Task(dataset, _known_classes(order, stock, dataset), order.choices, device, seed)
        budget = order.budget or Budget.usual(len(dataset.splits["train"]), task.batch)
        asked = _asked(order.choices) | order.preparation
        state, dataset = (
            RunState(seed, asked, _digest(dataset), budget, Progress()),
            stock.numbered(dataset),
        )
        if earlier:
            state = _resumed(earlier, state, order, folder)
        else:
            if order.resume:
                say("no snapshot yet: starting from iteration 0")
            folder.clear(inputs)
            _describe_classes(task, say)
            say(f"recipe: {stock.prepare(task, budget, folder)}")
            write_split(dataset, folder)
        say(f"training on {device} for {state.budget}")
        part = tested_part(dataset)
        valid, tested = dataset.splits["valid"], part.splits["valid"]
        solver = open_solver(
            replace(
                stock.request(folder),
                data=part,
                out=folder.checkpoints,
                seed=seed,
                device=str(device),
                precision=order.precision,
                threads=order.threads,
                workers=order.workers,
            )
        )
        if earlier and (snapshot := solver.restore()):
            say(f"resuming from {snapshot} at iteration {solver.iteration}")
        run, pace = run_of(solver), Pace(state.budget, state.progress, order.began)
        fitting = Fitting(
            solver, pace, lambda test: test * len(valid) / len(tested) + _REPORT_SECONDS
        )

        def keep_state(event: events.Event) -> None:
            if isinstance(event, events.Saved):
                folder.write_state(state)

        with (
            recording(run.snapshots.folder, solver.iteration, folder=str(folder.path)) as records,
            watch(solver.iteration, pace) as watcher,
        ):
            run.loop.listeners += [keep_state, records, watcher]
            if not fitting.train():
                return Finetuned(folder, dataset, solver.iteration, state.progress, None)
            say(f"keeping {fitting.choose_weights()}")
        folder.clear_results(inputs)
        pace.horizon = solver.iteration
        stock.finish(trained := run.job.scored_session(), fitting.schedule(), folder)
        explained = write_report(folder.report, trained, dataset, title=folder.weights.name)
        state.progress.seconds = pace.seconds()
        return Finetuned(folder, dataset, solver.iteration, state.progress, explained.summary())


def tested_part(dataset: Dataset) -> Dataset:
    """With no more validation pictures than a test during a run has time for."""
    tested = list(spread(dataset.splits["valid"], _MOST_TESTED))
    return replace(dataset, splits=dataset.splits | {"valid": tested})


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _read(data: DataFile, stock: Stock, out: str) -> Dataset:
    data.needed("train")
    dataset = read_dataset(data, None, splits_of(data), open_pictures=True)
    dataset.findings.report()
    if dataset.is_detection != pictures.is_detector(stock.session):
        has, needs = "boxes", "a folder for each class"
        if not dataset.is_detection:
            has, needs = "a class for each picture", "boxes"
        raise Error(
            f"has {has}, but {stock.session.definition.path} needs {needs}",
            where=data.path,
            hint=f"start from a {'detector' if dataset.is_detection else 'classifier'}",
        )
    # An earlier run's chart is no picture to train on, though its folder may lie among the data.
    root = Path(out).resolve()
    splits = {
        split: [s for s in samples if not _is_chart(s.picture, root)]
        for split, samples in dataset.splits.items()
    }
    dataset = replace(dataset, splits=splits)
    if (counts := dataset.class_counts("train")).astype(bool).sum() < 2 - dataset.is_detection:
        raise Error(
            "has no box to learn from" if dataset.is_detection else "has fewer than two classes",
            where=data.path,
            hint="darkroast check shows what was read",
        )
    if unseen := [name for name, count in zip(dataset.names, counts) if not count]:
        warn(f"has nothing to train on for the classes {some(unseen)}", where=data.path)
    return dataset


def _is_chart(picture: str, out: Path) -> bool:
    return os.path.basename(picture) == "chart.png" and Path(picture).resolve().is_relative_to(out)


def _known_classes(order: Order, stock: Stock, dataset: Dataset) -> list[int | None]:
    classes = pictures.class_count(stock.session)
    names = stock_names(order.definition, order.weights, order.names, classes)
    index = NameIndex(names if names and stock.has_head else ())
    return [index.get(name) for name in dataset.names]


def _describe_classes(task: Task, say: Callable[[str], None]) -> None:
    names = task.dataset.names
    if known := [name for name, label in zip(names, task.known) if label is not None]:
        say(f"the model knows {len(known)} of the {len(names)} classes already: {some(known)}")


def _asked(choices: Choices) -> dict[str, Any]:
    values = asdict(choices) | {"size": choices.size and "{}x{}".format(*choices.size)}
    return {name: value for name, value in values.items() if value is not None}


def _digest(dataset: Dataset) -> str:
    digest = hashlib.sha256(repr(list(dataset.names)).encode())
    for split in sorted(dataset.splits):
        for sample in dataset.splits[split]:
            digest.update(sample.fingerprint + sample.boxes.tobytes() + b"%d" % sample.label)
    return digest.hexdigest()


def _resumed(earlier: RunState, now: RunState, order: Order, folder: RunFiles) -> RunState:
    """Only the budget may change."""
    before, asked = earlier.asked | {"seed": earlier.seed}, now.asked | {"seed": now.seed}
    changed = [f"--{name}" for name, value in asked.items() if before.get(name) != value]
    if changed or earlier.data != now.data:
        raise Error(
            f"holds a run with {f'another {some(changed)}' if changed else 'other data'}",
            where=folder.path,
            hint="resume with the same options, or start again without --resume",
        )
    if order.budget in (None, earlier.budget):
        return earlier
    seconds = 60 * (now.budget.minutes or 0)
    share = min(earlier.progress.seconds / seconds, 1) if seconds else 0
    progress = replace(earlier.progress, timed_share=share, is_finished=False)
    return replace(earlier, budget=now.budget, progress=progress)
