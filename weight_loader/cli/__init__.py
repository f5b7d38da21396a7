"""The command: parsing and printing only."""

import sys
import warnings
from collections.abc import Collection
from importlib import import_module
from typing import Annotated

import typer

from .. import __version__
from ..errors import WeightLoaderError
from .output import complain

# Each command's module imports torch, so the list of commands is printed without them.
_COMMANDS = {
    "load": "Load a checkpoint, and report how fast that was and which I/O path it took.",
    "inspect": "Show what a checkpoint or an adapter holds.",
    "verify": "Read a whole checkpoint and check it.",
    "convert": "Write a checkpoint in another format or dtype, quantised, or with adapters fused.",
    "warm-start": "Carry trained values over to a model whose features or vocabulary changed.",
    "doctor": "Show what this machine offers a load, and what would slow it down.",
}


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"weight-loader {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Load, inspect, check and convert model weights."""


def _build_app(runnable: Collection[str]) -> typer.Typer:
    """The other commands are only listed."""
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # importing its renderer would double the time that --help takes
    )
    for name, summary in _COMMANDS.items():
        if name in runnable:
            app.command(name)(import_module(f".{name.replace('-', '_')}", __name__).command)
        else:
            app.command(name, short_help=summary)(lambda: None)
    return app


def __getattr__(name: str) -> typer.Typer:
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _build_app(_COMMANDS)


def main(arguments: list[str] | None = None) -> None:
    """A user's error is one message and exit status 1, never a traceback."""
    arguments = sys.argv[1:] if arguments is None else arguments
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: complain("warning", str(message))
        try:
            _build_app(arguments)(arguments, prog_name="weight-loader")
        except (WeightLoaderError, ValueError, OSError) as error:
            complain("error", str(error))
            sys.exit(1)
        except SystemExit as ending:
            sys.exit(1 if ending.code == 2 else ending.code)  # typer ends a usage error with 2
