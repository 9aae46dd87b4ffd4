"""What every command shares: its common options, progress on stderr, one result on stdout, the exit code."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from gpuwitness.views.streams import Concluded

if TYPE_CHECKING:
    from gpuwitness.core.progress import Progress
    from gpuwitness.core.verdict import Result

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Out = Annotated[Path | None, typer.Option(help="Where to write the record.", metavar="FILE")]
PolicyFile = Annotated[
    Path | None,
    typer.Option("--policy", help="A TOML file that changes what a card must prove.", metavar="FILE"),
]
Target = Annotated[
    str,
    typer.Argument(
        help='local, ssh://user@host:port, "ssh -p 2222 user@host" or exec:COMMAND. With no GPU, try '
        "sim:honest, sim:renamed or sim:memory-held; sim:list names them all."
    ),
]
Script = Annotated[Path, typer.Argument(help="A PyTorch script, as it is.", metavar="SCRIPT", readable=False)]
Outputs = Annotated[
    list[Path] | None,
    typer.Option(
        "--output", help="A file that a receipt's run should have written.", metavar="FILE", readable=False
    ),
]
Arguments = Annotated[list[str] | None, typer.Argument(help="The script's own.", metavar="[-- ARGUMENTS]")]
Keys = Annotated[
    list[str] | None,
    typer.Option("--key", help="Trust this signer, as well as yourself. May be repeated.", metavar="KEY"),
]
Python = Annotated[str | None, typer.Option(help="The host's Python interpreter.", metavar="PATH")]
Simulate = Annotated[
    str | None,
    typer.Option(
        help="Reach the target, but simulate its cards, as sim:NAME does. For testing a connection.",
        metavar="NAME",
    ),
]


@contextmanager
def progress_bar() -> Iterator["Progress"]:
    """A bar on a terminal; elsewhere, one line for each new task."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    columns = (bars.TextColumn("{task.description}", markup=False), bars.BarColumn())
    with bars.Progress(
        *columns,
        bars.TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as bar:
        row = bar.add_task("", total=None)

        def update(task: str, done: int, total: int) -> None:
            if not console.is_terminal and task != bar.tasks[0].description:
                print(task, file=sys.stderr)
            bar.update(row, description=task, completed=done, total=total)

        yield update


def run(
    job: Callable[["Progress"], "Result"],
    as_json: bool,
    next_step: Callable[["Result"], str | None] = lambda _: None,
) -> NoReturn:
    """Does a command's job, prints its result or its error, and exits with the verdict's code.

    `next_step` gives a last line for a person to read.
    """
    from gpuwitness.core.errors import WitnessError
    from gpuwitness.core.verdict import Result

    try:
        with progress_bar() as progress:
            result = job(progress)
    except WitnessError as error:
        result = Result(verdict=error.verdict, findings=(error.finding,))
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", *getattr(interrupt, "__notes__", ()), file=sys.stderr)
        raise
    finish(result, as_json, next_step(result))


def refuse(code: str, message: str, as_json: bool) -> NoReturn:
    from gpuwitness.core.verdict import Finding, Result, Verdict

    finish(Result(verdict=Verdict.ERROR, findings=(Finding(code, message, Verdict.ERROR),)), as_json)


def finish(result: "Result", as_json: bool, last_line: str | None = None) -> NoReturn:
    import msgspec

    from gpuwitness.views.terminal import rendered

    stream, text = (
        (sys.stdout, f"{msgspec.json.encode(result).decode()}\n") if as_json else rendered(result, last_line)
    )
    stream.write(text)
    raise Concluded(result.verdict.exit_code)
