"""Class names."""

import os
from collections.abc import Sequence

from darkroast import files
from darkroast.errors import Error


def read_names(path: files.PathLike, classes: int = 0) -> list[str]:
    """One name on each line. Blank lines count as classes only if there are too few without
    them.
    """
    lines = [line.strip() for line in files.read_text(path, shown=True).rstrip().split("\n")]
    names = [line for line in lines if line]
    return names if len(names) >= classes or not names else lines


def checked_names(source: files.PathLike | Sequence[str], classes: int) -> list[str]:
    if isinstance(source, str | os.PathLike):
        names, where = read_names(source, classes), os.fspath(source)
    else:
        names, where = [str(name) for name in source], "names"
    if len(names) < classes:
        raise Error(
            f"has {len(names)} names, but the network has {classes} classes",
            where=where,
            hint="give one name for each class, each on its own line",
        )
    return names
