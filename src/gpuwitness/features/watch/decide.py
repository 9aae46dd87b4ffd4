"""A watch's verdict, round by round and in flat memory: the same code live and in `verify`."""

import math
from collections.abc import Iterator

import msgspec

from gpuwitness.arithmetic import designs
from gpuwitness.core import limits
from gpuwitness.core.clock import NS_PER_S
from gpuwitness.core.policy import Policy
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Label, Verdict, verdict_of, worst_first
from gpuwitness.evidence.entries import Altered
from gpuwitness.evidence.kinds import Kind, Log, Work
from gpuwitness.features.check.leaves import Checked
from gpuwitness.features.check.subjects import Request, Subject, subjects
from gpuwitness.features.watch import alarm
from gpuwitness.features.watch import sizing as probes
from gpuwitness.features.watch.answers import Attempt, Gap, Round, check_round, round_s
from gpuwitness.features.watch.pace import LEAST_SLACK_S, PACING_ROUNDS, Deadline, Pace, Timed
from gpuwitness.features.watch.results import WatchedCard, WatchResult
from gpuwitness.features.watch.settings import Settings
from gpuwitness.hosts.inventory import Inventory
from gpuwitness.workloads import lottery
from gpuwitness.workloads.gemm.spec import Gemm
from gpuwitness.workloads.memory.spec import Memory
from gpuwitness.workloads.size import Size, size_for

# What a host link and rebuilding together are taken to bring back.
_REFILL_BYTES_A_S = 170e9
_WEEK_S = 7 * 86400
# Continuous rounds are sized to 40 round trips. A host that holds back its first controls would seem
# faster than it is, and set its own deadline.
_LINK_SHARE = 1 / 10


class Track:
    """All that is kept of one card's rounds."""

    def __init__(self, card: Subject, settings: Settings, size: Size) -> None:
        self.card, self._settings, self._size = card, settings, size
        self._winners = settings.winners if settings.lottery else 0
        self._pacing: list[Timed] = []
        self.pace: Pace | None = None
        self.wrong: Finding | None = None
        self.rounds = self.alarms = self._on_time = self._link_late = self._won = 0
        self._score = self._busy_s = self._searched_s = self._winner_work = self._table_gib = 0.0
        self._first_alarm: int | None = None
        self._last: tuple[Attempt, Deadline] | None = None
        self._refusal: str | None = None
        self._other_design = False

    def add(self, phase: str, attempt: Attempt, checked: Checked | None, asleep: bool) -> None:
        workload, work = attempt.workload, attempt.workload.work(self._size)
        if probes.probe_of(workload) != ("gemm" if phase == "binding" else self._settings.probe):
            raise Altered(f"Card {attempt.card} has a round of another probe.")
        if bool(attempt.terms) != (phase == "watching" and bool(self._settings.lottery)):
            raise Altered(f"Card {attempt.card} has a round that does not follow the settings' lottery.")
        if isinstance(workload, Memory):
            self._table_gib = min(self._table_gib or math.inf, workload.table_bytes(self._size) / limits.GIB)
        elif isinstance(workload, Gemm):
            claimed = self.card.inputs("gemm"), self.card.design("gemm")
            self._other_design |= (workload.inputs, workload.design) != claimed
        self._refusal = attempt.refusal or self._refusal
        if checked and checked.outcome != "right":
            self.wrong = self.wrong or self._accuse(attempt, checked)
        elif phase == "watching" and not asleep:
            self._watch(attempt, checked)
        elif phase == "pacing" and checked and attempt.control_ns and self.pace is None:
            self._pacing.append(Timed(work, attempt.elapsed_ns / NS_PER_S, attempt.control_ns / NS_PER_S))
            if len(self._pacing) == PACING_ROUNDS:
                self.pace = Pace.of(self._pacing)

    def _watch(self, attempt: Attempt, checked: Checked | None) -> None:
        if self.pace is None:
            raise Altered(f"Card {attempt.card} is watched before its pace was set.")
        settings, work, elapsed_s = (
            self._settings,
            attempt.workload.work(self._size),
            attempt.elapsed_ns / NS_PER_S,
        )
        deadline, short = self.pace.sampled(work, settings.slowdown), False
        if terms := attempt.terms:
            self._winner_work = work / attempt.workload.tree_leaves * 2**terms.difficulty
            deadline, needed = self.pace.lottery(self._winner_work, self._winners, settings), self._winners
            if settings.lottery == "fixed-time":
                expected = deadline.allowed_s / self.pace.slowest_gap_s(self._winner_work, settings)
                needed = lottery.fewest_winners(expected, settings.false_alarm)
            if checked:
                short = checked.opened < needed
                self._won, self._searched_s = self._won + checked.opened, self._searched_s + elapsed_s
        self.rounds += 1
        self._last = attempt, deadline
        # A refusal proves nothing either way, but silence beside a control that answered is lateness.
        if attempt.control_ns is None or attempt.refusal not in (None, "timeout"):
            return
        late, control_late = (
            short or elapsed_s > deadline.reply_s,
            attempt.control_ns / NS_PER_S > deadline.reply_s,
        )
        if checked and not late:
            self._on_time += 1
            self._busy_s += deadline.usual_s
        self._link_late += late and control_late
        self._score = max(0.0, self._score + alarm.STEPS[late, control_late])
        if self._score >= alarm.THRESHOLD:
            self.alarms, self._score = self.alarms + 1, 0.0
            self._first_alarm = self._first_alarm or self.rounds

    def _accuse(self, attempt: Attempt, checked: Checked) -> Finding:
        workload, card = attempt.workload, self.card
        sure = not isinstance(workload, Gemm) or (
            card.model and card.profile in designs.MEASURED and workload.design == card.design("gemm")
        )
        # A losing leaf does not show how near it came, so it counts as a near miss does.
        if not sure and (checked.outcome == "near" or attempt.terms):
            message = "Its products differ from our model of its design, which no real card has confirmed."
            return Finding("near-miss", message, Verdict.INCONCLUSIVE)
        if attempt.terms:
            code, what = "bad-winner", "A winner that it named is repeated, out of range or does not win"
        elif checked.outcome == "uncommitted":
            code, what = "bad-proof", "The leaves that it opened are not the ones committed to"
        else:
            code, what = "wrong-answer", f"Its answer to a {probes.probe_of(workload)} round is wrong"
        return Finding(code, f"{what}: a fault or a lie.", Verdict.FAIL)

    def findings(self, policy: Policy) -> Iterator[Finding]:
        settings, (unit, scale) = self._settings, probes.UNITS[self._settings.probe]
        if self.wrong:
            yield self.wrong
            return
        if self._first_alarm:
            cause = (
                "its table was moved, or it is shared"
                if settings.probe == "memory"
                else "it is shared or slowed"
            )
            message = f"By round {self._first_alarm} its answers were late while its link was not: {cause}."
            yield Finding("alarm", message, Verdict.DEGRADED)
        if self.pace:
            yield from self._judge_pace(self.pace, policy)
        if self._other_design:
            message = "Its products were not held to the design that it claims."
            yield Finding("unproven", message, Verdict.INCONCLUSIVE)
        wanted_bytes = min(self.card.memory_mib * limits.MIB, settings.memory_bytes or math.inf)
        needed_gib = policy.capacity * wanted_bytes / limits.GIB
        if 0 < self._table_gib < needed_gib:
            message = f"It had room for a table of {self._table_gib:.1f} GiB, and needs {needed_gib:.1f}."
            yield Finding("short-memory", message, Verdict.DEGRADED)
        refusal = f" Its last refusal was '{printable(self._refusal, 40)}'." if self._refusal else ""
        if not self.rounds:
            yield Finding("unproven", f"No round of it was watched.{refusal}", Verdict.INCONCLUSIVE)
        elif self._on_time < policy.on_time * self.rounds and not self.alarms:
            message = (
                f"Only {self._on_time} of {self.rounds} rounds were proven on time; in {self._link_late} of "
                f"the others the link was late too.{refusal}"
            )
            yield Finding("late-rounds", message, Verdict.INCONCLUSIVE)
        if self._won:
            rate = lottery.least_rate(self._won, self._searched_s, settings.false_alarm) * self._winner_work
            sure = f"{100 * (1 - settings.false_alarm):.9g}%"
            message = (
                f"Its {self._won:,} winners show at least {rate / scale:,.3g} {unit}, with confidence {sure}."
            )
            yield Finding("lottery-rate", message)

    def _judge_pace(self, pace: Pace, policy: Policy) -> Iterator[Finding]:
        settings, (unit, scale) = self._settings, probes.UNITS[self._settings.probe]
        residency, usual_s = settings.probe == "memory", self._pacing[0].work / pace.rate
        if not residency and pace.round_trip_s > _LINK_SHARE * usual_s + LEAST_SLACK_S:
            message = (
                f"Its first controls took {pace.round_trip_s:.3g} s beside rounds of {usual_s:.3g} s, so its "
                "deadline is too loose to show much; watch again, with a longer --round."
            )
            yield Finding("slow-link", message, Verdict.INCONCLUSIVE)
        if settings.probe not in ("gemm", "memory") or not self.card.model:
            message = "It is held to its own first rounds, so a tenant who came before them is not seen."
            yield Finding("own-pace", message)
            return
        beside = 1 + settings.slowdown / 2 if settings.memory_bytes else 1
        rate, needed = pace.rate / scale, self.card.needed_rate(settings.probe, policy) / beside
        # A memory round is no longer than a far link's jitter, for which one more round trip allows.
        if rate * usual_s < needed * (usual_s - residency * pace.round_trip_s):
            message = f"It began at {rate:,.0f} {unit}, and needs {needed:,.0f}."
            yield Finding("slow-from-the-start", message, Verdict.DEGRADED)

    def summary(self, verdict: Verdict, elapsed_s: float) -> WatchedCard:
        attempt, deadline = self._last or (None, None)
        residency = self._settings.probe == "memory"
        refill_gib = deadline.reply_s * _REFILL_BYTES_A_S / limits.GIB if deadline else 0.0
        share = None
        if attempt and deadline and not residency:
            # A host may take until the deadline, and is free between rounds.
            between_s = max(0.0, elapsed_s / self.rounds - attempt.elapsed_ns / NS_PER_S)
            share = round(1 - self._busy_s / self.rounds / (deadline.reply_s + between_s), 3)
        return WatchedCard(
            index=self.card.index,
            name=printable(self.card.card.name),
            verdict=verdict,
            rounds=self.rounds,
            on_time=self._on_time,
            alarms=self.alarms,
            first_alarm_round=self._first_alarm,
            score=round(self._score, 3),
            rate=self.pace.rate / probes.UNITS[self._settings.probe][1] if self.pace else None,
            deadline_s=deadline.reply_s if deadline else None,
            last_round_s=attempt.elapsed_ns / NS_PER_S if attempt else None,
            last_reported_s=attempt.reported_s if attempt else None,
            hidden_share=share,
            hidden_gib=round(min(self._table_gib, refill_gib), 3) if deadline and residency else None,
        )


class Tally:
    def __init__(self, request: Request, settings: Settings, inventory: Inventory, simulated: bool) -> None:
        self._target, self._settings, self._simulated = request.target, settings, simulated
        self.tracks = [Track(card, settings, size_for(simulated)) for card in subjects(request, inventory)]
        self._gaps = self._gap_ns = self._ended_ns = 0
        self._watched_from_ns: int | None = None

    def add_round(self, round: Round, checks: list[Checked | None]) -> None:
        if round.phase == "watching" and self._watched_from_ns is None:
            self._watched_from_ns = round.started_ns
        for attempt, checked in zip(round.attempts, checks, strict=True):
            self.tracks[attempt.card].add(round.phase, attempt, checked, attempt.refusal == "asleep")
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
            unit=probes.UNITS[self._settings.probe][0],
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
