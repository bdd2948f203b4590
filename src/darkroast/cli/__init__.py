"""The `darkroast` command. Its commands only parse, call and print."""

import os
import sys
import warnings
from contextlib import AbstractContextManager

import darkroast.zoo
from darkroast.cli import output
from darkroast.errors import Error, Notice

REFUSED = 2
_INTERRUPTED = 130
LATEST = "latest"


def main() -> None:
    arguments = sys.argv[1:]
    warnings.showwarning = output.show_warning
    warnings.simplefilter("default", Notice)
    output.use_utf8_in_pipes()
    darkroast.zoo.progress = _showing_download
    try:
        if arguments[:1] in (["darknet"], ["caffe"]):
            # These keep their originals' single-dash flags, so they bypass our parser.
            from darkroast.cli.stand_ins import run_stand_in

            run_stand_in(arguments[0], arguments[1:])
        else:
            from darkroast.cli.app import make_app

            make_app(arguments)(_with_resume_value(arguments), prog_name="darkroast")
    except (Error, MemoryError, OSError) as error:
        if "--traceback" in arguments or os.environ.get("DARKROAST_TRACEBACK"):
            raise
        output.say(f"error: {_describe(error)}")
        sys.exit(REFUSED)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return f"out of memory: {error}" if isinstance(error, MemoryError) else str(error)


def _showing_download(name: str) -> AbstractContextManager[object]:
    from darkroast.cli.zoo import showing_download  # which would cost the stand-ins Typer's import

    return showing_download(name)


def _with_resume_value(arguments: list[str]) -> list[str]:
    """`--resume` may stand alone, which the parser cannot express."""
    result = []
    for argument, following in zip(arguments, [*arguments[1:], "-"]):
        is_bare = following.startswith("-") or following.endswith((".cfg", ".prototxt"))
        result.append(f"--resume={LATEST}" if argument == "--resume" and is_bare else argument)
    return [argument for argument in result if argument != "--traceback"]
