"""Results in a terminal. Only `Text` reaches the console, so a host's words are never read as markup."""

import functools
import importlib
import sys
from collections.abc import Iterable
from typing import TextIO

from rich.console import Console, RenderableType
from rich.text import Text

from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Result, Verdict

_COLOURS = {
    Verdict.PASS: "green",
    Verdict.FAIL: "red",
    Verdict.DEGRADED: "yellow",
    Verdict.ERROR: "red",
    Verdict.INCONCLUSIVE: "magenta",
}
_MESSAGE_CHARS = 4000
# The module that registers each kind of result's details. It is imported only when one is shown.
_VIEWS = {
    **dict.fromkeys(("BenchResult", "Differential", "OwnResult"), "gpuwitness.features.bench.view"),
    "CheckResult": "gpuwitness.features.check.view",
    "Audit": "gpuwitness.features.receipts.view",
    "Comparison": "gpuwitness.features.receipts.view",
    "DemoResult": "gpuwitness.cli.demo.view",
    "CardsResult": "gpuwitness.features.identity.view",
    "Evaluation": "gpuwitness.features.identity.view",
    "IdentifyResult": "gpuwitness.features.identity.view",
    "Inspection": "gpuwitness.features.inspection.view",
    "LeaksResult": "gpuwitness.features.identity.view",
    "WatchResult": "gpuwitness.features.watch.view",
    "FleetResult": "gpuwitness.features.fleet.view",
    "ProbeResult": "gpuwitness.features.probe.view",
    "ReceiptResult": "gpuwitness.features.receipts.view",
}


def badge(verdict: Verdict) -> Text:
    return Text(verdict.value, f"bold {_COLOURS[verdict]}")


@functools.singledispatch
def details(result: Result) -> Iterable[RenderableType]:
    """What stands between the verdict and the findings. A kind of result registers its own."""
    return ()


def view(result: Result) -> Iterable[RenderableType]:
    if module := _VIEWS.get(type(result).__name__):
        importlib.import_module(module)
    return details(result)


def rendered(result: Result) -> tuple[TextIO, str]:
    """The stream on which a result belongs, and its text as suits that stream."""
    is_error = type(result) is Result and result.verdict is Verdict.ERROR
    console = Console(highlight=False, stderr=is_error)
    with console.capture() as captured:
        (_show_error if is_error else _show)(console, result)
    return sys.stderr if is_error else sys.stdout, captured.get()


def _show_error(console: Console, result: Result) -> None:
    for finding in result.findings:
        line = Text.assemble(badge(result.verdict), ": ", printable(finding.message, _MESSAGE_CHARS))
        console.print(line, soft_wrap=True)


def _show(console: Console, result: Result) -> None:
    console.print(Text.assemble("Verdict: ", badge(result.verdict), " (simulated)" * result.simulated))
    for part in view(result):
        console.print(part)
    for finding in result.findings:
        mark = Text("note", "dim") if finding.verdict is Verdict.PASS else badge(finding.verdict)
        card = "" if finding.card is None else f"card {finding.card}: "
        message = printable(finding.message, _MESSAGE_CHARS)
        console.print(Text.assemble(mark, ": ", card, message), soft_wrap=True)
    if result.record:
        console.print(Text(f"Record: {printable(result.record, _MESSAGE_CHARS)}"), soft_wrap=True)
