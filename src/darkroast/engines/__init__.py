"""Running a graph."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from darkroast.graph.core import Array, Graph

Runner: TypeAlias = Callable[[Mapping[str, Array]], dict[str, Array]]


@dataclass(frozen=True)
class EngineOptions:
    engine: str = "auto"
    device: str = "cpu"
    threads: int | None = None
    optimize: str = "speed"  # or "startup", or "none"
    calibration: Callable[[Graph], Iterable[Mapping[str, Array]]] | None = None  # inputs, for INT8
    takes_turns: bool = False  # with another engine, so idle threads must not spin
