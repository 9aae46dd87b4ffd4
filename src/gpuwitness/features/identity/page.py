"""What a card is, on a page: how it adds, and which die it has."""

from collections.abc import Iterator

from gpuwitness.evidence.record import Record
from gpuwitness.features.identity.identify import IdentifyResult
from gpuwitness.features.identity.leaks import LeaksResult
from gpuwitness.features.probe.kind import ProbeResult, title
from gpuwitness.features.probe.orders import describe
from gpuwitness.views.page_parts import Section, table


def probe_sections(result: ProbeResult, record: Record) -> Iterator[Section]:
    designs, orders = [], []
    for each in result.outcomes:
        if found := each.parameters:
            values = found.length, found.fraction_bits, found.keep_bits, found.floor, found.rounding
            designs.append([title(each.call), *("-" if value is None else str(value) for value in values)])
        if each.call.engine != "chain" or not each.parameters:
            orders.append([title(each.call), describe(each.order) if each.order else each.status])
    count = sum(each.confirmed_outputs for each in result.outcomes)
    yield Section(
        f"How the {result.card} at {result.target} adds",
        f"What was recovered gives every bit of {count:,} fresh outputs. "
        f"Built-in profiles that agree: {', '.join(result.matches) or 'none'}."
        if result.profile
        else "No profile was recovered.",
        table=table(("", "Block", "Fraction bits", "Kept bits", "Floor", "Rounding"), designs),
    )
    if orders:
        yield Section("The library's order", table=table(("Call", "Order"), orders))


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
        "A score is against the nearest known card: 1 for equal readings, and 0 for two typical cards.",
        table=table(("Card", "Reads as", "Die", "Score"), rows),
    )


def leaks_sections(result: LeaksResult, record: Record) -> Iterator[Section]:
    rows = ((each.name, each.stock.shown, each.deterministic.shown) for each in result.operators)
    yield Section(
        f"What each operator's output shows of {result.cards} cards",
        table=table(("", "Stock", "Deterministic"), rows),
    )
