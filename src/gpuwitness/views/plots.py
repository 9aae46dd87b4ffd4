"""The geometry of a plot, which templates/parts.html draws as SVG."""

import math
from collections.abc import Callable, Sequence

import msgspec

Point = tuple[float, float]

# As wide as a phone, so that the text is never scaled down far.
WIDTH, HEIGHT = 340, 190
LEFT, RIGHT, TOP, BOTTOM = 46, 330, 10, 150
_COLUMNS = 140
_LARGEST = 1e18  # Spans and steps of such values cannot overflow.


class Series(msgspec.Struct, frozen=True):
    name: str
    points: Sequence[Point]
    joined: bool = True


class Trace(msgspec.Struct, frozen=True):
    name: str
    path: str
    joined: bool


class Plot(msgspec.Struct, frozen=True):
    title: str
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    traces: list[Trace]


def plot(title: str, x_title: str, *series: Series) -> Plot | None:
    """None if there is nothing to draw. Its size does not depend on the number of points."""
    kept = [(each, [point for point in each.points if _drawable(point)]) for each in series]
    everything = [point for _, points in kept for point in points]
    if not everything:
        return None
    x_of, x_ticks = _axis([x for x, _ in everything], LEFT, RIGHT)
    # From zero, so that noise does not look like an event.
    y_of, y_ticks = _axis([0.0, *(y for _, y in everything)], BOTTOM, TOP)
    traces = [
        Trace(each.name, _path(_thinned([(x_of(x), y_of(y)) for x, y in points]), each.joined), each.joined)
        for each, points in kept
        if points
    ]
    return Plot(title, x_title, x_ticks, y_ticks, traces)


def time_unit(longest_s: float) -> tuple[str, float]:
    """An axis's title, and the seconds in its unit."""
    name, unit_s = next(
        (each for each in (("Days", 86400), ("Hours", 3600), ("Minutes", 60)) if longest_s >= 3 * each[1]),
        ("Seconds", 1),
    )
    return f"{name} from the start", unit_s


def _drawable(point: Point) -> bool:
    return all(abs(value) <= _LARGEST for value in point)


def _axis(
    values: Sequence[float], start: int, end: int
) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    low, high = min(values), max(values)
    span = max(high - low, abs(high) * 1e-6, 1e-30) if high > low else abs(high) + 1
    power = 10.0 ** math.floor(math.log10(span / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if span / (power * factor) <= 5)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)

    def place(value: float) -> float:
        return round(start + (end - start) * (value / step - first) / (last - first), 1)

    return place, [(place(tick * step), f"{tick * step:,.6g}") for tick in range(first, last + 1)]


def _thinned(points: list[Point]) -> list[Point]:
    """Each column's highest and lowest, so that one late round in a million still shows."""
    columns: dict[int, list[Point]] = {}
    for point in points:
        columns.setdefault(int((point[0] - LEFT) * _COLUMNS / (RIGHT - LEFT)), []).append(point)
    ends = (end(column, key=lambda point: point[1]) for column in columns.values() for end in (min, max))
    return sorted(set(ends))


def _path(points: list[Point], joined: bool) -> str:
    places = [f"{x:g} {y:g}" for x, y in points]
    # A stroke of no length with round ends is a dot.
    return "M" + ("L" if joined else "h0M").join(places) + "h0"
