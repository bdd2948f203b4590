"""`finetune`."""

import os
import shlex
import subprocess
import time
from typing import TYPE_CHECKING, Annotated, TypeAlias

from typer import Option

from darkroast.cli import LATEST, output
from darkroast.cli.options import (
    ChannelsOption,
    DefinitionArgument,
    DialectOption,
    JsonFlag,
    MeanOption,
    PartialFlag,
    ScaleOption,
    ThreadsOption,
    WeightsArgument,
    preparation_of,
)
from darkroast.cli.overrides import BatchOption, RateOption, SizeOption, checked_rate, size_of
from darkroast.errors import Error, require_torch, some

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from darkroast.finetuning.budget import Pace
    from darkroast.finetuning.run import Finetuned
    from darkroast.solver.events import Listener

LabelledOption: TypeAlias = Annotated[
    str, Option(metavar="PATH", help="The labelled pictures: a folder, or a file that lists them.")
]
MinutesOption: TypeAlias = Annotated[
    float | None, Option(help="How long the whole command takes: by default 15 at most.")
]
IterationsOption: TypeAlias = Annotated[
    int | None, Option(help="In place of --minutes; the result then repeats.", min=0)
]
SeedOption: TypeAlias = Annotated[
    int | None, Option(help="For the split and the training: 0.", min=0, max=2**32 - 1)
]
FlipOption: TypeAlias = Annotated[
    bool | None,
    Option("--flip/--no-flip", help="Mirror pictures: yes, unless the names speak against it."),
]
DeviceOption: TypeAlias = Annotated[
    str | None, Option(help="cpu, cuda, cuda:N or mps. The default is a GPU, if there is one.")
]
PrecisionOption: TypeAlias = Annotated[
    str | None, Option(metavar="NAME", help="float32 (the default), tf32, float16 or bfloat16.")
]
WorkersOption: TypeAlias = Annotated[
    int | None, Option(help="The threads that prepare pictures.", min=0)
]


def watch(start: int, pace: "Pace") -> "AbstractContextManager[Listener]":
    from darkroast.cli.progress import showing_progress

    return showing_progress(start, pace.expected_end, 1)


def refuse_several_processes(command: str) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise Error(f"{command} runs in one process", hint="train takes its model.cfg to several")


def finetune(
    definition: DefinitionArgument,
    weights: WeightsArgument,
    data: LabelledOption,
    out: Annotated[str, Option(metavar="DIR", help="The folder for the model.")] = "finetuned",
    minutes: MinutesOption = None,
    iterations: IterationsOption = None,
    seed: SeedOption = None,
    names: Annotated[
        str | None,
        Option(metavar="FILE", help="The stock model's classes, if no .names file lies beside it."),
    ] = None,
    resume: Annotated[
        str | None, Option(metavar="", help="Go on with the run in --out, if there is one.")
    ] = None,
    batch: BatchOption = None,
    size: SizeOption = None,
    rate: RateOption = None,
    flip: FlipOption = None,
    device: DeviceOption = None,
    precision: PrecisionOption = None,
    workers: WorkersOption = None,
    threads: ThreadsOption = None,
    dialect: DialectOption = "auto",
    partial: PartialFlag = False,
    mean: MeanOption = None,
    scale: ScaleOption = None,
    channels: ChannelsOption = None,
    json: JsonFlag = False,
) -> None:
    """Teach a stock detector or classifier your classes. Ctrl-C saves the run and stops.

    Example: `darkroast finetune zoo:yolov4-tiny --data pets --out run --minutes 15`
    """
    began = time.monotonic()
    from darkroast.finetuning.budget import Budget

    budget = Budget.asked(minutes, iterations)
    if resume not in (None, LATEST):
        raise Error(
            f"--resume takes no file here, but got {resume}", hint="name the run with --out"
        )
    refuse_several_processes("finetune")
    require_torch("fine-tuning")
    from darkroast.finetuning import run
    from darkroast.finetuning.recipe import Choices

    order = run.Order(
        definition,
        weights,
        data,
        out,
        budget,
        Choices(batch, size_of(size), checked_rate(rate), flip),
        began,
        seed=seed,
        names=names,
        resume=resume is not None,
        device=device,
        precision=precision,
        threads=threads,
        workers=workers,
        dialect=dialect,
        partial=partial,
        preparation=preparation_of(mean, scale, channels),
    )
    outcome = run.finetune(order, output.say, watch)
    if outcome.scores is None:
        output.say(f"stopped at iteration {outcome.iterations}; --resume goes on from here")
    lines = _closing_lines(outcome)
    for line in lines:
        (output.say if json else output.result)(line)
    if json:
        folder, progress = outcome.folder, outcome.progress
        paths = {
            "definition": folder.definition,
            "weights": folder.weights,
            "report": folder.report,
        }
        output.print_json(
            {
                "map": None,
                **(outcome.scores or {}),
                "finished": progress.is_finished,
                "iterations": outcome.iterations,
                "seconds": progress.seconds,
                "rollbacks": progress.rollbacks,
                **{key: str(path) for key, path in paths.items() if progress.is_finished},
            }
        )


def _closing_lines(outcome: "Finetuned") -> list[str]:
    folder, scores, valid = outcome.folder, outcome.scores, outcome.dataset.splits["valid"]
    if scores is None:
        return []
    is_detection = outcome.dataset.is_detection
    words = ["darkroast", "detect" if is_detection else "classify", folder.definition]
    words += [folder.weights, valid[0].picture, "--names", folder.names]
    if is_detection and scores.get("best_threshold"):
        words += ["--threshold", f"{scores['best_threshold']:.2g}"]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    score = f"mAP50 = {scores['map']:.3f}" if is_detection else f"top-1 = {scores['top1']:.3f}"
    rows = scores["classes"] if is_detection else []
    absent = [row["name"] for row in rows if not row["truths"] and row["ap"] == 0]
    return [
        f"{score} on {len(valid)} validation pictures, after {outcome.iterations} iterations",
        *[f"they hold no {some(absent)}, which counts as 0 in that mean"] * bool(absent),
        f"report: {folder.report}",
        f"try: {join([str(word) for word in words])}",
    ]
