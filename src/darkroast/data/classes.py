"""Which of a network's classes each label means."""

import re
from collections.abc import Sequence
from unicodedata import normalize

from darkroast.data import findings as found
from darkroast.data.findings import Findings
from darkroast.errors import Where, some, warn

# Darknet's coco.names and Pascal VOC use the first of each pair, and COCO itself the second.
_SYNONYMS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}


def _folded(name: str) -> str:
    return re.sub(r"(?<=\w)[\s_-]+(?=[^\W\d])", "", normalize("NFKC", name).strip().casefold())


class NameIndex:
    """A name's position: as it is spelt, or else whatever its letter case and spacing."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {name: index for index, name in enumerate(names)}
        self._folded = {_folded(name): index for index, name in enumerate(names)}
        for pair in _SYNONYMS.items():
            for one, other in pair, pair[::-1]:
                if one in self._folded:
                    self._folded.setdefault(other, self._folded[one])

    def get(self, name: str) -> int | None:
        return self._exact[name] if name in self._exact else self._folded.get(_folded(name))


def match_names(own: Sequence[str], target: Sequence[str], where: Where) -> list[int | None]:
    """Each name's position in `target`.

    Two lists of one length that agree wherever they share a name are taken for one list in other
    words, such as a translation.
    """
    index = NameIndex(target)
    positions = [
        i if i < len(target) and target[i] == name else index.get(name)
        for i, name in enumerate(own)
    ]
    if len(own) != len(target) or any(p not in (None, i) for i, p in enumerate(positions)):
        return positions
    if guessed := [f"{a!r} is {b!r}" for a, b, p in zip(own, target, positions) if p is None]:
        warn(
            f"has names that are not the model's, so by their positions {some(guessed)}",
            where=where,
            hint="spell each class the same in both lists",
        )
    return list(range(len(own)))


class Classes:
    """Collects the classes that labels use, to number them once all have been read.

    A label means a position in `names`, or else a name that no list has declared.
    """

    def __init__(self, names: Sequence[str] | None, origin: str | None) -> None:
        """Names that are given here are the whole list. Without them, it grows."""
        self.names, self.origin, self._is_whole = list(names or ()), origin, names is not None
        self._index = NameIndex(self.names)
        self._first_uses: dict[int | str, tuple[int, Where]] = {}

    @property
    def is_whole(self) -> bool:
        return self._is_whole

    def declare(self, names: Sequence[str], where: str) -> list[int | str]:
        """What each class of a list that came with some of the labels means."""
        if not self.names:
            self.names, self.origin = list(names), where
        elif not self._is_whole:
            self.names += [name for name in names if self._index.get(name) is None]
        self._index = NameIndex(self.names)
        positions = match_names(names, self.names, where)
        return [name if position is None else position for name, position in zip(names, positions)]

    def use(self, meaning: int | str, where: Where) -> int:
        """A number for the class until `settle`."""
        return self._first_uses.setdefault(meaning, (len(self._first_uses), where))[0]

    def settle(
        self, model: Sequence[str] | None, count: int, findings: Findings
    ) -> tuple[list[str], list[int]]:
        """The names, and the class for each number of `use`: -1 where there is none.

        `model` and `count` are the network's names and classes, where they are known.
        """
        loose = [m for m in self._first_uses if isinstance(m, str) and self._index.get(m) is None]
        own = self.names
        if not self._is_whole and loose:
            distinct = {_folded(name): name for name in sorted(loose, reverse=True)}.values()
            own = own + sorted(distinct, key=lambda n: (n.isdecimal() and len(n), _folded(n)))
            if not self.names and not model and len(loose) < len(self._first_uses):
                where = self._first_uses[loose[0]][1]
                findings.add(found.MISMATCH, where, "some labels give names, and others numbers")
        names = list(model or own)
        index, most = NameIndex(names), count or len(names) or None
        positions = match_names(self.names, names, self.origin)
        classes = []
        for meaning, (_, where) in self._first_uses.items():
            if isinstance(meaning, str) and self._index.get(meaning) is not None:
                meaning = self._index.get(meaning) or 0
            if isinstance(meaning, str):
                name, position = meaning, index.get(meaning)
            elif meaning < len(positions):
                name, position = self.names[meaning], positions[meaning]
            else:
                name, position = "", meaning
            if position is None:
                whose = "the model's names" if model else "the names"
                findings.add(found.UNKNOWN_CLASS, where, f"{name!r} is not among {whose}")
            elif most and position >= most:
                detail = f"class {position}, but there are {most} classes"
                findings.add(
                    found.UNKNOWN_CLASS, where, f"{name!r} is {detail}" if name else detail
                )
                position = None
            classes.append(-1 if position is None else position)
        return names, classes
