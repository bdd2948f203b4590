"""How a step's arguments reach its kernel, which is read off the kernel's annotations.

An `Int` or a `Pointer` is a 64-bit word that the kernel loads when it runs, so layers of any size
share the code. A `Struct` is made of its fields. Anything else is compiled in.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any, dataclass_transform, get_args, get_origin, get_type_hints

from darkroast.engines.native.code import Code, Int, Integer, Pointer
from darkroast.engines.native.plan import Region, Step, View


@dataclass_transform(frozen_default=True)
class Struct:
    """Filled from a mapping, or from any object with attributes of the same names."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)


class NHWC(Struct):
    """A `View`, as a kernel sees it."""

    start: Pointer
    pitch: Int
    channels: Int
    height: Int
    width: Int

    def at(self, pixel: Integer, channel: Integer = 0) -> Pointer:
        return self.start + self.pitch * pixel + channel


class Axis(Struct):
    """A `Window`, as a kernel sees it."""

    size: Int
    stride: Int
    before: Int
    dilation: Int


@cache
def _annotations(owner: Any) -> dict[str, Any]:
    return {k: kind for k, kind in get_type_hints(owner).items() if k not in ("code", "return")}


def _fields(owner: Any, source: Any, word: Callable[[type, Any], object]) -> dict[str, Any]:
    """Values for a kernel's or a struct's annotations. `word` is asked for each word in turn."""

    def convert(kind: Any, value: Any) -> Any:
        if kind in (Int, Pointer):
            return word(kind, value)
        if get_origin(kind) is list:
            return [convert(get_args(kind)[0], item) for item in value]
        is_struct = Struct in getattr(kind, "__mro__", ())
        return kind(**_fields(kind, value, word)) if is_struct else value

    get = source.__getitem__ if isinstance(source, Mapping) else source.__getattribute__
    return {name: convert(kind, get(name)) for name, kind in _annotations(owner).items()}


def variant(step: Step) -> str:
    """All that is compiled in: steps that agree in this share their code."""
    fixed = _fields(step.kernel, step.arguments, lambda *_: None)
    return f"{step.kernel.__module__}.{step.kernel.__name__}{fixed}"


def words(step: Step) -> list[Any]:
    """Integers, and the views, regions and arrays whose addresses the kernel takes."""
    found: list[Any] = []
    _fields(step.kernel, step.arguments, lambda _, value: found.append(value))
    return found


def regions(step: Step) -> list[Region]:
    held = (word.region if isinstance(word, View) else word for word in words(step))
    return [region for region in held if isinstance(region, Region)]


def emit(code: Code, step: Step) -> None:
    positions = count()

    def load(kind: type, _: object) -> Int | Pointer:
        at = next(positions)
        return code.arguments[at] if kind is Int else code.arguments.pointer(at)

    step.kernel(code, **_fields(step.kernel, step.arguments, load))
