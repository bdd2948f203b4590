"""The commands, put together. Each imports what it needs when it runs, to start quickly."""

from collections.abc import Callable
from typing import Annotated

import typer

from darkroast.cli import datasets, describing, evaluating, output, porting, running, training
from darkroast.cli.options import with_loading_flags
from darkroast.version import __version__

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown")


def _show_version(wanted: bool) -> None:
    if wanted:
        output.result(f"darkroast {__version__}")
        raise typer.Exit


@app.callback()
def darkroast(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
    traceback: Annotated[
        bool, typer.Option("--traceback", help="Show where an error came from.")
    ] = False,
) -> None:
    """Run, train, debug and convert Darknet and Caffe networks from their own files.

    Exit status: 0 done, 1 a comparison or check found differences, 2 the input was refused.
    """


def _stand_in() -> None:
    """Never called: `main` hands these commands their arguments unparsed."""


def _add(panel: str, command: Callable[..., None], name: str | None = None) -> None:
    app.command(name, rich_help_panel=panel)(command)


_add("Run", training.demo)
_add("Run", with_loading_flags(describing.info))
_add("Run", with_loading_flags(running.detect))
_add("Run", with_loading_flags(running.classify))
_add("Run", with_loading_flags(describing.time))
_add("Train", datasets.new)
_add("Train", datasets.check)
_add("Train", datasets.anchors)
_add("Train", training.train)
_add("Train", with_loading_flags(evaluating.evaluate), "eval")
_add("Port", with_loading_flags(porting.dump))
_add("Port", with_loading_flags(porting.diff))
_add("Port", with_loading_flags(porting.convert))
for _program in ("darknet", "caffe"):
    app.command(_program, rich_help_panel="Migrate", help=f"Stand in for the {_program} program.")(
        _stand_in
    )
