"""A fine-tune's folder: its results, and what a stopped run goes on from.

`checkpoints/run.json` holds `version`, and the fields of `RunState`.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from darkroast import files
from darkroast.errors import Error
from darkroast.finetuning.budget import Budget, Progress
from darkroast.training.folder import RunFolder

VERSION = 1
SPLITS = ("train", "valid")


@dataclass(frozen=True)
class RunState:
    seed: int
    asked: dict[str, Any]  # the options that shaped the run
    data: str  # a digest of the pictures and their labels
    budget: Budget
    progress: Progress


class RunFiles:
    def __init__(self, run: RunFolder, suffixes: tuple[str, str]) -> None:
        self._run, self.path = run, Path(run.path)
        self.definition, self.weights = (self.path / f"model{suffix}" for suffix in suffixes)
        self.names, self.data = self.path / "model.names", self.path / "model.data"
        self.report, self.checkpoints = self.path / "report.html", self.path / "checkpoints"
        self.start = self.checkpoints / f"start{suffixes[1]}"
        self._state = self.checkpoints / "run.json"

    @classmethod
    @contextmanager
    def claimed(cls, path: files.PathLike, suffixes: tuple[str, str]) -> Iterator["RunFiles"]:
        run = RunFolder(os.path.join(path, "finetune"), ())
        with run.claimed():
            yield cls(run, suffixes)

    def listing(self, split: str, suffix: str) -> Path:
        return self.path / f"model.{split}{suffix}"

    def clear(self, inputs: Iterable[files.PathLike | None]) -> None:
        """Move an earlier run aside. Refuse, if this one reads its files."""
        own = [self.definition, self.weights, self.names, self.data, self.report]
        own += [self.listing(split, suffix) for split in SPLITS for suffix in (".txt", ".json")]
        own += [self.path / "metrics.csv", self.path / "chart.png", self.checkpoints]
        files.Inputs(inputs).protect(*own, *self.checkpoints.rglob("*"))
        self._run.set_aside(own)

    def clear_results(self, inputs: Iterable[files.PathLike | None]) -> None:
        files.Inputs(inputs).protect(self.weights)
        self._run.set_aside([self.weights, self.report])

    def write_state(self, state: RunState) -> None:
        files.write_text(self._state, json.dumps({"version": VERSION, **asdict(state)}, indent=1))

    def read_state(self) -> RunState | None:
        if not self._state.exists():
            return None
        with files.parsing(self._state, "a fine-tune's state", "start again without --resume"):
            record = json.loads(files.read_text(self._state))
            if (version := record.pop("version")) > VERSION:
                raise Error(
                    f"has format version {version}, but {VERSION} is the newest known",
                    where=self._state,
                    hint="upgrade darkroast",
                )
            budget, progress = Budget(**record.pop("budget")), Progress(**record.pop("progress"))
            return RunState(**record, budget=budget, progress=progress)
