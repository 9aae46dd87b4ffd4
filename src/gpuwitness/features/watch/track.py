"""One card through a watch: its pace, its score and its findings, in flat memory."""

import math
import statistics
from collections.abc import Iterable, Iterator

from gpuwitness.arithmetic import designs
from gpuwitness.core import limits
from gpuwitness.core.clock import NS_PER_S
from gpuwitness.core.policy import Policy
from gpuwitness.core.text import counted, printable
from gpuwitness.core.verdict import Finding, Verdict, verdict_of
from gpuwitness.evidence.entries import Altered
from gpuwitness.features.check import margins
from gpuwitness.features.check.subjects import ROUNDS, Subject
from gpuwitness.features.watch import alarm
from gpuwitness.features.watch.answers import Attempt
from gpuwitness.features.watch.pace import LEAST_SLACK_S, PACING_ROUNDS, Deadline, Pace, Timed
from gpuwitness.features.watch.plausible import doubt
from gpuwitness.features.watch.results import WatchedCard
from gpuwitness.features.watch.settings import Settings
from gpuwitness.workloads import lottery
from gpuwitness.workloads.memory import bound
from gpuwitness.workloads.memory.spec import Walk
from gpuwitness.workloads.sampled import Checked, Sampled
from gpuwitness.workloads.size import Size

# Continuous rounds are sized to 40 round trips. A host that holds back its first controls would seem
# faster than it is, and set its own deadline.
_LINK_SHARE = 1 / 10
_NEED_THE_CATALOG = {"unknown-card", "unknown-arithmetic"}
_MENDABLE = {"late-rounds", "unproven"}


class Track:
    """All that is kept of one card's rounds."""

    def __init__(self, card: Subject, settings: Settings, size: Size) -> None:
        self.card, self._settings, self._size = card, settings, size
        self._winners = settings.winners if settings.lottery else 0
        self._pacing: list[Timed] = []
        self.pace: Pace | None = None
        self.wrong: Finding | None = None
        self.doubt: Finding | None = None
        self._paced: Sampled | None = None
        self.rounds = self.alarms = self._on_time = self._link_late = self._won = 0
        self._score = self._busy_s = self._searched_s = self._winner_work = self._table_gib = 0.0
        self._first_alarm: int | None = None
        self._last: tuple[Attempt, Deadline] | None = None
        self._refusal: str | None = None
        self._other_design = False
        self._longest_s = math.inf
        """Within which an answer shows that most of a table stayed."""

    @property
    def deadline_s(self) -> float:
        return self._last[1].reply_s if self._last else 0.0

    def add(self, phase: str, attempt: Attempt, checked: Checked | None, asleep: bool) -> None:
        workload, work = attempt.workload, attempt.workload.work(self._size)
        if workload.name != ("gemm" if phase == "binding" else self._settings.probe):
            raise Altered(f"Card {attempt.card} has a round of another probe.")
        if bool(attempt.terms) != (phase == "watching" and bool(self._settings.lottery)):
            raise Altered(f"Card {attempt.card} has a round that does not follow the settings' lottery.")
        if workload.has_table:
            self._table_gib = min(self._table_gib or math.inf, workload.table_bytes(self._size) / limits.GIB)
        if isinstance(workload, Walk):
            self._longest_s = bound.longest_s(workload, self._size, self.card.refill)
        self._other_design |= not workload.follows(self.card.claimed())
        if phase != "binding":
            self._paced = self._paced or workload
        paced = self._paced or workload
        self.doubt = self.doubt or doubt(
            self.card, self._settings, self._size, phase, attempt, checked, paced
        )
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
        if checked and not late and elapsed_s <= self._longest_s:
            self._on_time += 1
            self._busy_s += deadline.usual_s
        self._link_late += late and control_late
        self._score = max(0.0, self._score + alarm.STEPS[late, control_late])
        if self._score >= alarm.THRESHOLD:
            self.alarms, self._score = self.alarms + 1, 0.0
            self._first_alarm = self._first_alarm or self.rounds

    def _accuse(self, attempt: Attempt, checked: Checked) -> Finding:
        workload, card = attempt.workload, self.card
        sure = not workload.by_design or (
            card.model and card.profile in designs.MEASURED and workload.follows(card.claimed())
        )
        # A losing leaf does not show how near it came, so it counts as a near miss does.
        if not sure and (checked.outcome == "near" or attempt.terms):
            message = (
                "Its matrix products differ from our model of its arithmetic. "
                "No real card has confirmed that model, so it may be wrong. Run `gpuwitness probe`."
            )
            return Finding("near-miss", message, Verdict.INCONCLUSIVE)
        if attempt.terms:
            code, what = (
                "bad-winner",
                "A lottery winner that it sent is repeated, out of range or does not win",
            )
        elif checked.outcome == "uncommitted":
            code, what = "bad-proof", "The samples that it sent do not match its timed answer"
        else:
            code, what = "wrong-answer", f"Its answer to a {workload.name} round is wrong"
        return Finding(code, f"{what}: a fault or a lie.", Verdict.FAIL)

    def findings(self, policy: Policy) -> Iterator[Finding]:
        settings = self._settings
        unit, scale = settings.workload.unit, settings.workload.work_a_unit
        if self.wrong:
            yield self.wrong
            return
        held = settings.probe in ROUNDS
        notes = (each for each in self.card.findings if held or each.code not in _NEED_THE_CATALOG)
        yield from (each for each in notes if each.verdict is not Verdict.PASS)
        if self._first_alarm:
            cause = (
                "the test data was moved off the card, or the card is shared"
                if settings.workload.has_table
                else "the card is shared or slowed"
            )
            message = (
                f"By round {self._first_alarm} its answers were late while the network was not: {cause}."
            )
            yield Finding("alarm", message, Verdict.DEGRADED)
        if self.doubt:
            yield self.doubt
        if self.pace:
            yield from self._judge_pace(self.pace, policy)
        if self._other_design:
            message = (
                "Its matrix products were not checked against the arithmetic of the model that it claims to "
                "be."
            )
            yield Finding("unproven", message, Verdict.INCONCLUSIVE)
        model, memory_mib = self.card.model, self.card.memory_mib
        whole_gib = margins.needed_gib(model, memory_mib, policy) if model else 0
        needed_gib = min(
            whole_gib,
            policy.capacity * settings.memory_bytes / limits.GIB if settings.memory_bytes else math.inf,
        )
        if model and 0 < self._table_gib < needed_gib:
            message = (
                f"It had room for {self._table_gib:.1f} GiB of test data, and a pass needs {needed_gib:.1f} "
                "GiB."
            )
            yield Finding("short-memory", message, margins.of_short(model))
        refusal = (
            f" The last round that went unanswered gave '{printable(self._refusal, 40)}'."
            if self._refusal
            else ""
        )
        if not self.rounds:
            yield Finding(
                "unproven",
                f"No round of it was watched.{refusal}",
                Verdict.INCONCLUSIVE,
            )
        elif self._on_time < policy.on_time * self.rounds and not self.alarms:
            message = (
                f"It was proven on time in only {self._on_time} of {counted(self.rounds, 'round')}. "
                f"In {self._link_late} of the others the network was late too.{refusal}"
            )
            yield Finding("late-rounds", message, Verdict.INCONCLUSIVE)
        if self._won and not self.doubt:
            rate = lottery.least_rate(self._won, self._searched_s, settings.false_alarm) * self._winner_work
            sure = f"{100 * (1 - settings.false_alarm):.9g}%"
            message = (
                f"Its {self._won:,} lottery winners show at least {rate / scale:,.3g} {unit}, with "
                f"confidence {sure}."
            )
            yield Finding("lottery-rate", message)

    def _judge_pace(self, pace: Pace, policy: Policy) -> Iterator[Finding]:
        settings = self._settings
        unit, scale = settings.workload.unit, settings.workload.work_a_unit
        residency, usual_s = settings.workload.has_table, self._pacing[0].work / pace.rate
        if not residency and pace.round_trip_s > _LINK_SHARE * usual_s + LEAST_SLACK_S:
            message = (
                f"A network round trip took {pace.round_trip_s:.3g} s and a round only {usual_s:.3g} s, so "
                "its "
                "deadline is too loose to show much; watch again, with a longer --round."
            )
            yield Finding("slow-link", message, Verdict.INCONCLUSIVE)
        if (first_s := statistics.median(each.elapsed_s for each in self._pacing)) > self._longest_s:
            message = (
                f"Its answers take {1000 * first_s:,.0f} ms, and only one within "
                f"{1000 * self._longest_s:,.0f} ms shows that most of the test data stayed on the card. "
                "Watch from a machine nearer the host, raise or leave out --memory, and leave out --round."
            )
            yield Finding("too-far", message, Verdict.INCONCLUSIVE)
        if settings.probe not in ROUNDS or not self.card.model:
            message = (
                "It is compared only with its own first rounds, so other work that began before them is not "
                "seen."
            )
            yield Finding("own-pace", message)
            return
        beside = 1 + settings.slowdown / 2 if settings.memory_bytes else 1
        rate, needed = pace.rate / scale, self.card.needed_rate(settings.probe, policy) / beside
        # A memory round is no longer than a far link's jitter, for which one more round trip allows.
        if rate * usual_s < needed * (usual_s - residency * pace.round_trip_s):
            message = f"It began at {rate:,.0f} {unit}, and a pass needs {needed:,.0f}."
            verdict = margins.of_slow(
                self.card.model, rate * beside, self.card.claimed_rate(settings.probe), policy
            )
            yield Finding("slow-from-the-start", message, verdict)

    def can_pass(self, findings: Iterable[Finding], policy: Policy, done: float) -> bool:
        """`done` is the share of the watch that is over."""
        lasting = (each for each in findings if done == 1 or each.code not in _MENDABLE)
        too_late = (self.rounds - self._on_time) * done > (1 - policy.on_time) * self.rounds * (1 + 1e-9)
        return verdict_of(lasting) is Verdict.PASS and not too_late

    def _shown_rate(self) -> float | None:
        """Slow controls make a pace seem faster than it was, so none is shown above the hardware's."""
        if not (self.pace and self._paced) or self.doubt:
            return None
        return min(self.pace.rate, self._paced.most_rate(self.card.ceiling)) / self._paced.work_a_unit

    def summary(self, verdict: Verdict, elapsed_s: float, can_pass: bool) -> WatchedCard:
        attempt, deadline = self._last or (None, None)
        residency = self._settings.workload.has_table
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
            rate=self._shown_rate(),
            deadline_s=deadline.reply_s if deadline else None,
            last_round_s=attempt.elapsed_ns / NS_PER_S if attempt else None,
            last_reported_s=attempt.reported_s if attempt else None,
            hidden_share=share,
            hidden_gib=round(self._table_gib / 2 * min(1, deadline.reply_s / self._longest_s), 3)
            if deadline and residency
            else None,
            can_pass=can_pass,
        )
