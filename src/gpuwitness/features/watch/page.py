"""A watch on a page: each card's rounds over time, beside their controls and the deadline."""

from array import array
from collections import defaultdict
from collections.abc import Iterator

from gpuwitness.core.clock import NS_PER_S
from gpuwitness.evidence.record import Record
from gpuwitness.features.watch.answers import Round
from gpuwitness.features.watch.results import WatchedCard, WatchResult
from gpuwitness.views.page_parts import Section, table
from gpuwitness.views.plots import Series, plot, time_unit


def sections(result: WatchResult, record: Record) -> Iterator[Section]:
    x_title, unit_s = time_unit(result.elapsed_s)
    # Each card's x and y in turn, packed: a week has some 100,000 rounds.
    times: defaultdict[tuple[int, str], array[float]] = defaultdict(lambda: array("d"))
    for each in (entry.read(Round) for entry in record.entries("round")):
        for attempt in each.attempts if each.phase == "watching" else ():
            for name, elapsed_ns in (("Round", attempt.elapsed_ns), ("Control", attempt.control_ns)):
                if elapsed_ns and attempt.refusal in (None, "timeout"):
                    times[attempt.card, name].extend(
                        (each.started_ns / NS_PER_S / unit_s, elapsed_ns / NS_PER_S)
                    )
    yield Section(
        f"Host: {result.target}",
        f"Watched with {result.probe} rounds for {result.elapsed_s:,.0f} s. Each round has a control, which "
        "asks for no work. If both are late, the network is slow. "
        "If only the round is late, the card is slow.",
    )
    for card in result.cards:
        series = [
            Series(name, list(zip(packed[::2], packed[1::2], strict=True)), joined=False)
            for name in ("Round", "Control")
            if (packed := times[card.index, name])
        ]
        if series and card.deadline_s:
            ends = series[0].points[0], series[0].points[-1]
            series.append(Series("Last deadline", [(x, card.deadline_s) for x, _ in ends]))
        yield Section(
            f"Card {card.index}: {card.name}",
            verdict=card.verdict,
            table=table((), _rows(card, result.unit)),
            plots=[plot("Seconds to answer", x_title, *series)],
        )


def _rows(card: WatchedCard, unit: str) -> Iterator[tuple[str, str]]:
    yield "Rounds on time", f"{card.on_time:,} of {card.rounds:,}"
    first = f", from round {card.first_alarm_round:,}" if card.first_alarm_round else ""
    yield "Alarms", f"{card.alarms:,}{first}"
    if card.rate is not None:
        yield "Rate at the start", f"{card.rate:,.4g} {unit}"
