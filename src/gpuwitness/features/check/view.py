"""A check in a terminal: card by card, what was claimed beside what was proven."""

from collections.abc import Iterator

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from gpuwitness.features.check.results import CardResult, CheckResult
from gpuwitness.views.terminal import badge, details

FIGURES = {
    "arithmetic": ("Arithmetic", ""),
    "tflops": ("16-bit TFLOP/s", ",.0f"),
    "fp8_tflops": ("fp8 TFLOP/s", ",.0f"),
    "integer_tops": ("Integer Top/s", ",.0f"),
    "memory_gib": ("Memory, GiB", ",.1f"),
    "bandwidth_gbs": ("Bandwidth, GB/s", ",.0f"),
}


def heading(result: CheckResult) -> str:
    return "Proven" if result.figures_are_proven else "Recorded"


def rows(card: CardResult) -> Iterator[tuple[str, str, str, str]]:
    """Each figure's title, what was claimed, what was proven, and the share of the claim that this is."""
    for name, (title, form) in FIGURES.items():
        claimed, proven = getattr(card.claimed, name), getattr(card.proven, name)
        if claimed is not None or proven is not None:
            share = f"{proven / claimed:.0%}" if form and claimed and proven is not None else ""
            yield (
                title,
                format(claimed, form) if claimed else "-",
                format(proven, form) if proven else "-",
                share,
            )


@details.register
def _(result: CheckResult) -> Iterator[RenderableType]:
    for card in result.cards:
        held_to = f", held to {card.model}" if card.model else ""
        yield Text.assemble(f"\nCard {card.index}: {card.name}{held_to}: ", badge(card.verdict))
        table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
        for title in ("Claimed", heading(result), ""):
            table.add_column(title, justify="right")
        for row in rows(card):
            table.add_row(*map(Text, row))
        yield table
        if card.identity:
            yield Text(f"  Die: {card.identity.summary}")
        if card.links:
            yield Text(f"  Links, as the host reports: {card.links.summary}")
    yield Text()
    for reason in dict.fromkeys(card.identity.reason for card in result.cards if card.identity):
        if reason:
            yield Text(f"Why a die cannot be told: {reason}", "dim")
