"""How much of a watch's time was not watched: gaps, a slow start, and waits for late answers."""

from collections.abc import Iterator

from gpuwitness.core import limits
from gpuwitness.core.clock import NS_PER_S
from gpuwitness.core.policy import Policy
from gpuwitness.core.text import counted
from gpuwitness.core.verdict import Finding, Verdict
from gpuwitness.features.watch.answers import Gap, Round
from gpuwitness.features.watch.pace import PACING_ROUNDS


class Span:
    """All cards wait for the last to answer, so time that one of them takes is lost for all."""

    def __init__(self, cards: int, pause_s: float) -> None:
        self._pause_s = pause_s
        self._opening_s = limits.WATCH_OPENING_S + cards
        self.gaps = self._gap_ns = self._ended_ns = 0
        self._watched_from_ns: int | None = None
        self._starting_s = self._late_s = 0.0

    @property
    def elapsed_s(self) -> float:
        return self._ended_ns / NS_PER_S

    @property
    def gap_s(self) -> float:
        return self._gap_ns / NS_PER_S

    @property
    def watched_s(self) -> float:
        return self.elapsed_s - (self._watched_from_ns or 0) / NS_PER_S

    def add_round(self, round: Round, deadline_s: float) -> None:
        """`deadline_s` is the longest of its cards'."""
        elapsed_ns = max((attempt.elapsed_ns for attempt in round.attempts), default=0)
        self._ended_ns = max(self._ended_ns, round.started_ns + elapsed_ns)
        # A card that joins late is paced while the rest wait. A binding round lies in the start or in a gap.
        if round.phase == "binding" or (round.phase == "pacing" and self._watched_from_ns is None):
            return
        if self._watched_from_ns is None:
            self._watched_from_ns = round.started_ns
            usual_s = limits.WATCH_SET_UP_S + self._pause_s + PACING_ROUNDS * (deadline_s + self._opening_s)
            self._starting_s = max(0.0, round.started_ns / NS_PER_S - self.gap_s - usual_s)
        # A round that any card or control leaves unanswered is part of the gap that follows.
        if all(attempt.control_ns and not attempt.refusal for attempt in round.attempts):
            self._late_s += max(0.0, elapsed_ns / NS_PER_S - deadline_s)

    def add_gap(self, gap: Gap) -> None:
        # One outage is written in pieces, so that a kill loses none of it.
        self.gaps += gap.started_ns != self._ended_ns or not self.gaps
        self._gap_ns += gap.elapsed_ns
        self._ended_ns = max(self._ended_ns, gap.started_ns + gap.elapsed_ns)

    def is_spoilt(self, policy: Policy, done: float = 1) -> bool:
        """Whether too much is lost even if the rest goes well. `done` is the share that is over."""
        return (self.gap_s + self._starting_s + self._late_s) * done > (1 - policy.on_time) * self.elapsed_s

    def findings(self, policy: Policy) -> Iterator[Finding]:
        verdict = Verdict.INCONCLUSIVE if self.is_spoilt(policy) else Verdict.PASS
        whole = f"of the {self.elapsed_s:,.0f} s"
        if self.gaps:
            yield Finding(
                "gaps",
                f"The cards went unwatched for {self.gap_s:,.0f} s {whole}, in {counted(self.gaps, 'gap')}.",
                verdict,
            )
        if verdict is not Verdict.PASS:
            for lost_s, where in (
                (self._starting_s, "a slow start"),
                (self._late_s, "waits for late answers"),
            ):
                if lost_s:
                    yield Finding(
                        "unwatched",
                        f"{lost_s:,.1f} s {whole} went to {where}, and count as unwatched.",
                        verdict,
                    )
