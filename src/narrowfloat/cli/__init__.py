"""The `narrowfloat` command. Each subcommand is one module, a thin wrapper around a library function."""

from functools import partial
from typing import Annotated

import typer

from narrowfloat.cli import compare, convert, exits, generate, info, inspect, options, quantize
from narrowfloat.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _command in (quantize.quantize, convert.convert, inspect.inspect, compare.compare, generate.generate, info.info):
    app.command(cls=options.Command)(_command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"narrowfloat {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """FP8, FP6 and FP4 tensors on the hardware you have."""


def main() -> None:
    """Runs the command. The exit status is 0, 1 (failure), 2 (usage error), or 128 plus the number of a signal."""
    exits.run(partial(app, prog_name="narrowfloat"))
