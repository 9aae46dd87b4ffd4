"""`identify`, `cards` and `leaks` in a terminal."""

from collections.abc import Iterable, Iterator

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from gpuwitness.core.text import printable
from gpuwitness.features.identity.cards import CardsResult
from gpuwitness.features.identity.evaluate import Evaluation
from gpuwitness.features.identity.identify import IdentifyResult
from gpuwitness.features.identity.leaks import LeaksResult, Mode
from gpuwitness.features.identity.matching import SCORE_SCALE
from gpuwitness.features.identity.store import Enrolled
from gpuwitness.views.terminal import details
from gpuwitness.workloads.die.layout import READING_VERSION

_READOUTS = {
    "numbers_only": "block order",
    "per_sm": "SM order",
    "floor_plan": "L2 latency",
    "lost_cycles": "lost cycles",
    "fused": "combined",
}


def _readout(name: str) -> str:
    return _READOUTS.get(name, name)


def _table(titles: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in titles:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if cell is None else printable(str(cell))) for cell in row))
    return table


@details.register
def _(result: IdentifyResult) -> Iterator[RenderableType]:
    for card in result.cards:
        yield Text(f"\nCard {card.index}: {card.name}: {card.identity.summary}")
        if readouts := card.identity.readouts:
            each = ", ".join(f"{_readout(name)} {score:.2f}" for name, score in readouts.items())
            yield Text(
                f"  Score against the nearest card: {card.identity.score:.2f}, the mean of\n  {each}", "dim"
            )
    if any(card.identity.readouts for card in result.cards):
        yield Text(f"\nScores: {SCORE_SCALE}.", "dim")
    yield Text()


def _model(card: Enrolled) -> str:
    return card.model if card.probe == READING_VERSION else f"{card.model} (probe {card.probe})"


@details.register
def _(result: CardsResult) -> Iterator[RenderableType]:
    if result.cards:
        rows = ((c.id, c.name, _model(c), c.readings, c.last_seen[:10], c.last_target) for c in result.cards)
        yield _table(("Id", "Name", "Model", "Readings", "Last seen", "Host"), rows)


@details.register
def _(result: Evaluation) -> Iterator[RenderableType]:
    if not (result.accuracy_interval and result.new_card_interval):
        return
    between = "{:.1%} to {:.1%}".format
    rows = [
        ("Known card recognised", f"{result.accuracy:.1%}", between(*result.accuracy_interval)),
        ("Unknown card called new", f"{result.new_card_rate:.1%}", between(*result.new_card_interval)),
        ("False matches", result.false_matches, f"under {result.false_match_bound:.1%} of cards"),
        ("p-value, by permutation", f"{result.permutation_p:.4f}", ""),
        *(
            (f"Identifying bits: {model}", bits and round(bits), "")
            for model, bits in result.capacity_bits.items()
        ),
    ]
    yield _table((f"{result.readings} readings of {result.cards} cards", "", "95% confidence"), rows)
    yield Text()
    yield _table(
        ("Signal", "Nearest is right", "AUC", "Equal error rate"),
        (
            (
                _readout(name),
                f"{each.nearest_right:.1%}",
                f"{each.auc:.4f}",
                f"{each.equal_error_rate:.1%}",
            )
            for name, each in result.readouts.items()
        ),
    )


@details.register
def _(result: LeaksResult) -> Iterator[RenderableType]:
    def said(mode: Mode) -> str:
        if mode.nearest_right is not None:
            return f"{mode.shown} ({mode.nearest_right:.0%} right)"
        return f"{mode.shown} ({mode.varied:.1%} of outputs)" if mode.varied else mode.shown

    yield _table(
        ("Operator", "Default", "Deterministic", "Time ratio"),
        (
            (each.name, said(each.stock), said(each.deterministic), each.cost and f"{each.cost:.1f}x")
            for each in result.operators
        ),
    )
