"""From a network and some pictures to an `int8.json` that keeps its accuracy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from darkroast import files
from darkroast.errors import require_torch
from darkroast.finetuning.budget import Budget, Watch
from darkroast.graph.quantisation import Quantisation
from darkroast.network.calibration import Calibrator, feeds_of, one_picture_graph
from darkroast.network.int8 import with_table
from darkroast.network.int8_file import write_int8
from darkroast.network.session import Session
from darkroast.network.timing import median_seconds
from darkroast.shrinking.judging import Measure, Pictures, Straying, measure_for, read_pictures

_CAUTIOUS_SHARE = 0.1  # of the layers, that may stay in float32 only to be on the safe side
_TIMED_RUNS = 15


@dataclass(frozen=True)
class Order:
    """What the caller asks. `quantize --help` documents the fields."""

    data: str
    out: str
    max_drop: float
    symmetric: bool
    budget: Budget | None
    began: float  # by `time.monotonic`
    inputs: Sequence[str | None]  # the model's files


@dataclass(frozen=True)
class Quantised:
    table_path: Path
    weights_path: Path
    data: Pictures
    measure: Measure
    narrow: Session
    errors: dict[str, float]  # of the results, with this layer alone in 8 bits
    scores: tuple[float, float]  # before and after, as are the next two
    seconds: tuple[float, float]
    sizes: tuple[int, int]  # of the weights, in bytes
    iterations: int


def quantise(exact: Session, order: Order, say: Callable[[str], None], watch: Watch) -> Quantised:
    if order.budget:
        require_torch("training with the rounding")
    calibrator, data = Calibrator(exact), read_pictures(order.data, exact)
    table_path = Path(order.out, "int8.json")
    weights_path = Path(order.out, f"model{exact.definition.weights_suffixes[0]}")
    files.Inputs([*order.inputs, *data.inputs]).protect(table_path, weights_path)
    files.make_folder(order.out)

    say(f"calibrating on {len(data.calibrating)} pictures")
    whole = calibrator.calibrate([s.picture for s in data.calibrating], symmetric=order.symmetric)
    say(f"trying each of {len(whole.layers)} layers alone")
    straying = Straying(exact, data.calibrating)
    errors = {
        name: straying(with_table(exact, calibrator.restricted(whole, [name])))
        for name in whole.layers
    }
    by_harm, measure = (
        sorted(errors, key=errors.__getitem__, reverse=True),
        measure_for(exact, data),
    )
    before = measure.results(exact)

    def search(session: Session) -> tuple[Session, float]:
        @cache
        def tried(in_float: int) -> tuple[Session, Sequence[object]]:
            narrow = with_table(session, calibrator.restricted(whole, by_harm[in_float:]))
            return narrow, measure.results(narrow)

        def drop(in_float: int, *, at_worst: bool = False) -> float:
            after = tried(in_float)[1]
            measured = measure.score(before) - measure.score(after)
            # A gain is chance too, and shows how far that can go.
            return abs(measured) + 2 * measure.chance(before, after) if at_worst else measured

        narrow, after = tried(_fewest(drop, len(by_harm), order.max_drop))
        return narrow, measure.score(after)

    (narrow, score), iterations = search(exact), 0
    if order.budget and narrow.options.int8 and narrow.options.int8.layers:
        from darkroast.shrinking.rounded_training import train_rounded

        trained, iterations = train_rounded(narrow, data.training, order.budget, order.began, watch)
        held_out = Straying(exact, data.scored)
        if held_out(trained) < held_out(narrow):
            narrow, score = search(trained)
        elif iterations:
            say("training brought the results no nearer to float32's, so the weights are unchanged")
    table = narrow.options.int8
    assert table
    exact.definition.write_weights(weights_path, narrow.graph, narrow.weights)
    write_int8(table_path, narrow, table)
    seconds = _seconds(exact, data), _seconds(narrow, data)
    scores, sizes = (measure.score(before), score), _sizes(exact, calibrator, table)
    return Quantised(
        table_path, weights_path, data, measure, narrow, errors, scores, seconds, sizes, iterations
    )


def _fewest(drop: Callable[..., float], layers: int, most: float) -> int:
    """How many of the most harmful layers must stay in float32.

    On a few pictures a score moves by chance, so a few layers may also stay to leave room for that.
    """
    few = int(_CAUTIOUS_SHARE * layers)
    counts: list[int] = sorted(
        {0, few, *(2**power for power in range(layers.bit_length())), layers}
    )
    cautious = [count for count in counts if count <= few]
    for count in cautious:
        if drop(count, at_worst=True) <= most:
            return count
    for count in reversed(cautious):
        if drop(count) <= most:
            return count
    enough = next((count for count in counts if drop(count) <= most), layers)
    too_few = max((count for count in counts if count < enough), default=enough)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if drop(middle) <= most else (middle, enough)
    return enough


def _seconds(session: Session, data: Pictures) -> float:
    graph = one_picture_graph(session)
    (feeds,) = feeds_of(session, graph, [data.calibrating[0].picture])
    run = partial(session.run, graph, session.outputs_for(graph, feeds).values(), feeds)
    return median_seconds(run, _TIMED_RUNS)


def _sizes(session: Session, calibrator: Calibrator, table: Quantisation) -> tuple[int, int]:
    graph = session.graph
    whole = 4 * sum(param.size for param in graph.params.values())
    narrowed = {calibrator.products[name].inputs[1] for name in table.layers}
    return whole, whole - 3 * sum(math.prod(graph.shape(key)) for key in narrowed)
