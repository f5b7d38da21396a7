"""The command: parsing and printing only."""

import sys
import warnings

import typer

from ..errors import WeightLoaderError
from . import convert, doctor, inspect, load, verify, warm_start
from .output import complain

app = typer.Typer(
    help="Load, inspect, check and convert model weights.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("load")(load.command)
app.command("inspect")(inspect.command)
app.command("verify")(verify.command)
app.command("convert")(convert.command)
app.command("warm-start")(warm_start.command)
app.command("doctor")(doctor.command)


def main(arguments: list[str] | None = None) -> None:
    """A user's error is one message and exit status 1, never a traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: complain("warning", str(message))
        try:
            app(arguments, prog_name="weight-loader")
        except (WeightLoaderError, ValueError, OSError) as error:
            complain("error", str(error))
            sys.exit(1)
        except SystemExit as ending:
            sys.exit(1 if ending.code == 2 else ending.code)  # typer ends a usage error with 2
