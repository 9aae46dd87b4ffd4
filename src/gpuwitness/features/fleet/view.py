"""A fleet run in a terminal, as Prometheus text and as one page."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from gpuwitness.core import limits
from gpuwitness.core.files import write_whole
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Verdict, worst_first
from gpuwitness.features.fleet.results import FleetResult, Outcome
from gpuwitness.features.fleet.verdicts import VERDICTS, write_verdicts
from gpuwitness.views import plots, prometheus
from gpuwitness.views.page_parts import template
from gpuwitness.views.prometheus import Metric
from gpuwitness.views.terminal import badge, details

Outcomes = Callable[[], Iterator[Outcome]]
"""Reads them afresh each time, so that they are never all in memory."""

PAGE, METRICS = "index.html", "fleet.prom"
# In Prometheus's base units: a figure's metric, its help, and the factor.
_PROVEN = {
    "tflops": ("flops", "16-bit operations a second", 1e12),
    "bandwidth_gbs": ("bandwidth_bytes_per_second", "memory bandwidth", 1e9),
    "memory_gib": ("memory_bytes", "memory", limits.GIB),
}


@details.register
def _(result: FleetResult) -> Iterator[RenderableType]:
    for verdict, count in result.hosts.items():
        if count:
            yield Text.assemble(f"{count:>9,} ", badge(verdict))
    for host in result.worst:
        yield Text.assemble(f"{printable(host.name or host.target)}: ", badge(host.verdict))
        yield Padding.indent(Text(printable(host.reason or "", limits.PAGE_TEXT_CHARS)), 2)
    if more := sum(result.hosts.values()) - result.hosts[Verdict.PASS] - len(result.worst):
        yield Text(f"{more:,} more did not pass.")
    for title, name in (("Every host", VERDICTS), ("Overview", PAGE)):
        path = printable(str(Path(result.folder, name)), limits.PAGE_TEXT_CHARS)
        yield Text(f"{title}: {path}", no_wrap=True, overflow="ignore")


def write_overview(result: FleetResult, outcomes: Outcomes) -> None:
    folder = Path(result.folder)
    write_verdicts(folder, outcomes())
    prometheus.write(folder / METRICS, _metrics(result, outcomes))
    write_whole(folder / PAGE, [_page(result, outcomes).encode()])


def _metrics(result: FleetResult, outcomes: Outcomes) -> Iterator[Metric]:
    def labels(outcome: Outcome) -> dict[str, str]:
        """Not the id, which is new in each run's folder."""
        return {
            "host": printable(outcome.name or outcome.target),
            "simulated": str(outcome.simulated).lower(),
        }

    def each_host() -> Iterator[tuple[Outcome, dict[str, str]]]:
        # Prometheus refuses a whole file in which two samples have the same labels.
        seen: Counter[str] = Counter()
        for outcome in outcomes():
            own = labels(outcome)
            seen[own["host"]] += 1
            yield outcome, own | ({"repeat": str(seen[own["host"]])} if seen[own["host"]] > 1 else {})

    counts = [({"verdict": verdict.value}, count) for verdict, count in result.hosts.items()]
    yield Metric("gpuwitness_fleet_hosts", "Hosts with each verdict.", counts)
    yield Metric(
        "gpuwitness_fleet_host_verdict",
        "1 for the host's verdict.",
        ((own | {"verdict": outcome.verdict.value}, 1) for outcome, own in each_host()),
    )
    yield Metric(
        "gpuwitness_fleet_host_checked_timestamp_seconds",
        "When the host's check ended.",
        ((own, round(outcome.finished.timestamp())) for outcome, own in each_host()),
    )
    for figure, (name, what, factor) in _PROVEN.items():
        samples = (
            (own | {"card": str(card.index)}, round((getattr(card.proven, figure) or 0) * factor))
            for outcome, own in each_host()
            for card in outcome.cards
        )
        yield Metric(f"gpuwitness_fleet_proven_{name}", f"The card's proven {what}, checked alone.", samples)


def _page(result: FleetResult, outcomes: Outcomes) -> str:
    shown = heapq.nsmallest(limits.PAGE_HOSTS, outcomes(), key=lambda outcome: outcome.urgency)
    codes: Counter[str] = Counter()
    shares: Counter[int] = Counter()
    for outcome in outcomes():
        codes.update({finding.code for finding in outcome.findings if finding.verdict is not Verdict.PASS})
        shares.update(
            round(100 * (card.proven.tflops or 0) / card.claimed.tflops)
            for card in outcome.cards
            if card.claimed.tflops
        )
    reached = [(share, sum(count for each, count in shares.items() if each >= share)) for share in range(121)]
    return template("fleet.html").render(
        result=result,
        total=sum(result.hosts.values()),
        shown=shown,
        worst_first=worst_first,
        codes=codes.most_common(limits.PAGE_FINDINGS_A_HOST),
        most_findings=limits.PAGE_FINDINGS_A_HOST,
        finished=max(outcome.finished for outcome in outcomes()),
        plot=plots.plot(
            "Cards that proved at least this much",
            "Percent of their model's 16-bit rate",
            plots.Series("Cards", reached if shares else []),
        ),
    )
