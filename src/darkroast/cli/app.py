"""The commands, put together. Each imports what it needs when it runs, to start quickly."""

import importlib
import inspect
from collections.abc import Sequence
from typing import Annotated

import typer

from darkroast.cli import output
from darkroast.cli.help import HELP_FLAGS, Command, Commands
from darkroast.cli.options import with_loading_flags
from darkroast.version import __version__

# Each command's heading in the help, and its function in this package.
COMMANDS = {
    "demo": ("Run", "training.demo"),
    "zoo": ("Run", "zoo.zoo"),
    "info": ("Run", "describing.info"),
    "detect": ("Run", "running.detect"),
    "classify": ("Run", "running.classify"),
    "time": ("Run", "describing.time"),
    "new": ("Train", "datasets.new"),
    "check": ("Train", "datasets.check"),
    "anchors": ("Train", "datasets.anchors"),
    "train": ("Train", "training.train"),
    "eval": ("Train", "evaluating.evaluate"),
    "dump": ("Port", "porting.dump"),
    "diff": ("Port", "porting.diff"),
    "convert": ("Port", "porting.convert"),
}


def _show_version(wanted: bool) -> None:
    if wanted:
        output.result(f"darkroast {__version__}")
        raise typer.Exit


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


def make_app(arguments: Sequence[str] = ()) -> typer.Typer:
    """The program, with only the command that the arguments name if they name one."""
    app = typer.Typer(
        cls=Commands,
        callback=darkroast,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": HELP_FLAGS, "max_content_width": 100},
    )
    for name in COMMANDS.keys() & arguments[:1] or COMMANDS:
        panel, home = COMMANDS[name]
        module, _, function = home.rpartition(".")
        command = getattr(importlib.import_module(f"darkroast.cli.{module}"), function)
        loads = "loading" in inspect.signature(command).parameters
        app.command(name, cls=Command, rich_help_panel=panel)(
            with_loading_flags(command) if loads else command
        )
    for name in ("darknet", "caffe"):
        app.command(name, rich_help_panel="Migrate", help=f"Stand in for the {name} program.")(
            _stand_in
        )
    return app
