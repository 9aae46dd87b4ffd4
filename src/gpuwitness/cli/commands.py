"""The commands of every feature, as one program. Each imports its work when called, so --help is quick."""

from typing import Annotated

import typer

from gpuwitness import features
from gpuwitness.cli.demo.command import demo


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print("gpuwitness", metadata.version("gpuwitness"))
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Exit codes: 0 pass, 1 fail, 2 error, 3 degraded, 4 inconclusive."""


def program() -> typer.Typer:
    app = typer.Typer(
        help="Know what a GPU is and what it did, without trusting its owner and without owning one.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_root)
    for name, command in {"demo": demo, **features.commands()}.items():
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


app = program()
