"""One pruning, from the data to the report: slim the net, cut it, and let it recover."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from darkroast import files, zoo
from darkroast.darknet.data_file import read_data_file
from darkroast.darknet.definition import DarknetDefinition, looks_like_cfg
from darkroast.data.dataset import Dataset
from darkroast.data.splitting import with_split
from darkroast.engines import EngineOptions
from darkroast.engines.choice import checked
from darkroast.engines.pytorch.devices import find_device, use_threads
from darkroast.errors import Error
from darkroast.evaluation.report import write_report
from darkroast.evaluation.scores import score_dataset
from darkroast.finetuning.budget import Budget, Pace, Progress, Watch
from darkroast.finetuning.darknet import recipe_for_own_data
from darkroast.finetuning.fitting import Fitting
from darkroast.finetuning.folder import RunFiles
from darkroast.finetuning.recipe import Task
from darkroast.finetuning.run import Order, best_device, tested_part
from darkroast.finetuning.split_files import write_split
from darkroast.graph.core import Array
from darkroast.graph.weights import Weights
from darkroast.network.loading import read_definition
from darkroast.network.session import Session
from darkroast.projects.derive import applied
from darkroast.projects.reading import read_training
from darkroast.shrinking.channels import Strands
from darkroast.shrinking.slimming import Slimming
from darkroast.shrinking.thinning import Thinning, by_magnitude
from darkroast.training.darknet_job import DarknetJob
from darkroast.training.records import recording
from darkroast.training.request import Request
from darkroast.training.solver import Solver, open_solver, run_of

_SLIMMING_SHARE = 0.35  # of the budget
_LEAST_SLIMMING = 10  # iterations, below which the gradients say less than the scales do


@dataclass(frozen=True)
class Pruned:
    folder: RunFiles
    dataset: Dataset
    iterations: int
    flops: tuple[int, int]  # before and after, as are the parameters
    parameters: tuple[int, int]
    score_before: float
    scores: dict[str, Any]  # `eval`'s, on the validation pictures


def prune(order: Order, share: float, say: Callable[[str], None], watch: Watch) -> Pruned:
    """Keep `share` of the FLOPs."""
    device = find_device(order.device or best_device())
    use_threads(order.threads)
    path, start = os.fspath(zoo.definition_file(order.definition)), zoo.weights_file(order.weights)
    if not looks_like_cfg(text := read_definition(path)):
        raise Error("is not a Darknet cfg, and only those can be pruned", where=path)
    cfg = DarknetDefinition.choose(text, path, order.dialect, start)
    options = checked(EngineOptions(device=str(device), threads=order.threads))
    original = Session(cfg, Weights(0), options)
    original.load_weights([start])
    strands = Strands(cfg, original.graph)
    thinning = Thinning(strands)
    if share < (least := thinning.least_share()):
        raise Error(
            f"keeps {least:.3f} of its FLOPs with every channel gone that can go, so not {share:g}",
            where=path,
            hint="raise --flops; only channels with batch norm can go",
        )
    data, seed = read_data_file(order.data), order.seed or 0
    dataset = with_split(read_training(data, original), seed)
    say(dataset.summary)
    task = Task(dataset, [None] * len(dataset.names), order.choices, device, seed)
    before = next(iter(score_dataset(original, dataset).values()))
    budget = order.budget or Budget.usual(len(dataset.splits["train"]), task.batch)
    recipe = recipe_for_own_data(text, original, task, budget)

    def cut(source: str, weights: Weights) -> tuple[str, Session]:
        changes = strands.changes(DarknetDefinition(source, path, cfg.dialect), thinning.kept)
        smaller = applied(source, changes)
        session = Session(DarknetDefinition(smaller, path, cfg.dialect), Weights(0), options)
        session.weights.update(strands.narrowed(weights, thinning.kept))
        return smaller, session

    with RunFiles.claimed(order.out, (".cfg", ".weights")) as folder:
        lists = (listed for paths in data.layout.splits.values() for listed in paths)
        folder.clear([path, start, data.path, data.names_path, data.labels_path, *lists])
        write_split(dataset, folder)
        files.make_folder(folder.checkpoints)

        def solver_for(source: str, session: Session) -> Solver:
            files.write_text(own := folder.checkpoints / "model.cfg", source)
            session.definition.write_weights(folder.start, session.graph, session.weights)
            request = Request(own, tested_part(dataset), [folder.start], folder.checkpoints, seed)
            solver = open_solver(
                replace(
                    request,
                    device=str(device),
                    threads=order.threads,
                    workers=order.workers,
                    dialect=cfg.dialect,
                    precision=order.precision,
                )
            )
            job = run_of(solver).job
            assert isinstance(job, DarknetJob)
            job.teacher = original
            return solver

        slimming = Budget(
            budget.minutes and budget.minutes * _SLIMMING_SHARE,
            budget.iterations and int(budget.iterations * _SLIMMING_SHARE),
        )
        weights, importance, done = original.weights, by_magnitude(strands, original.weights), 0
        if slimming.iterations is None or slimming.iterations >= _LEAST_SLIMMING:
            say(f"fading channels out, down to {share:g} of the FLOPs")
            solver = solver_for(recipe, original)
            pace = Pace(slimming, Progress(), order.began)
            learnt = _slim(solver, thinning, share, pace, watch)
            weights, done = run_of(solver).job.session.weights, solver.iteration
            importance = learnt if done >= _LEAST_SLIMMING else importance
        thinning.thin_to(share, importance)
        solver = solver_for(*cut(recipe, weights))
        say(f"training the smaller net, with the original as its teacher, on {device}")
        rest = replace(budget, iterations=budget.iterations and budget.iterations - done)
        _recover(solver, Pace(rest, Progress(), order.began), folder, say, watch)

        trained = run_of(solver).job.session
        smaller, result = cut(text, original.weights)
        result.weights.update({key: trained.weights[key].copy() for key in result.graph.params})
        result.pictures.names = dataset.names
        result.definition.write_weights(folder.weights, result.graph, result.weights)
        files.write_text(folder.definition, smaller)
        explained = write_report(folder.report, result, dataset, title=folder.weights.name)
        sizes = [sum(p.size for p in net.graph.params.values()) for net in (original, result)]
        return Pruned(
            folder,
            dataset,
            done + solver.iteration,
            (thinning.flops_before, sum(map(result.graph.flops, result.graph.nodes))),
            (sizes[0], sizes[1]),
            before,
            explained.summary(),
        )


def _slim(solver: Solver, thinning: Thinning, share: float, pace: Pace, watch: Watch) -> Array:
    """Return each strand's importance. The rate stays up, as training goes on afterwards."""
    loop = run_of(solver).loop
    schedule = replace(loop.settings.schedule, policy="constant")
    loop.settings = replace(loop.settings, schedule=schedule, test_interval=0, snapshot=0)
    slimming = Slimming(run_of(solver).job, thinning, share)
    run_of(solver).snapshots.average.keep_from(None)
    with watch(0, pace) as watcher:
        loop.listeners += [slimming, watcher]
        while not pace.is_last:
            pace.begin(loop.iteration)
            slimming.progress = (
                max(pace.share(loop.iteration + pace.is_last), slimming.progress)
                if loop.iteration
                else 0
            )
            solver.step()
    return slimming.importance


def _recover(
    solver: Solver, pace: Pace, folder: RunFiles, say: Callable[[str], None], watch: Watch
) -> None:
    run, fitting = run_of(solver), Fitting(solver, pace, lambda test: 2 * test + 3)
    with (
        recording(run.snapshots.folder, 0, folder=str(folder.path)) as records,
        watch(0, pace) as watcher,
    ):
        run.loop.listeners += [records, watcher]
        if not fitting.train():
            say("stopped early")
        say(f"keeping {fitting.choose_weights()}")
