"""A probe on a page: how the card adds."""

from collections.abc import Iterator

from gpuwitness.evidence.record import Record
from gpuwitness.features.probe.kind import COLUMNS_EXPLAINED, ProbeResult, title
from gpuwitness.features.probe.orders import describe
from gpuwitness.views.page_parts import Section, table


def sections(result: ProbeResult, record: Record) -> Iterator[Section]:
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
        f"The profile predicts every bit of {count:,} fresh outputs. "
        f"Built-in profiles that agree: {', '.join(result.matches) or 'none'}. {COLUMNS_EXPLAINED}"
        if result.profile
        else "No profile was recovered.",
        table=table(("", "Block", "Fraction bits", "Kept bits", "Floor", "Rounding"), designs),
    )
    if orders:
        yield Section("The library's order of adding", table=table(("Call", "Order"), orders))
