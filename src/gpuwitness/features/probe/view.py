"""A probe in a terminal: each format's design, then each call's order."""

from collections.abc import Iterator

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from gpuwitness.core.text import printable
from gpuwitness.features.probe.kind import COLUMNS_EXPLAINED, ProbeResult, title
from gpuwitness.features.probe.orders import describe
from gpuwitness.views.terminal import details


@details.register
def _(result: ProbeResult) -> Iterator[RenderableType]:
    columns = ("Format", "Block", "Fraction bits", "Kept bits", "Floor", "Rounding")
    designs = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    orders = Table("Call", "Order of adding", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for each in result.outcomes:
        name, status = Text(title(each.call)), Text(each.status.replace("-", " "))
        if found := each.parameters:
            values = found.length, found.fraction_bits, found.keep_bits, found.floor, found.rounding
            designs.add_row(name, *(Text("not observable" if v is None else str(v)) for v in values))
        elif each.call.engine == "chain":
            designs.add_row(name, "", status)
        if each.call.engine != "chain" or (each.order and (each.order.slice or each.order.input_rounding)):
            orders.add_row(name, Text(describe(each.order)) if each.order else status)
    yield Text(f"\nCard 0: {result.card}")
    yield from (designs, Text(COLUMNS_EXPLAINED, "dim"), Text(), orders, Text())
    if result.profile:
        count = sum(each.confirmed_outputs for each in result.outcomes)
        yield Text(f"The profile predicts every bit of {count:,} fresh outputs.")
        yield Text(f"Built-in profiles that agree: {', '.join(result.matches) or 'none'}.")
    if result.profile_file:
        yield Text(f"Profile: {printable(result.profile_file, 4000)}")
