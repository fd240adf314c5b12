"""The entry point: its commands, and one line and an exit code for each failure."""

import os
import sys
import warnings

import click
import typer

from securefed.cli.audit import audit
from securefed.cli.deploy import join, keygen, ledger, serve, status
from securefed.cli.init import init
from securefed.cli.predict import predict
from securefed.cli.run import run
from securefed.cli.sweep import sweep
from securefed.errors import InputError, SecureFedError

app = typer.Typer(
    help="Train remaining-useful-life models together without sharing data.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (run, sweep, predict, audit, init, keygen, serve, join, status, ledger):
    app.command()(command)


def execute(arguments: list[str]) -> int:
    """Run one command line, and give its exit code."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: typer.echo(f"warning: {message}", err=True)
            return app(arguments or ["--help"], prog_name="securefed", standalone_mode=False) or 0
    except click.Abort:
        return 130
    except click.ClickException as error:
        message, code = error.format_message(), 2
    except (SecureFedError, OSError) as error:
        message, code = str(error), 2 if isinstance(error, InputError) else 1
    except MemoryError:
        message, code = "this machine has too little memory: use less data or a smaller model", 1
    typer.echo(f"error: {' '.join(message.splitlines())}", err=True)
    return code


def main() -> None:
    # The models are so small that more threads mostly wait for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    sys.exit(execute(sys.argv[1:]))
