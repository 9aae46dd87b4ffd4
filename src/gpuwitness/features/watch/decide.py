"""A watch's verdict, round by round and in flat memory: the same code live and in `verify`."""

import math
from collections import Counter
from collections.abc import Iterator

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.policy import Policy
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Label, Verdict, verdict_of, worst_first
from gpuwitness.evidence.entries import Altered
from gpuwitness.evidence.kinds import Kind, Log, Work
from gpuwitness.features.check.plausible import OLD_MEMORY_ROUND, unplanned
from gpuwitness.features.check.subjects import Request, subjects
from gpuwitness.features.watch import alarm
from gpuwitness.features.watch.answers import Gap, Round, check_round, round_s
from gpuwitness.features.watch.results import WatchedCard, WatchResult
from gpuwitness.features.watch.settings import Settings
from gpuwitness.features.watch.span import Span
from gpuwitness.features.watch.track import Track
from gpuwitness.hosts.inventory import Inventory
from gpuwitness.workloads.memory.spec import Memory1
from gpuwitness.workloads.sampled import Checked
from gpuwitness.workloads.size import size_for

_WEEK_S = 7 * 86400


class Tally:
    def __init__(self, request: Request, settings: Settings, inventory: Inventory, simulated: bool) -> None:
        self._request, self._settings, self._simulated = request, settings, simulated
        self.tracks = [Track(card, settings, size_for(simulated)) for card in subjects(request, inventory)]
        self._span = Span(len(self.tracks), settings.pause_s)
        self.ended = False
        self._is_old = False

    def add_round(self, round: Round, checks: list[Checked | None]) -> None:
        tables = Counter(attempt.workload.table for attempt in round.attempts)
        for attempt, checked in zip(round.attempts, checks, strict=True):
            track = self.tracks[attempt.card]
            track.add(round.phase, attempt, checked, attempt.refusal == "asleep")
            if attempt.workload.table and tables[attempt.workload.table] > 1:
                track.doubt = unplanned(attempt.workload.name, "uses another card's test data")
            self._is_old |= isinstance(attempt.workload, Memory1)
        self._span.add_round(round, max(track.deadline_s for track in self.tracks))
        if round.phase == "watching":
            # Otherwise a card could leave the watch after one good round, and pass.
            for absent in {*range(len(self.tracks))} - {attempt.card for attempt in round.attempts}:
                self.tracks[absent].rounds += 1

    def add_gap(self, gap: Gap) -> None:
        self._span.add_gap(gap)

    def _share_done(self) -> float:
        """Of the watch, by whichever of its bounds is nearer."""
        settings, rounds = self._settings, max(track.rounds for track in self.tracks)
        shares = self._span.elapsed_s / (settings.span_s or math.inf), rounds / (settings.rounds or math.inf)
        return 1.0 if self.ended else min(1.0, max(shares))

    def result(self, policy: Policy) -> WatchResult:
        span, done = self._span, self._share_done()
        findings, cards = [*self._request.miscounted(len(self.tracks), len(self.tracks))], []
        host_can_pass = verdict_of(findings) is Verdict.PASS and not span.is_spoilt(policy, done)
        for track in self.tracks:
            own = [msgspec.structs.replace(each, card=track.card.index) for each in track.findings(policy)]
            can_pass = host_can_pass and track.can_pass(own, policy, done)
            cards.append(track.summary(verdict_of(own), span.watched_s, can_pass))
            findings += [*own, *_hidden(cards[-1])]
        findings += [*span.findings(policy), *[OLD_MEMORY_ROUND] * self._is_old]
        rounds = sum(card.rounds for card in cards)
        bound = alarm.false_alarm_bound(rounds)
        if rounds:
            weekly = alarm.false_alarm_bound(rounds * _WEEK_S / span.watched_s)
            message = (
                f"The chance of a false alarm is at most {bound:.1g}, or {weekly:.1g} in a week of such "
                "rounds."
            )
            findings.append(Finding("false-alarm-rate", message))
        return WatchResult(
            verdict=verdict_of(findings),
            simulated=self._simulated,
            findings=worst_first(findings),
            target=printable(self._request.target),
            probe=self._settings.probe,
            unit=self._settings.workload.unit,
            elapsed_s=span.elapsed_s,
            gaps=span.gaps,
            gap_s=span.gap_s,
            false_alarm_bound=bound,
            cards=tuple(cards),
        )


def _hidden(card: WatchedCard) -> Iterator[Finding]:
    if card.verdict is Verdict.PASS and card.deadline_s:
        what = (
            f"{card.hidden_gib:.1f} GiB of the test data could have been kept off the card"
            if card.hidden_gib is not None
            else (f"other work could have had {card.hidden_share:.0%} of its time")
        )
        yield Finding(
            "could-hide",
            f"With a deadline of {card.deadline_s:.3g} s a round, {what} unnoticed.",
            card=card.index,
        )


def decide(log: Log, policy: Policy) -> WatchResult:
    first = [next(log.entries(name), None) for name in ("request", "settings", "inventory")]
    if not (first[0] and first[1] and first[2]):
        raise Altered("The record lacks its request, its settings or its list of cards.")
    tally = Tally(first[0].read(Request), first[1].read(Settings), first[2].read(Inventory), log.simulated)
    waiting, nonces = None, set[str]()
    for entry in log.entries():
        if (entry.role, entry.name) == ("observation", "gap"):
            tally.add_gap(entry.read(Gap))
        elif (entry.role, entry.name) == ("observation", "round") and waiting is None:
            waiting = entry
        elif entry.role == "reduction" and waiting and entry.parents == (waiting.hash,):
            round = waiting.read(Round)
            for attempt in round.attempts:
                if attempt.workload.nonce in nonces:
                    raise Altered(f"The round at {waiting.place} repeats an earlier one's nonce.")
                nonces.add(attempt.workload.nonce)
            tally.add_round(round, entry.read(list[Checked | None]))
            waiting = None
        elif entry.role == "reduction" or (waiting and log.complete):
            raise Altered(f"At {entry.place}, a round is not followed by exactly one check of its answers.")
    tally.ended = True
    return tally.result(policy)


WATCH = Kind(
    name="watch",
    observations={
        "request": Label.REPORTED,
        "settings": Label.REPORTED,
        "inventory": Label.REPORTED,
        "refusal": Label.REPORTED,
        "gap": Label.WITNESSED,
        "round": Label.WITNESSED,
    },
    reductions={"answers/1": check_round},
    decide=decide,
    work=Work({"answers/1": round_s}, s_a_mib=limits.WATCH_WORK_S_A_MIB),
)
