"""The `graphc` command. Whatever a user can get wrong ends in one line and a non-zero status."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

import typer

from graphc._startup import INTERRUPTED
from graphc._version import __version__
from graphc.charlm import commands as charlm_commands
from graphc.cli.bench.command import bench
from graphc.errors import GraphcError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(charlm_commands.app, name="charlm")
app.command()(bench)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """Write a model as the textbook does, and train it fast."""
    if version:
        print(f"graphc {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def _say(kind: str, message: object) -> None:
    with suppress(OSError):  # the terminal may be gone, and a warning must not end a run
        print(f"{kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _say("warning", message)


def _drop_unwritable_output() -> None:
    """Discard output that cannot be written. Python would retry at exit, and change the exit status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A console may lack a model's characters. Line buffering makes a failure to write show where it can be told.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return app(arguments, prog_name="graphc", standalone_mode=False) or 0
    except KeyboardInterrupt:
        return INTERRUPTED
    except typer.TyperException as error:
        _say("error", error.format_message())
        return error.exit_code
    except OSError as error:
        _say("error", f"{error.filename}: {error.strerror}" if error.filename else error)
    except MemoryError as error:
        _say("error", f"out of memory. {error}")
    except GraphcError as error:
        _say("error", error)
    finally:
        _drop_unwritable_output()
    return 1
