"""Command lines with single-dash flags, whose mistakes become our errors."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from darkroast.cli import output
from darkroast.errors import Error, suggest


@dataclass(frozen=True)
class Verb:
    """`usage` names the positional arguments, optional ones in brackets. A flag's default
    gives its type.
    """

    run: Callable[[argparse.Namespace], None]
    usage: str = ""
    flags: Mapping[str, Any] = field(default_factory=dict)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(message, hint=" ".join(self.format_usage().split()))


def _truth(text: str) -> bool:
    return text.lower() not in ("false", "0", "no")


def dispatch(
    program: str, verbs: Mapping[str, Verb], arguments: Sequence[str], example: str
) -> None:
    name = next(
        (name for name in verbs if name.split() == list(arguments[: len(name.split())])), None
    )
    if name is None:
        if arguments and not {"-h", "-help", "--help"} & set(arguments):
            asked = " ".join(
                arguments[: 2 if any(verb.startswith(f"{arguments[0]} ") for verb in verbs) else 1]
            )
            raise Error(f"{program} {asked} is not supported", hint=suggest(asked, verbs))
        lines = (
            f"  {name} {verb.usage} {' '.join(f'[-{flag}]' for flag in verb.flags)}"
            for name, verb in verbs.items()
        )
        output.result(
            "\n".join(
                [
                    f"Usage: darkroast {program} VERB ...",
                    "",
                    *lines,
                    "",
                    f"Example: darkroast {program} {example}",
                ]
            )
        )
        return
    verb, parser = verbs[name], _Parser(f"darkroast {program} {name}", allow_abbrev=False)
    for word in verb.usage.split():
        parser.add_argument(word.strip("[]").lower(), nargs="?" if word.startswith("[") else None)
    for flag, default in verb.flags.items():
        if default is False:
            parser.add_argument(f"-{flag}", f"--{flag}", action="store_true")
        else:
            parser.add_argument(
                f"-{flag}",
                f"--{flag}",
                type=str if default is None else type(default),
                default=default,
            )
    rest = []
    for argument in arguments[len(name.split()) :]:
        flag, equals, value = argument.lstrip("-").partition("=")
        is_flag = argument.startswith("-") and flag[:1].isalpha()
        if is_flag and flag not in (*verb.flags, "h", "help"):
            raise Error(
                f"{program} {name} -{flag} is not supported",
                hint=suggest(f"-{flag}", (f"-{f}" for f in verb.flags)),
            )
        is_switch = is_flag and equals and verb.flags[flag] is False  # as in --shuffle=true
        rest += [f"-{flag}"] * _truth(value) if is_switch else [argument]
    verb.run(parser.parse_intermixed_args(rest))
