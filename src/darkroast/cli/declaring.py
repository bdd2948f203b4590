"""Declaring a command's parameters as Typer does, without the time that importing it takes."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args


class Option:
    """What `typer.Option` would be given."""

    def __init__(self, *names: str, **details: Any) -> None:
        self.names, self.details = names, details


class Argument(Option):
    """What `typer.Argument` would be given."""


def with_parameters(
    function: Callable[..., None], parameters: list[inspect.Parameter]
) -> Callable[..., None]:
    """Have a function of keyword arguments present these parameters."""
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return function


def for_typer(command: Callable[..., None]) -> Callable[..., None]:
    import typer

    def translated(parameter: inspect.Parameter) -> inspect.Parameter:
        kind, declared = get_args(parameter.annotation)
        make: Any = typer.Argument if isinstance(declared, Argument) else typer.Option
        return parameter.replace(
            annotation=Annotated[kind, make(*declared.names, **declared.details)]
        )

    wrapper = functools.wraps(command)(lambda **arguments: command(**arguments))
    parameters = inspect.signature(command).parameters.values()
    return with_parameters(wrapper, list(map(translated, parameters)))
