"""`quantize` and `prune`."""

import time
from typing import TYPE_CHECKING, Annotated

from typer import Option

from darkroast.cli import finetuning, output
from darkroast.cli.options import (
    DefinitionArgument,
    DialectOption,
    JsonFlag,
    Loading,
    ThreadsOption,
    WeightsArgument,
)
from darkroast.cli.overrides import BatchOption, RateOption, checked_rate
from darkroast.errors import Error, require_torch

if TYPE_CHECKING:
    from darkroast.shrinking.quantising import Quantised

_HARMFUL_SHOWN = 10


def quantize(
    loading: Loading,
    definition: DefinitionArgument,
    weights: WeightsArgument,
    data: Annotated[
        str, Option(metavar="PATH", help="Typical pictures, with or without their labels.")
    ],
    out: Annotated[str, Option(metavar="DIR", help="The folder for int8.json.")] = "quantized",
    max_drop: Annotated[float, Option(help="The mAP50, or the top-1, that may be lost.")] = 0.01,
    symmetric: Annotated[
        bool, Option("--symmetric", help="Centre every grid on 0, for TensorRT and most NPUs.")
    ] = False,
    minutes: Annotated[
        float | None, Option(help="Also train with the rounding, until so many have passed.")
    ] = None,
    iterations: finetuning.IterationsOption = None,
    json: JsonFlag = False,
) -> None:
    """Make a network run in 8 bits. The layers that this would harm most stay in float32.

    Example: `darkroast quantize net.cfg net.weights --data obj.data --out small`
    """
    began = time.monotonic()
    from darkroast.finetuning.budget import Budget
    from darkroast.network.int8 import why_slower
    from darkroast.network.network import session_of
    from darkroast.shrinking.quantising import Order, quantise

    if loading.int8 or loading.precision != "float32":
        raise Error("quantize starts from float32", hint="leave --int8 and --precision out")
    if not 0 <= max_drop <= 1:
        raise Error(f"--max-drop is {max_drop:g}, but must be from 0 to 1")
    budget, inputs = Budget.asked(minutes, iterations), [definition, weights, *loading.files]
    order = Order(data, out, max_drop, symmetric, budget, began, inputs)
    done = quantise(
        session_of(loading.load(definition, weights)), order, output.say, finetuning.watch
    )
    table, key = done.narrow.options.int8, done.measure.key
    assert table
    if done.seconds[1] > done.seconds[0]:
        reason = (
            why_slower(done.narrow) or "on this CPU, 8 bits are slower than float32 for this net"
        )
        output.say(f"note: {reason}")
    if not json:
        _print_quantised(done, list(table.layers))
        output.result(f"\nrun it with: {definition} {done.weights_path} --int8 {done.table_path}")
        return
    pairs = {key: done.scores, "seconds": done.seconds, "bytes": done.sizes}
    output.print_json(
        {
            "map": None,
            "map_before": None,
            **{f"{name}_before": before for name, (before, _) in pairs.items()},
            **{name: after for name, (_, after) in pairs.items()},
            "scored_pictures": len(done.data.scored),
            "scored_on_calibration": done.data.scores_its_own,
            "iterations": done.iterations,
            "int8": str(done.table_path),
            "weights": str(done.weights_path),
            "layers": [
                {"name": name, "int8": name in table.layers, "error": error}
                for name, error in done.errors.items()
            ],
        }
    )


def _print_quantised(done: "Quantised", narrowed: list[str]) -> None:
    by_harm = sorted(done.errors.items(), key=lambda item: -item[1])
    shown = by_harm[: max(_HARMFUL_SHOWN, len(by_harm) - len(narrowed))]
    output.print_table(
        ["layer", ">error if alone in 8 bits", "runs in"],
        (
            [name, f"{error:.4f}", "8 bits" if name in narrowed else "float32"]
            for name, error in shown
        ),
    )
    output.result(f"\n{len(narrowed)} of {len(by_harm)} layers run in 8 bits\n")
    output.print_table(
        ["", ">float32", ">8 bits"],
        [
            [done.measure.name, *(f"{score:.4f}" for score in done.scores)],
            ["milliseconds", *(f"{1000 * seconds:.2f}" for seconds in done.seconds)],
            ["MB of weights", *(f"{size / 1e6:.2f}" for size in done.sizes)],
        ],
    )
    count = len(done.data.scored)
    output.result(
        f"the score is on {count} pictures that include the calibration pictures, so it may flatter"
        if done.data.scores_its_own
        else f"the score is on {count} other pictures, which also chose the layers in float32"
    )


def prune(
    definition: DefinitionArgument,
    weights: WeightsArgument,
    data: finetuning.LabelledOption,
    flops: Annotated[
        float, Option(metavar="SHARE", help="The share of them to keep, such as 0.5.")
    ],
    out: Annotated[str, Option(metavar="DIR", help="The folder for the model.")] = "pruned",
    minutes: finetuning.MinutesOption = None,
    iterations: finetuning.IterationsOption = None,
    seed: finetuning.SeedOption = None,
    batch: BatchOption = None,
    rate: RateOption = None,
    flip: finetuning.FlipOption = None,
    device: finetuning.DeviceOption = None,
    precision: finetuning.PrecisionOption = None,
    workers: finetuning.WorkersOption = None,
    threads: ThreadsOption = None,
    dialect: DialectOption = "auto",
    json: JsonFlag = False,
) -> None:
    """Remove whole channels from a Darknet net, and train the rest to make up for them.

    Example: `darkroast prune net.cfg net.weights --data obj.data --flops 0.5 --out small`
    """
    began = time.monotonic()
    from darkroast.finetuning.budget import Budget

    budget = Budget.asked(minutes, iterations)
    if not 0 < flops < 1:
        raise Error(f"--flops is {flops:g}, but needs a share between 0 and 1", hint="half is 0.5")
    finetuning.refuse_several_processes("prune")
    require_torch("pruning")
    from darkroast.finetuning.recipe import Choices
    from darkroast.finetuning.run import Order
    from darkroast.shrinking import pruning

    order = Order(
        definition,
        weights,
        data,
        out,
        budget,
        Choices(batch, None, checked_rate(rate), flip),
        began,
        seed=seed,
        device=device,
        precision=precision,
        threads=threads,
        workers=workers,
        dialect=dialect,
    )
    done = pruning.prune(order, flops, output.say, finetuning.watch)
    key, name = ("map", "mAP50") if done.dataset.is_detection else ("top1", "top-1")
    folder, scores = done.folder, (done.score_before, done.scores[key])
    paths = {"definition": folder.definition, "weights": folder.weights, "report": folder.report}
    if json:
        pairs = {key: scores, "flops": done.flops, "parameters": done.parameters}
        output.print_json(
            {
                "map": None,
                "map_before": None,
                **done.scores,
                **{f"{name}_before": before for name, (before, _) in pairs.items()},
                **{name: after for name, (_, after) in pairs.items()},
                "iterations": done.iterations,
                **{name: str(path) for name, path in paths.items()},
            }
        )
        return
    output.print_table(
        ["", ">before", ">after"],
        [
            [name, *(f"{score:.4f}" for score in scores)],
            ["GFLOPs", *(f"{count / 1e9:.3f}" for count in done.flops)],
            ["parameters", *(f"{count:,}" for count in done.parameters)],
        ],
    )
    output.result(f"the score is on {len(done.dataset.splits['valid'])} validation pictures")
    output.result(f"wrote {', '.join(map(str, paths.values()))}")
