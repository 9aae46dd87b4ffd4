"""What `inspect` found, in a terminal."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from gpuwitness.core.text import counted, printable
from gpuwitness.features.inspection.result import Draw, Inspection, Share, Use, percent
from gpuwitness.views.terminal import details

_NEEDS_RECEIPT = "Reproduced only if `record --stock` finds their order of adding on a card"


def _section(title: str, rows: Iterable[Sequence[str]]) -> Iterator[RenderableType]:
    cells = [[Text(printable(cell, 500)) for cell in row] for row in rows]
    yield Text(f"\n{title}{':' if cells else ': none.'}", "bold")
    if cells:
        table = Table(*(Column(overflow="fold") for _ in cells[0]), box=None, show_header=False)
        for row in cells:
            table.add_row(*row)
        yield table


def _shares(rows: Sequence[Share]) -> Iterator[RenderableType]:
    """Under each setting, the lines that it governs."""
    for cause in dict.fromkeys((row.precision, row.setting, row.set_at) for row in rows):
        own = [row for row in rows if (row.precision, row.setting, row.set_at) == cause]
        precision, setting, set_at = cause
        where = f", at {set_at}" if set_at else " (the default)" * setting.startswith("torch.")
        yield Text(printable(f"{percent(sum(row.share for row in own))} {precision}: {setting}{where}", 500))
        for row in own:
            yield Text(f"  {percent(row.share):>6}  {printable(row.line)}  {row.operator}")


def _cards(draw: Draw) -> str:
    if draw.alike is None:
        return "not modelled"
    if len(draw.alike) == 1:
        return "the same on every card"
    groups = " | ".join(", ".join(group) for group in draw.alike)
    crowded = any(len(group) > 1 for group in draw.alike)
    text = f"differs between {groups}" if crowded else "differs between any two kinds of card"
    return text + " (shifted by an earlier draw)" * draw.shifted


def _use(use: Use) -> tuple[str, ...]:
    return use.line, use.operator, use.reason


@details.register
def _(result: Inspection) -> Iterator[RenderableType]:
    extent = counted(result.steps, "step") if result.steps else "The operators"
    yield Text(f"{extent} of {printable(result.script)}, as stock PyTorch would run them on a card.")
    shares = ", ".join(f"{percent(share)} {name}" for name, share in result.precisions.items())
    yield Text(f"\nMultiply-adds: {shares or 'none'}.", "bold")
    yield from _shares(result.products)
    if "tf32" in result.precisions:
        yield Text("The tf32 share is an upper bound: a library may keep some of it in float32.")
    if result.reduced_reductions:
        yield Text("\nPartial sums that may be rounded to 16 bits:", "bold")
        yield from _shares(result.reduced_reductions)
    yield from _section(
        "Random draws on the card, and the largest size of each",
        ((draw.line, draw.operator, f"{draw.most_elements:,}", _cards(draw)) for draw in result.draws),
    )
    yield from _section("Operators that are not deterministic", map(_use, result.nondeterministic))
    yield from _section(
        "Operators that `record` and `predict` do not support without --stock", map(_use, result.unsupported)
    )
    if stock := result.stock:
        answer = {True: "can reproduce", False: "cannot reproduce", None: "could not be tried on"}[
            stock.followed
        ]
        yield Text(f"\nWith --stock (PyTorch's own kernels), a CPU {answer} this run.", "bold")
        yield from [Text(printable(stock.cut_short, 500))] if stock.cut_short else ()
        for title, uses in (("Not reproduced", stock.unfollowed), (_NEEDS_RECEIPT, stock.needs_receipt)):
            yield from _section(title, map(_use, uses)) if uses else ()
    yield Text()
