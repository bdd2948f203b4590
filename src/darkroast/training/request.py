"""What the caller asks of a training run. Free of PyTorch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from darkroast import files
from darkroast.darknet.data_file import DataFile
from darkroast.data.dataset import Dataset
from darkroast.projects.derive import Overrides


@dataclass(frozen=True)
class Request:
    """`Solver` documents the fields."""

    definition: files.PathLike
    data: files.PathLike | DataFile | Dataset | Iterable[Any] | None = None
    weights: Sequence[files.PathLike] = ()
    out: files.PathLike | None = None
    seed: int | None = None
    device: str | None = None
    threads: int | None = None
    workers: int | None = None
    mixed_precision: bool = False
    test_interval: int | None = None
    dialect: str = "auto"
    partial: bool = False
    level: int | None = None
    stages: Sequence[str] = ()
    allow_python: bool = False
    precision: str | None = None
    engine: str = "auto"
    rule: str | None = None  # replaces a solver file's type, as pycaffe's solver classes do
    deployed: files.PathLike | None = None  # the prototxt that scores a Caffe net on a `Dataset`
    overrides: Overrides = field(default_factory=Overrides)
