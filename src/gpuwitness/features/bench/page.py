"""A benchmark on a page: each card's measurements and faults, and a soak's clocks, heat and power."""

from collections.abc import Iterator, Sequence

from gpuwitness.evidence.record import Record
from gpuwitness.features.bench.results import BenchResult, Fault, Measurement, OwnResult, Soak
from gpuwitness.views.page_parts import Cell, Figure, Section, badge, table
from gpuwitness.views.plots import Plot, Series, plot, time_unit

_SOAK_PLOTS = {
    "tflops": "Rate, TFLOP/s",
    "sm_clock_mhz": "SM clock, MHz",
    "temperature_c": "Temperature, \N{DEGREE SIGN}C",
    "power_w": "Power, W",
}


def sections(result: BenchResult, record: Record) -> Iterator[Section]:
    yield Section(
        f"Host: {result.target}",
        "Rates, clocks, heat and power are the host's own readings. Its outputs are what a CPU has checked.",
    )
    for card in result.cards:
        name = f"Card {card.index}: {card.name}"
        if card.measurements or not card.soak:
            yield from _measured(name, card.measurements, f"card {card.index} ")
        if card.soak:
            yield from _soaked(name, card.soak)
    if result.rebuilt:
        rows = (
            [each.name, "CPU" if each.card is None else f"Card {each.card}", each.bits, f"{each.share:.2%}"]
            for each in result.rebuilt
        )
        yield Section("Rebuilt from an earlier record", table=table(("", "On", "Bits", "Compared"), rows))


def own_sections(result: OwnResult, record: Record) -> Iterator[Section]:
    return _measured("Products", result.measurements, "")


def _measured(title: str, measurements: Sequence[Measurement], prefix: str) -> Iterator[Section]:
    def row(each: Measurement) -> list[Cell | str]:
        rate = "-" if each.rate is None else f"{each.rate:,.1f}"
        claim = Figure(
            f"{prefix}{each.name} rate", each.rate, "rate/" if each.family == "own" else "summary/"
        )
        return [f"{each.name}, {each.unit}", Cell(rate, claim), f"{each.recomputed:,}", badge(each.verdict)]

    yield Section(
        title,
        "Redone: the elements that the CPU computed again, to the bit.",
        table=table(("", "Rate", "Redone", ""), map(row, measurements)),
        plots=[_rates(measurements)],
    )
    for each in measurements:
        yield from _faults(each.name, each.faults)


def _rates(measurements: Sequence[Measurement]) -> Plot | None:
    by_format: dict[str, list[tuple[float, float]]] = {}
    for each in measurements:
        if each.family == "product" and each.format and each.rate:
            by_format.setdefault(each.format, []).append((each.size, each.rate))
    series = [Series(name, points) for name, points in by_format.items() if len(points) > 1]
    return plot("Products, TFLOP/s", "Rows", *series)


def _soaked(title: str, soak: Soak) -> Iterator[Section]:
    x_title, unit_s = time_unit(soak.duration_s)

    def series(name: str) -> Series:
        values = ((each.time_s / unit_s, getattr(each, name)) for each in soak.samples)
        return Series(name, [(time, value) for time, value in values if value is not None])

    yield Section(
        f"{title}, soak",
        f"In {soak.duration_s:,.0f} s the host compared {soak.checks:,} whole outputs. The CPU redid "
        f"{soak.recomputed:,} elements, and confirmed {soak.errors:,} as wrong.",
        plots=[plot(caption, x_title, series(name)) for name, caption in _SOAK_PLOTS.items()],
    )
    yield from _faults("the soak", soak.faults)


def _faults(where: str, faults: Sequence[Fault]) -> Iterator[Section]:
    rows = (
        [f"{each.row}, {each.column}", " ".join(map(str, each.bits)), each.found, each.expected]
        for each in faults
    )
    if faults:
        yield Section(
            f"Wrong elements in {where}",
            table=table(("Row, column", "Wrong bits", "Found", "Expected"), rows),
        )
