"""A check in a terminal: card by card, its model's figures beside what was needed and what was proven."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rich import box
from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gpuwitness.features.check import facts
from gpuwitness.features.check.results import CardResult, CheckResult
from gpuwitness.views.terminal import badge, details

_FIGURES = {
    "arithmetic": "Arithmetic",
    "tflops": "16-bit TFLOP/s",
    "fp8_tflops": "fp8 TFLOP/s",
    "integer_tops": "Integer Top/s",
    "memory_gib": "Memory, GiB",
    "bandwidth_gbs": "Bandwidth, GB/s",
}


class Row(NamedTuple):
    name: str
    title: str
    catalog: str
    needed: str
    proven: str
    share: float | None
    """Of the catalog's figure."""
    alone: str


def heading(result: CheckResult) -> str:
    return "Proven" if result.figures_are_proven else "Recorded"


def rows(card: CardResult) -> Iterator[Row]:
    for name, title in _FIGURES.items():
        claimed, proven = getattr(card.claimed, name), getattr(card.proven, name)
        if claimed is None and proven is None:
            continue
        # With no model, the size of its memory is only the host's word.
        listed = claimed if card.model else None
        share = proven / listed if listed and isinstance(proven, float | int) else None
        needed = getattr(card.needed, name, None)
        alone = getattr(card.own, name, None)
        yield Row(
            name,
            title,
            shown(listed),
            shown(needed) if needed else "",
            shown(proven),
            share,
            shown(alone) if alone else "",
        )


def shown(figure: float | str | None) -> str:
    if not figure or isinstance(figure, str):
        return str(figure or "-")
    return f"{figure:,.1f}" if figure < 100 else f"{figure:,.0f}"


def _listed(pairs: Iterable[tuple[str, str]], indent: int = 0) -> RenderableType:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for title, text in pairs:
        grid.add_row(Text(f"{title}:"), Text(text))
    return Padding.indent(grid, indent)


@details.register
def _(result: CheckResult) -> Iterator[RenderableType]:
    several = len(result.cards) > 1
    yield _listed([("Host", result.target), *facts.of_host(result)])
    for card in result.cards:
        held_to = f", held to {card.model}" if card.model else ""
        yield Text.assemble(f"\nCard {card.index}: {card.name}{held_to}: ", badge(card.verdict))
        table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
        for title in ("Catalog", "Needed", heading(result), "", *["Alone"] * several):
            table.add_column(title, justify="right")
        for row in rows(card):
            share = "" if row.share is None else f"{row.share:.0%}"
            table.add_row(
                *map(Text, (row.title, row.catalog, row.needed, row.proven, share, *[row.alone] * several))
            )
        yield table
        yield _listed(facts.of_card(card), 2)
    yield Text(f"\n{facts.caveats(result)}", "dim")
    for reason in dict.fromkeys(card.identity.reason for card in result.cards if card.identity):
        if reason:
            yield Text(f"Why a die cannot be told: {reason}", "dim")
