"""The small pieces that the report's sections are made of."""

from collections.abc import Iterable
from html import escape


def text(words: str) -> str:
    """A user's name or path. One that reads from right to left leaves its neighbours in place."""
    return escape(words) if words.isascii() else f"<bdi>{escape(words)}</bdi>"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def section(anchor: str, heading: str, note: str, content: str) -> str:
    return f'<section id="{anchor}"><h2>{heading}</h2><small>{note}</small>\n{content}</section>\n'


def beside(*sections: str) -> str:
    return f'<div class="beside">{"".join(sections)}</div>\n'


def tiles(entries: Iterable[tuple[str, str, str]]) -> str:
    """Each is a name, a figure and a note."""
    cells = (
        f"<div>{name}<b>{value}</b><small>{note}</small></div>" for name, value, note in entries
    )
    return f'<div class="tiles">{"".join(cells)}</div>\n'


def bar(share: float, figure: str) -> str:
    return f'<i class="bar" style="--share:{share:.0%}"></i>{figure}'
