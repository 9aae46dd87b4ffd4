"""The demo's result, and how a terminal shows it."""

from collections.abc import Iterator

import msgspec
from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gpuwitness.core.verdict import Result, Verdict
from gpuwitness.views.terminal import badge, details, view


class Step(msgspec.Struct, frozen=True):
    title: str
    expected: Verdict
    command: str
    result: Result


class DemoResult(Result, frozen=True, kw_only=True):
    steps: tuple[Step, ...]


@details.register
def _(result: DemoResult) -> Iterator[RenderableType]:
    yield Text("Each verdict below was reached just now. A host named sim: is simulated.")
    for number, step in enumerate(result.steps, 1):
        yield Text.assemble((f"\n{number}. {step.title}: ", "bold"), badge(step.result.verdict))
        yield Text(f"   $ {step.command}", "dim")
        if number == 1:
            yield from (Text(f"   {card.name}") for card in getattr(step.result, "cards", ()))
            yield from (Padding.indent(part, 3) for part in view(step.result) if isinstance(part, Table))
        for finding in step.result.findings[:1] if step.result.verdict is not Verdict.PASS else ():
            yield Padding.indent(Text(finding.message), 3)
    yield Text("\nWith a real host: gpuwitness check ssh://user@host --expect 1xH100")
