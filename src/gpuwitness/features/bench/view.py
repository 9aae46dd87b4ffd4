"""Benchmarks in a terminal: each figure beside its witnesses, a soak's curves, and differentials."""

import statistics
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from gpuwitness.features.bench.results import (
    BenchResult,
    Difference,
    Differential,
    Measurement,
    OwnResult,
    Soak,
)
from gpuwitness.views.terminal import badge, details

_CURVES = {
    "tflops": "TFLOP/s",
    "sm_clock_mhz": "Clock, MHz",
    "temperature_c": "Temperature, C",
    "power_w": "Power, W",
}
_LEVELS = "▁▂▃▄▅▆▇█"
_CURVE_CHARS = 40
_WHO_SAYS = (
    "Repeats: bit-stable if every run gave the same bits, otherwise bounded.\n"
    "Exact: the elements that the CPU recomputed and found equal.\n"
    "Residual: the output's relative error.\n"
    "Rates, repeats and a card's residuals rest on the host's word."
)


def _table(titles: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    table = Table(titles[0], box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in titles[1:]:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return table


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _measurements(measurements: Iterable[Measurement]) -> Table:
    rows: list[Sequence[str | Text]] = [
        (
            each.name,
            "-" if each.rate is None else f"{each.rate:,.0f} {each.unit}",
            each.stability or "-",
            f"{each.recomputed - each.wrong:,}" if each.recomputed else "-",
            _number(max((guard.residual for guard in each.guards), default=None), ".0e"),
            badge(each.verdict),
        )
        for each in measurements
    ]
    return _table(("", "Rate", "Repeats", "Exact", "Residual", ""), rows)


def _curve(values: Sequence[float]) -> str:
    """From zero, so that a steady line looks steady."""
    count = min(len(values), _CURVE_CHARS)
    means = [
        statistics.fmean(values[at * len(values) // count : (at + 1) * len(values) // count])
        for at in range(count)
    ]
    top = max(means)
    return "".join(
        _LEVELS[round(max(mean, 0) / top * (len(_LEVELS) - 1)) if top > 0 else 0] for mean in means
    )


def _soak(soak: Soak) -> Iterator[RenderableType]:
    yield Text(
        f"The host reports {soak.checks:,} outputs checked whole in {soak.duration_s:,.0f} s. "
        f"Wrong elements that the CPU confirmed: {soak.errors:,}."
    )
    series = {
        title: [value for sample in soak.samples if (value := getattr(sample, name)) is not None]
        for name, title in _CURVES.items()
    }
    rows = (
        (title, f"{min(each):,.0f}", f"{max(each):,.0f}", _curve(each))
        for title, each in series.items()
        if each
    )
    yield _table(("", "Least", "Most", "Over time"), rows)


def _differences(differences: Iterable[Difference]) -> Table:
    def row(each: Difference) -> tuple[str, ...]:
        first, second = each.rates
        part = f" in {each.share:.0%}" * (0 < each.share < 1)
        residuals = " ".join(_number(residual, ".0e") for residual in each.residuals)
        change = second / first - 1 if first and second else None
        return each.name, _number(each.card, "d"), each.bits + part, residuals, _number(change, "+.1%")

    return _table(("", "Card", "Bits", "Residuals", "Rate change"), map(row, differences))


@details.register
def _(result: BenchResult) -> Iterator[RenderableType]:
    for card in result.cards:
        yield Text.assemble(f"\nCard {card.index}: {card.name}: ", badge(card.verdict))
        if card.measurements:
            yield _measurements(card.measurements)
        if card.soak:
            yield from _soak(card.soak)
    if any(card.measurements for card in result.cards):
        yield Text(_WHO_SAYS, "dim")
    if result.rebuilt:
        yield Text("\nBeside the earlier record:")
        yield _differences(result.rebuilt)
    yield Text()


@details.register
def _(result: Differential) -> Iterator[RenderableType]:
    yield _differences(result.differences)
    yield Text()


@details.register
def _(result: OwnResult) -> Iterator[RenderableType]:
    yield _measurements(result.measurements)
    yield Text()
