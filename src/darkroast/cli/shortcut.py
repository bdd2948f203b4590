"""Running `detect` and `classify` without Typer, which takes longer to start than a small net runs.

Only a plain, correct command line is taken. Help, mistakes and all else are left to Typer.
"""

import inspect
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, get_args

from darkroast.cli import running
from darkroast.cli.options import with_loading_flags

COMMANDS: dict[str, Callable[..., None]] = {"detect": running.detect, "classify": running.classify}
_INTERRUPTED = 130


def try_running(arguments: Sequence[str]) -> None:
    """Run the command and exit, or return without having done anything."""
    if not arguments or arguments[0] not in COMMANDS:
        return
    command = with_loading_flags(COMMANDS[arguments[0]])
    try:
        values = read(command, arguments[1:])
    except (KeyError, StopIteration, ValueError):
        return
    try:
        command(**values)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:  # as under `| head`; Python would complain as it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    sys.exit(0)


def read(command: Callable[..., None], arguments: Sequence[str]) -> dict[str, Any]:
    parameters = inspect.signature(command).parameters.values()
    flags = {f"--{p.name.replace('_', '-')}": p for p in parameters if p.default is not p.empty}
    values, plain, words = {p.name: p.default for p in flags.values()}, [], iter(arguments)
    for word in words:
        if not word.startswith("-"):
            plain.append(word)
            continue
        declared = get_args(flags[word].annotation)[0]
        kind = (*get_args(declared), declared)[0]  # the X of `X | None`
        if kind not in (bool, str, int, float):
            raise ValueError(word)
        values[flags[word].name] = True if kind is bool else kind(next(words))
    definition, weights, first, *more = plain
    return values | {"definition": definition, "weights": weights, "sources": [first, *more]}
