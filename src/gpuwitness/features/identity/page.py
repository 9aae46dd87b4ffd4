"""Which die a card has, and what gives it away, on a page."""

from collections.abc import Iterator

from gpuwitness.core.text import counted
from gpuwitness.evidence.record import Record
from gpuwitness.features.identity.identify import IdentifyResult
from gpuwitness.features.identity.leaks import LeaksResult
from gpuwitness.features.identity.matching import SCORE_SCALE
from gpuwitness.views.page_parts import Section, table


def identify_sections(result: IdentifyResult, record: Record) -> Iterator[Section]:
    rows = (
        [
            f"{card.index}: {card.name}",
            card.identity.outcome.replace("-", " "),
            card.identity.name or card.identity.id or "-",
            "-" if card.identity.score is None else f"{card.identity.score:.2f}",
        ]
        for card in result.cards
    )
    yield Section(
        f"Dies at {result.target}",
        f"A score is against the nearest known card: {SCORE_SCALE}.",
        table=table(("Card", "Reads as", "Die", "Score"), rows),
    )


def leaks_sections(result: LeaksResult, record: Record) -> Iterator[Section]:
    rows = ((each.name, each.stock.shown, each.deterministic.shown) for each in result.operators)
    yield Section(
        f"What each operator's output shows of {counted(result.cards, 'card')}",
        table=table(("", "Default", "Deterministic"), rows),
    )
