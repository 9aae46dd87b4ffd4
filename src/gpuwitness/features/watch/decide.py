"""A watch's verdict, round by round and in flat memory: the same code live and in `verify`."""

from collections import Counter
from collections.abc import Iterator

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.clock import NS_PER_S
from gpuwitness.core.policy import Policy
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Label, Verdict, verdict_of, worst_first
from gpuwitness.evidence.entries import Altered
from gpuwitness.evidence.kinds import Kind, Log, Work
from gpuwitness.features.check.plausible import unplanned
from gpuwitness.features.check.subjects import Request, subjects
from gpuwitness.features.watch import alarm
from gpuwitness.features.watch.answers import Gap, Round, check_round, round_s
from gpuwitness.features.watch.results import WatchedCard, WatchResult
from gpuwitness.features.watch.settings import Settings
from gpuwitness.features.watch.track import Track
from gpuwitness.hosts.inventory import Inventory
from gpuwitness.workloads.sampled import Checked
from gpuwitness.workloads.size import size_for

_WEEK_S = 7 * 86400


class Tally:
    def __init__(self, request: Request, settings: Settings, inventory: Inventory, simulated: bool) -> None:
        self._target, self._settings, self._simulated = request.target, settings, simulated
        self.tracks = [Track(card, settings, size_for(simulated)) for card in subjects(request, inventory)]
        self._gaps = self._gap_ns = self._ended_ns = 0
        self._watched_from_ns: int | None = None

    def add_round(self, round: Round, checks: list[Checked | None]) -> None:
        if round.phase == "watching" and self._watched_from_ns is None:
            self._watched_from_ns = round.started_ns
        tables = Counter(attempt.workload.table for attempt in round.attempts)
        for attempt, checked in zip(round.attempts, checks, strict=True):
            track = self.tracks[attempt.card]
            track.add(round.phase, attempt, checked, attempt.refusal == "asleep")
            if attempt.workload.table and tables[attempt.workload.table] > 1:
                track.doubt = unplanned(attempt.workload.name, "has another's table")
            self._ended_ns = max(self._ended_ns, round.started_ns + attempt.elapsed_ns)
        if round.phase == "watching":
            # Otherwise a card could leave the watch after one good round, and pass.
            for absent in {*range(len(self.tracks))} - {attempt.card for attempt in round.attempts}:
                self.tracks[absent].rounds += 1

    def add_gap(self, gap: Gap) -> None:
        # One outage is written in pieces, so that a kill loses none of it.
        self._gaps += gap.started_ns != self._ended_ns or not self._gaps
        self._gap_ns += gap.elapsed_ns
        self._ended_ns = max(self._ended_ns, gap.started_ns + gap.elapsed_ns)

    def result(self, policy: Policy) -> WatchResult:
        elapsed_s, gap_s = self._ended_ns / NS_PER_S, self._gap_ns / NS_PER_S
        watched_s = elapsed_s - (self._watched_from_ns or 0) / NS_PER_S
        findings, cards = [], []
        for track in self.tracks:
            own = [msgspec.structs.replace(each, card=track.card.index) for each in track.findings(policy)]
            cards.append(track.summary(verdict_of(own), watched_s))
            findings += [*own, *_hidden(cards[-1])]
        if self._gaps:
            message = f"Nothing is known of {gap_s:,.0f} s of the {elapsed_s:,.0f}, in {self._gaps} gap(s)."
            too_long = gap_s > (1 - policy.on_time) * elapsed_s
            findings.append(Finding("gaps", message, Verdict.INCONCLUSIVE if too_long else Verdict.PASS))
        rounds = sum(card.rounds for card in cards)
        bound = alarm.false_alarm_bound(rounds)
        if rounds:
            weekly = alarm.false_alarm_bound(rounds * _WEEK_S / watched_s)
            message = (
                f"The chance of a false alarm is at most {bound:.1g}, and {weekly:.1g} in a week of this."
            )
            findings.append(Finding("false-alarm-rate", message))
        return WatchResult(
            verdict=verdict_of(findings),
            simulated=self._simulated,
            findings=worst_first(findings),
            target=printable(self._target),
            probe=self._settings.probe,
            unit=self._settings.workload.unit,
            elapsed_s=elapsed_s,
            gaps=self._gaps,
            gap_s=gap_s,
            false_alarm_bound=bound,
            cards=tuple(cards),
        )


def _hidden(card: WatchedCard) -> Iterator[Finding]:
    if card.verdict is Verdict.PASS and card.deadline_s:
        what = (
            f"{card.hidden_gib:.1f} GiB of its table could have been kept elsewhere"
            if card.hidden_gib is not None
            else (f"other work could have had {card.hidden_share:.0%} of its time")
        )
        yield Finding(
            "could-hide", f"Under its deadline of {card.deadline_s:.3g} s, {what}.", card=card.index
        )


def decide(log: Log, policy: Policy) -> WatchResult:
    first = [next(log.entries(name), None) for name in ("request", "settings", "inventory")]
    if not (first[0] and first[1] and first[2]):
        raise Altered("It lacks a request, settings or an inventory.")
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
            raise Altered(f"At {entry.place}, a round is not followed by its one reduction.")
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
