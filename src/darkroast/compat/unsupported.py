"""The answer to a name that an original has and its stand-in lacks."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from darkroast.errors import Error, nearest


class UnsupportedError(Error, AttributeError):
    """Also an AttributeError, so that `hasattr` keeps working."""


def unsupported(
    owner: str, name: str, offered: Iterable[str], remedies: Mapping[str, str]
) -> UnsupportedError:
    public = [other for other in offered if not other.startswith("_")]
    match = nearest(name, public)
    hint = remedies.get(name) or (
        f"the nearest that is, is {match}" if match else f"there are {', '.join(public)}"
    )
    return UnsupportedError(f"{owner}.{name} is not supported by darkroast", hint=hint)


class StandIn:
    _REMEDIES: ClassVar[Mapping[str, str]] = {}

    def __getattr__(self, name: str) -> Any:
        raise unsupported(type(self).__name__, name, dir(type(self)), self._REMEDIES)
