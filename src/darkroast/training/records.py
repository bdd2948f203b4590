"""A run's records: `metrics.csv`, `chart.png` and TensorBoard's events."""

import csv
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from darkroast import files
from darkroast.errors import require
from darkroast.evaluation.charts import draw_training
from darkroast.solver import events

_LEAST_SECONDS_BETWEEN_WRITES, _WRITING_SHARE = 15, 0.02


def flat_scores(scores: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, float]]:
    """The test scores that are single numbers, named by their net where there are several."""
    for index, named in enumerate(scores):
        prefix = f"test{index}_" if len(scores) > 1 else "test_"
        yield from (
            (prefix + name, float(np.ravel(v)[0])) for name, v in named.items() if np.size(v) == 1
        )


class Records:
    """A listener. Close it when the run ends."""

    def __init__(self, folder: files.PathLike, start: int, *, tensorboard: bool = False) -> None:
        self._folder = files.make_folder(folder)
        self._columns: dict[str, dict[int, float]] = defaultdict(dict, loss={}, rate={})
        self._next_write = time.monotonic() + _LEAST_SECONDS_BETWEEN_WRITES
        self._board = None
        if start:
            self._read_until(start)
        if tensorboard:
            require("tensorboard", extra="tensorboard", purpose="TensorBoard")
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(
                self._folder / "tensorboard", purge_step=start + 1 if start else None
            )

    def _read_until(self, iteration: int) -> None:
        """Keep what a resumed run recorded up to its snapshot."""
        with (
            suppress(OSError, ValueError, KeyError, TypeError),
            open(self._table, encoding="utf-8") as file,
        ):
            for row in csv.DictReader(file):
                if (at := int(row.pop("iteration"))) <= iteration:
                    for name, text in row.items():
                        self._columns[name] |= {at: float(text)} if text else {}

    @property
    def _table(self) -> Path:
        return self._folder / "metrics.csv"

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.Updated):
            self._add(event.iteration + 1, {"loss": event.loss, "rate": event.rate})
        elif isinstance(event, events.Tested):
            self._add(event.iteration, dict(flat_scores(event.scores)))
        if time.monotonic() > self._next_write:
            self._write()

    def _add(self, iteration: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._columns[name][iteration] = value
            if self._board:
                self._board.add_scalar(name, value, iteration)

    def _write(self) -> None:
        start, columns = time.monotonic(), self._columns
        iterations = sorted(set().union(*columns.values()))
        rows = (
            [at, *(float(f"{c[at]:.7g}") if at in c else "" for c in columns.values())]
            for at in iterations
        )
        files.write_csv(self._table, [["iteration", *columns], *rows])
        scores = {
            name: column for name, column in columns.items() if name.startswith("test") and column
        }
        draw_training(self._folder / "chart.png", columns["loss"], scores)
        now = time.monotonic()
        self._next_write = now + max(_LEAST_SECONDS_BETWEEN_WRITES, (now - start) / _WRITING_SHARE)

    def close(self) -> None:
        self._write()
        if self._board:
            self._board.close()
