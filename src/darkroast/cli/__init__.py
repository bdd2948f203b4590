"""The `darkroast` command. Its commands only parse, call and print."""

import os
import sys
import warnings

from darkroast.cli import output
from darkroast.errors import Error, Notice

REFUSED = 2
LATEST = "latest"


def main() -> None:
    arguments = sys.argv[1:]
    warnings.showwarning = output.show_warning
    warnings.simplefilter("default", Notice)
    try:
        if arguments[:1] in (["darknet"], ["caffe"]):
            # These keep their originals' single-dash flags, so they bypass our parser.
            from darkroast.cli.stand_ins import run_stand_in

            run_stand_in(arguments[0], arguments[1:])
        else:
            from darkroast.cli.app import make_app

            make_app(arguments)(_with_resume_value(arguments), prog_name="darkroast")
    except (Error, MemoryError) as error:
        if "--traceback" in arguments or os.environ.get("DARKROAST_TRACEBACK"):
            raise
        output.say(f"error: {error if isinstance(error, Error) else f'out of memory: {error}'}")
        sys.exit(REFUSED)


def _with_resume_value(arguments: list[str]) -> list[str]:
    """`--resume` may stand alone, which the parser cannot express."""
    result = []
    for argument, following in zip(arguments, [*arguments[1:], "-"]):
        is_bare = following.startswith("-") or following.endswith((".cfg", ".prototxt"))
        result.append(f"--resume={LATEST}" if argument == "--resume" and is_bare else argument)
    return [argument for argument in result if argument != "--traceback"]
