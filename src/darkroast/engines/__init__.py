"""Running a graph."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from darkroast.graph.core import Array, Graph

Runner: TypeAlias = Callable[[Mapping[str, Array]], dict[str, Array]]
Calibrator: TypeAlias = Callable[[Graph], Iterable[Mapping[str, Array]]]  # inputs, for INT8


@dataclass(frozen=True)
class EngineOptions:
    engine: str = "auto"
    device: str = "cpu"
    threads: int | None = None
    optimize: str = "speed"  # or "startup", or "none"
    calibration: Calibrator | None = field(default=None, hash=False)
    takes_turns: bool = False  # with another engine, so idle threads must not spin
    precision: str = "float32"
