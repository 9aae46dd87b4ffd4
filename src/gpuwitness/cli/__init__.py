"""The command line: one thin file a command. Each imports its work when called, so that --help is quick."""

import itertools
import os
import sys
import traceback
from typing import Annotated

import typer

from gpuwitness.cli.demo import command as demo
from gpuwitness.features.bench import cli as bench
from gpuwitness.features.check import cli as check
from gpuwitness.features.fleet import cli as fleet
from gpuwitness.features.identity import cli as identify
from gpuwitness.features.identity import cli_cards as cards
from gpuwitness.features.identity import cli_leaks as leaks
from gpuwitness.features.inspection import cli as inspect
from gpuwitness.features.probe import cli as probe
from gpuwitness.features.receipts import cli as predict
from gpuwitness.features.receipts import cli_record as record
from gpuwitness.features.receipts import cli_replay as replay
from gpuwitness.features.report import cli as report
from gpuwitness.features.verify import cli as verify
from gpuwitness.features.verify import cli_compare as compare
from gpuwitness.features.verify import cli_key as key
from gpuwitness.features.verify import cli_seal as seal
from gpuwitness.features.watch import cli as watch
from gpuwitness.views import output

app = typer.Typer(
    help="Know what a GPU is and what it did, without trusting its owner and without owning one.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print("gpuwitness", metadata.version("gpuwitness"))
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Exit codes: 0 pass, 1 fail, 2 error, 3 degraded, 4 inconclusive."""


app.command()(demo.demo)
app.command()(check.check)
app.command()(identify.identify)
app.add_typer(cards.app, name="cards")
app.command()(leaks.leaks)
app.command()(fleet.fleet)
app.command()(bench.bench)
app.command()(probe.probe)
app.command()(inspect.inspect)
app.command()(predict.predict)
app.command()(record.record)
app.command()(compare.compare)
app.command()(replay.replay)
app.command()(watch.watch)
app.command()(verify.verify)
app.command()(report.report)
app.command()(seal.seal)
app.command()(key.key)


def main() -> None:
    # Or else NumPy's import leaves a thread spinning on every core for a tenth of a second.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    arguments = sys.argv[1:]
    as_json = "--json" in itertools.takewhile("--".__ne__, arguments)
    try:
        sys.exit(app(arguments, "gpuwitness", standalone_mode=not as_json))
    except typer.TyperException as error:
        output.refuse("bad-usage", error.format_message(), as_json)
    except Exception as error:
        # Python's own exit code for a crash is 1, which here accuses a host.
        traceback.print_exc()
        output.refuse("internal-error", f"This is a bug in gpuwitness; please report it: {error!r}", as_json)
