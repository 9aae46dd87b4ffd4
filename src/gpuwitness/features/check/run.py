"""Runs a check: three timed rounds on every card at once, and only then the CPU's recomputation."""

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Annotated, cast

import msgspec

from gpuwitness import catalog
from gpuwitness.arithmetic.profile_file import Profile
from gpuwitness.core import limits
from gpuwitness.core.clock import NS_PER_S
from gpuwitness.core.policy import Policy
from gpuwitness.core.progress import Progress, silent
from gpuwitness.evidence.entries import Entry
from gpuwitness.evidence.journal import Journal
from gpuwitness.features.check import plan, tries
from gpuwitness.features.check.choice import Choice
from gpuwitness.features.check.decide import decide
from gpuwitness.features.check.health import Started, end_health, start_health
from gpuwitness.features.check.kind import CHECK
from gpuwitness.features.check.leaves import Scan
from gpuwitness.features.check.links import ask_links
from gpuwitness.features.check.rates import Rate, rates_of
from gpuwitness.features.check.results import CheckResult
from gpuwitness.features.check.rounds import Commit, Examiner, Round, Workload
from gpuwitness.features.check.subjects import GLIMPSE, Request, Subject, subjects
from gpuwitness.features.identity.look_up import visit
from gpuwitness.features.identity.outcomes import LookUp
from gpuwitness.hosts.inventory import Inventory, State, take_inventory
from gpuwitness.hosts.session import Session
from gpuwitness.workloads.gemm.spec import Gemm
from gpuwitness.workloads.memory import bound
from gpuwitness.workloads.memory.layout import CHUNK_BYTES
from gpuwitness.workloads.memory.spec import Memory, table_key
from gpuwitness.workloads.sampled import fresh_nonce
from gpuwitness.workloads.size import size_for

STEPS = 7
_KERNELS = ("gemm.cu", "patches.cu", "memory.cu", "die.cu")
_FIGURES = {"gemm": "tflops", "fp8": "fp8_tflops", "memory": "bandwidth_gbs"}


def run_check(
    session: Session,
    expected: catalog.Expectation | None,
    policy: Policy,
    *,
    quick: bool = False,
    profile: Profile | None = None,
    choice: Choice | None = None,
    out: str | os.PathLike[str] | None = None,
    listings: Sequence[str] | None = None,
    stall_s: Callable[[], float] | None = None,
    progress: Progress = silent,
) -> CheckResult:
    """Closes the session as soon as the host's part is done. `listings` is as in `visit`.

    `stall_s` tells the longest that this process has been kept from running.
    """
    request = Request.of(session.target, expected, quick=quick, profile=profile)
    with Journal(out, CHECK, simulated=session.simulated) as journal:
        progress("Starting the cards", 1, STEPS)
        inventory = take_inventory(session, _KERNELS, choice.among if choice else None)
        request = msgspec.structs.replace(request, cards=choice.among(inventory) if choice else None)
        journal.observe("request", request)
        journal.observe("inventory", inventory)
        cards = subjects(request, inventory)
        chosen = [card.index for card in cards if request.tests(card)]
        watched = start_health(session, journal, chosen)
        # Before any table exists: for a while after one is freed, copies to the card run at under half speed.
        ask_links(session, journal, chosen)
        check = _Check(Examiner(session, journal), cards, chosen, quick, policy, progress)
        check.challenge()
        if stall_s:
            journal.observe("stall", stall_s())
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            # A fleet recomputes at a priority too low to serve a host at, so there that waits.
            if listings is None:
                check.recompute(pool)
            look_up = check.describe(inventory, watched, listings)
            session.close()
            progress("Recomputing on the CPU", 6, STEPS)
            if listings is not None:
                check.recompute(pool)
        check.reduce()
        # A fleet writes its results beside its records, to be passed on with them.
        result = decide(journal, policy, look_up if listings is None else None)
    return msgspec.structs.replace(result, record=str(journal.path))


class _Check:
    def __init__(
        self,
        examiner: Examiner,
        cards: list[Subject],
        chosen: list[int],
        quick: bool,
        policy: Policy,
        progress: Progress,
    ) -> None:
        self._examiner = examiner
        self._journal = examiner.journal
        self._cards, self._quick, self._policy = cards, quick, policy
        self._progress = progress
        self._size = size_for(examiner.session.simulated)
        self._tries: dict[str, list[Round]] = {}
        self._ties: list[Entry] = []
        self._scans: list[Entry] = []
        self._checks: dict[str, list[Future[Entry]]] = {}
        """By the hash of a try's timing."""
        self._free_bytes = self._ask_free_bytes(chosen)
        round_trip_s = examiner.round_trip_ns([*self._free_bytes]) / NS_PER_S
        self._durations_s = plan.durations_s(quick, round_trip_s)

    def challenge(self) -> None:
        self._progress("Timing 16-bit products", 2, STEPS)
        self._gemm("gemm", [*self._free_bytes])
        answered = self._tries["gemm"][0].commits
        self._progress("Timing fp8 products", 3, STEPS)
        self._gemm("fp8", [card for card in answered if "fp8" in self._cards[card].rounds])
        self._progress("Filling the memory", 4, STEPS)
        self._memory({card: self._journal.blob(commit.blobs[0]) for card, commit in answered.items()})
        self._journal.checkpoint()

    def describe(self, inventory: Inventory, watched: Started, listings: Sequence[str] | None) -> LookUp:
        """Last, and past the examiner, so that no trouble here can touch what the rounds proved."""
        self._progress("Reading the dies", 5, STEPS)
        session, cards = self._examiner.session, [*self._tries["memory"][0].openings]
        session.ask("memory.release", {card: {} for card in cards}, object, timeout_s=limits.ANSWER_S)
        end_health(session, self._journal, watched)
        return visit(session, self._journal, inventory, cards, listings)

    def recompute(self, pool: Executor) -> None:
        for each in itertools.chain(*self._tries.values()):
            self._checks[each.timing.hash] = [
                pool.submit(self._check_leaves, each, card) for card in each.openings
            ]

    def reduce(self) -> None:
        journal, capacities = self._journal, []
        rates = {name: [self._prove_rates(name, each) for each in made] for name, made in self._tries.items()}
        glimpses = sorted(rates.pop(GLIMPSE, []), key=lambda each: min(_own(each), default=0))[-1:]
        refills = {card.index: card.refill for card in self._cards}
        for entry, ties in zip(rates["memory"], self._ties, strict=True):
            capacities.append(journal.reduce("capacity/2", [entry, ties, *glimpses], refills))
        for name, entries in rates.items():
            held = [each.read(dict[int, float]) if name == "memory" else {} for each in capacities] + [{}]
            proven = [(entry.read(dict[int, Rate]), gib) for entry, gib in zip(entries, held, strict=False)]
            best = tries.better(self._cards, name, proven, self._policy)
            for card, rate in proven[best][0].items():
                unknown = name == "gemm" and self._cards[card].profile is None
                figure = "integer_tops" if unknown else _FIGURES[name]
                journal.claim(f"card {card} {figure}", entries[best], str(card), "proven")
                if card in proven[best][1] and self._cards[card].holds_memory_at(rate.proven, self._policy):
                    journal.claim(f"card {card} memory_gib", capacities[best], str(card))
        for scan in self._scans:
            journal.reduce("faults/1", [scan])

    def _needs(self, name: str, answers: Round) -> dict[int, float]:
        return {card: self._cards[card].needed_rate(name, self._policy) for card in answers.openings}

    def _prove_rates(self, name: str, answers: Round) -> Entry:
        checks = (done.result() for done in self._checks[answers.timing.hash])
        return self._journal.reduce("rates/2", [answers.timing, *checks], self._needs(name, answers))

    def _check_leaves(self, answers: Round, card: int) -> Entry:
        commit = answers.commits[card].read(Commit)
        checked = self._journal.reduce("leaves/1", [answers.openings[card]], plan.rivals(commit.workload))
        again = " again" * (answers is not self._tries[commit.round][0])
        self._journal.claim(f"card {card} {commit.round} answers{again}", checked, "outcome")
        return checked

    def _ask_free_bytes(self, cards: list[int]) -> dict[int, int]:
        states = self._examiner.ask("card.state", {card: {} for card in cards}, State)
        return {card: state.value.free_bytes for card, state in states.items()}

    def _try(
        self,
        name: str,
        cards: Iterable[int],
        sized: Callable[[list[int]], Mapping[int, Workload]],
        window_s: float,
    ) -> None:
        """A round that leaves any card short is put once more to all that answered it."""
        made = self._tries[name] = []
        for _ in range(tries.TRIES):
            made.append(self._examiner.round(name, sized([*cards]), plan.draws(name, self._quick), window_s))
            if self._will_do(name, made[-1]):
                break
            cards = made[-1].openings

    def _will_do(self, name: str, answers: Round) -> bool:
        """If its leaves turn out to be right."""
        rates = rates_of(self._journal, answers.timing, answers.openings.values(), self._needs(name, answers))
        if name == GLIMPSE:
            walks = {card: cast(Memory, answers.commits[card].read(Commit).workload) for card in rates}
            return all(
                rates[card].alone
                * bound.longest_s(walk, self._size, self._cards[card].refill, plan.GLIMPSE_HIDDEN)
                > walk.work(self._size) / walk.work_a_unit
                for card, walk in walks.items()
            )
        if name == "memory":
            self._ties.append(self._journal.reduce("ties/1", answers.openings.values()))
            tied = self._ties[-1].read(dict[int, bool])
            if not all(map(tied.get, rates)):
                return False
        return not tries.slow(self._cards, name, rates, self._policy)

    def _prepare(self, name: str, workloads: Mapping[int, Workload]) -> list[int]:
        orders = {
            card: each.set_up(self._cards[card].claimed(name), self._size) for card, each in workloads.items()
        }
        feature = "memory" if name == "memory" else "gemm"
        return [*self._examiner.ask(f"{feature}.prepare", orders, object, limits.PREPARE_S)]

    def _gemm(self, name: str, cards: list[int]) -> None:
        duration_s = self._durations_s[name]

        def sized(cards: list[int]) -> dict[int, Gemm]:
            free = self._free_bytes
            return {
                card: plan.gemm(self._cards[card], name, self._size, free[card], duration_s) for card in cards
            }

        self._try(name, self._prepare(name, sized(cards)), sized, duration_s)

    def _memory(self, gemm_roots: Mapping[int, bytes]) -> None:
        examiner, duration_s = self._examiner, self._durations_s["memory"]
        free = self._ask_free_bytes(
            [*examiner.ask("gemm.release", {card: {} for card in gemm_roots}, object)]
        )
        keys = {card: table_key(bytes.fromhex(fresh_nonce()), gemm_roots[card]) for card in free}

        joint = len(examiner.session.spans) > 1
        quick = self._quick and not joint  # A glimpse has little time to spare.

        def alone(cards: Iterable[int]) -> dict[int, Memory]:
            return {
                card: plan.memory(self._cards[card], keys[card], self._size, free[card], duration_s, quick)
                for card in cards
            }

        def in_step(cards: list[int]) -> dict[int, Memory]:
            if len(cards) < 2:
                return alone(cards)
            order = {"trial_s": plan.TRIALS_S[len(self._tries["memory"])]}
            paces = examiner.ask("memory.pace", dict.fromkeys(cards, order), _Pace)
            walks = alone(paces)
            wave_s = {
                card: max(reply.value.wave_s, plan.least_wave_s(self._cards[card], walks[card], self._size))
                for card, reply in paces.items()
            }
            return plan.in_step(walks, examiner.session.spans, wave_s, duration_s)

        def short(cards: list[int]) -> dict[int, Memory]:
            walks = alone(cards).items()
            return {
                card: self._cards[card].shortened(each, self._size, plan.GLIMPSE_HIDDEN)
                for card, each in walks
            }

        ready = self._prepare("memory", alone(free))
        self._progress("Timing reads of the memory", 5, STEPS)
        self._try("memory", ready, in_step, duration_s)
        first, last = self._tries["memory"][0], self._tries["memory"][-1]
        if joint:
            self._try(GLIMPSE, last.openings, short, duration_s)
        orders = {card: {"room": limits.BAD_CHUNKS} for card in first.commits}
        scans = examiner.ask("memory.scan", orders, Scan, max_body_bytes=limits.BAD_CHUNKS * CHUNK_BYTES)
        self._scans = [
            self._journal.observe("scan", scan.value, parents=[first.commits[card]], blobs=[scan.body])
            for card, scan in scans.items()
        ]


class _Pace(msgspec.Struct, frozen=True):
    wave_s: Annotated[float, msgspec.Meta(ge=1e-9, le=1e9)]


def _own(rates: Entry) -> list[float]:
    return [rate.alone for rate in rates.read(dict[int, Rate]).values()]
