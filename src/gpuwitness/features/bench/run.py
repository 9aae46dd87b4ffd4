"""Runs a benchmark or a soak on all of a host's cards at once, or rebuilds an earlier one on the CPU."""

import hashlib
import math
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.policy import Policy
from gpuwitness.core.progress import Progress, silent
from gpuwitness.cuda.sources import kernel_sources
from gpuwitness.evidence import merkle
from gpuwitness.evidence.entries import Entry, canonical
from gpuwitness.evidence.journal import Journal
from gpuwitness.features.bench import exact, freivalds, plan
from gpuwitness.features.bench.decide import CPU, decide
from gpuwitness.features.bench.gather import Trace
from gpuwitness.features.bench.kind import BENCH
from gpuwitness.features.bench.observations import (
    Bands,
    Engine,
    Environment,
    Opening,
    Output,
    Request,
    Runs,
    Spell,
)
from gpuwitness.features.bench.results import BenchResult
from gpuwitness.hosts.asking import Asker
from gpuwitness.hosts.bundle import worker_sources
from gpuwitness.hosts.inventory import Inventory, take_inventory
from gpuwitness.hosts.session import Reply, Session
from gpuwitness.workloads import sampling
from gpuwitness.workloads.bench import layout
from gpuwitness.workloads.bench.spec import Workload

T = TypeVar("T")
Out = str | os.PathLike[str] | None
# The load pauses for a few round trips between spells, so they are long. A kill loses at most one.
_SPELL_S = 30
_LISTED_BYTES = limits.BENCH_FAULTS * layout.DIFFERENCE.size


class Source(msgspec.Struct, frozen=True):
    """An earlier record, which has been verified: its first card's outputs."""

    sha256: str
    simulated: bool
    traces: Sequence[Trace]
    unknown_signer: str | None = None


def run_bench(
    session: Session,
    policy: Policy,
    *,
    soak_s: float = 0,
    source: Source | None = None,
    size: plan.Plan | None = None,
    workloads: Sequence[Workload] = (),
    out: Out = None,
    progress: Progress = silent,
) -> BenchResult:
    if source and source.simulated != session.simulated:
        raise WitnessError(
            "bad-source",
            "With --from, a simulated record needs a simulated host, and a real record a real host.",
        )
    size = size or (plan.SMALL if session.simulated else plan.REAL)
    workloads = (
        [each.output.workload for each in source.traces] if source else workloads or plan.workloads(size)
    )
    request = Request(
        target=session.target,
        code_sha256=code_sha256(),
        workloads=() if soak_s else tuple(workloads),
        soak_s=soak_s,
        source_sha256=source.sha256 if source else None,
        unknown_signer=source.unknown_signer if source else None,
    )
    with Journal(out, BENCH, simulated=session.simulated) as journal:
        progress("Starting the cards", 0, 1)
        inventory = take_inventory(session)
        journal.observe("request", request)
        journal.observe("inventory", inventory)
        _copy_earlier(journal, source)
        bench = _Bench(session, journal, inventory, size, policy)
        if soak_s:
            bench.soak(soak_s, progress)
        for done, workload in enumerate(request.workloads):
            progress(f"Measuring the {plan.name_of(workload)}", done, len(workloads))
            bench.measure(workload, source.traces if source else ())
        session.close()
        result = decide(journal, policy)
    return msgspec.structs.replace(result, record=str(journal.path))


def rebuild_on_cpu(
    source: Source, policy: Policy, out: Out = None, progress: Progress = silent
) -> BenchResult:
    with Journal(out, BENCH, simulated=source.simulated) as journal:
        journal.observe(
            "request",
            Request(
                target=CPU,
                code_sha256=code_sha256(),
                source_sha256=source.sha256,
                unknown_signer=source.unknown_signer,
            ),
        )
        for done, (trace, entry) in enumerate(
            zip(source.traces, _copy_earlier(journal, source), strict=True)
        ):
            workload = trace.output.workload
            progress(f"Rebuilding the {plan.name_of(workload)}", done, len(source.traces))
            if workload.is_exact:
                rebuilt = journal.reduce("rebuilt/1", [entry], exact.first_band_to_rebuild(workload))
                journal.claim(f"{plan.name_of(workload)} different bands", rebuilt, "different")
        result = decide(journal, policy)
    return msgspec.structs.replace(result, record=str(journal.path))


def code_sha256() -> str:
    return hashlib.sha256(canonical({"worker": worker_sources(), "kernels": kernel_sources()})).hexdigest()


def _copy_earlier(journal: Journal, source: Source | None) -> list[Entry]:
    entries = []
    for trace in source.traces if source else ():
        entries.append(journal.observe("earlier", trace.output, blobs=[trace.bands]))
        journal.observe("earlier-figures", trace.figures, parents=entries[-1:])
    return entries


class _Bench:
    def __init__(
        self, session: Session, journal: Journal, inventory: Inventory, size: plan.Plan, policy: Policy
    ) -> None:
        self._asker, self._journal, self._size, self._policy = Asker(session, journal), journal, size, policy
        self._cards = dict(enumerate(inventory.cards))
        self._done: dict[Workload, set[int]] = {}
        replies = self._ask("environment", {card: {} for card in self._cards}, Environment)
        self._cards = {card: self._cards[card] for card in replies}
        for reply in list(replies.values())[:1]:
            journal.observe("environment", reply.value)

    def measure(
        self, workload: Workload, earlier: Sequence[Trace], decisions: Mapping[int, Entry] | None = None
    ) -> None:
        """With `decisions`, it is the repair that they called for on those cards."""
        journal, done = self._journal, self._done.setdefault(workload, set())
        cards = [card for card in (decisions or self._cards) if card not in done]
        done.update(cards)
        outputs = self._acquire(workload, cards, decisions or {})
        bands = {card: journal.blob(entry.blobs[0]) for card, entry in outputs.items()}
        guards = self._sketch(workload, outputs, bands)
        self._repeat(workload, outputs)
        if workload.is_exact:
            for card, checked in self._open(workload, outputs).items():
                journal.claim(_caption(card, workload, "wrong elements"), checked, "wrong")
            self._settle_disputes(workload, outputs, bands, earlier)
        else:
            for card, entry in self._read(
                workload, outputs, dict.fromkeys(outputs, Bands(0, workload.bands))
            ):
                guards[card] = journal.reduce("checksums/1", [entry])
        coarse = {}
        for card, residuals in guards.items():
            for guard in residuals.value:
                journal.claim(_caption(card, workload, f"{guard} residual"), residuals, guard, "residual")
            decision = journal.reduce("decision/1", [residuals], self._policy.residual)
            if decision.value == "too coarse":
                coarse[card] = decision
        if coarse and (repair := plan.repair_of(workload)):
            self.measure(repair, earlier, coarse)
        journal.checkpoint()

    def soak(self, duration_s: float, progress: Progress) -> None:
        journal, spells = self._journal, math.ceil(duration_s / _SPELL_S)
        checked: dict[int, list[Entry]] = {card: [] for card in self._cards}
        for done in range(spells):
            progress("Soaking", done, spells)
            workload = plan.fresh_product(self._size)
            outputs = self._acquire(workload, [*self._cards], {})
            orders = {card: {"duration_s": duration_s / spells} for card in outputs}
            for card, reply in self._ask("soak", orders, Spell, _LISTED_BYTES).items():
                spell = journal.observe("spell", reply.value, parents=[outputs[card]], blobs=[reply.body])
                checked[card].append(journal.reduce("differences/1", [spell]))
            opened = self._open(workload, outputs)
            bands = {card: journal.blob(entry.blobs[0]) for card, entry in outputs.items()}
            self._settle_disputes(workload, outputs, bands, ())
            journal.checkpoint()
            # A card that has refused once would only pulse.
            self._cards = {card: self._cards[card] for card in opened if len(checked[card]) > done}
            if not self._cards:
                break
        for card, entries in checked.items():
            if entries:
                total = journal.reduce("total/1", entries)
                journal.claim(f"card {card} soak checks", total, "checks")
                journal.claim(f"card {card} soak errors", total, "errors")

    def _acquire(self, workload: Workload, cards: list[int], causes: Mapping[int, Entry]) -> dict[int, Entry]:
        able = [card for card in cards if plan.can_run(self._cards[card], workload)]
        designs = {card: plan.design_for(self._cards[card], workload) for card in able}
        order = msgspec.to_builtins(workload) | {"room": limits.BENCH_FAULTS * workload.is_exact}
        orders = {
            card: order | {"design": each and msgspec.structs.astuple(each)} for card, each in designs.items()
        }
        outputs = {}
        for card, reply in self._ask("acquire", orders, Engine, workload.bands * merkle.HASH_BYTES).items():
            output = Output(card, workload, designs[card])
            parents = [causes[card]] if causes else []
            outputs[card] = self._journal.observe("output", output, parents=parents, blobs=[reply.body])
            self._journal.observe("engine", reply.value, parents=[outputs[card]])
        return outputs

    def _sketch(
        self, workload: Workload, outputs: Mapping[int, Entry], bands: Mapping[int, bytes]
    ) -> dict[int, Entry]:
        size, guards = freivalds.sketch_bytes(workload), {}
        orders = {
            card: {"seed": freivalds.probe_seed(workload, bands[card]).hex()} for card in outputs if size
        }
        for card, reply in self._ask("sketch", orders, object, size).items():
            sketch = self._journal.observe("sketch", None, parents=[outputs[card]], blobs=[reply.body])
            guards[card] = self._journal.reduce("freivalds/1", [sketch])
        return guards

    def _repeat(self, workload: Workload, outputs: Mapping[int, Entry]) -> None:
        journal, size = self._journal, self._size
        roots_bytes = size.batches * workload.bands * merkle.HASH_BYTES
        orders = {card: {"batches": size.batches, "batch_s": size.batch_s} for card in outputs}
        for card, reply in self._ask("repeat", orders, Runs, roots_bytes + _LISTED_BYTES).items():
            blobs = [reply.body[roots_bytes:], reply.body[:roots_bytes]]
            runs = journal.observe("runs", reply.value, parents=[outputs[card]], blobs=blobs)
            summary = journal.reduce("summary/2", [runs])
            for figure in ("rate", "digest", "stability"):
                journal.claim(_caption(card, workload, figure), summary, figure)
            if workload.is_exact and reply.value.differences:
                journal.reduce("differences/1", [runs])

    def _open(self, workload: Workload, outputs: Mapping[int, Entry]) -> dict[int, Entry]:
        """Each card has its own salt, made after it has committed."""
        journal, checked = self._journal, {}
        openings = {card: Opening(secrets.token_hex(32), self._size.draws) for card in outputs}
        orders = {
            card: {"leaves": exact.picked(workload, journal.blob(outputs[card].blobs[0]), opening)}
            for card, opening in openings.items()
        }
        most_bytes = sampling.most_opening_bytes(self._size.draws, workload.band_tiles)
        for card, reply in self._ask("open", orders, object, most_bytes).items():
            opening = journal.observe("opening", openings[card], parents=[outputs[card]], blobs=[reply.body])
            checked[card] = journal.reduce("tiles/1", [opening])
        return checked

    def _settle_disputes(
        self,
        workload: Workload,
        outputs: Mapping[int, Entry],
        bands: Mapping[int, bytes],
        earlier: Sequence[Trace],
    ) -> None:
        """Where two cards of one design disagree, each shows a band in which they do."""
        designs = {card: entry.read(Output).design for card, entry in outputs.items()}
        rivals = {(designs[card], bands[card]) for card in outputs}
        rivals |= {(each.output.design, each.bands) for each in earlier if each.output.workload == workload}
        for card in outputs:
            others = (theirs for design, theirs in rivals if design == designs[card])
            disputed = {exact.first_differing_band(bands[card], theirs) for theirs in others}
            for band in sorted(each for each in disputed if each is not None)[: limits.BENCH_DISPUTES]:
                self._read(workload, outputs, {card: Bands(band, 1)})

    def _read(
        self, workload: Workload, outputs: Mapping[int, Entry], wanted: Mapping[int, Bands]
    ) -> list[tuple[int, Entry]]:
        rows, entries = workload.band_rows, []
        orders = {
            card: {"first_row": each.first * rows, "rows": each.count * rows} for card, each in wanted.items()
        }
        most_bytes = 4 * workload.columns * max((each["rows"] for each in orders.values()), default=0)
        for card, reply in self._ask("read", orders, object, most_bytes).items():
            entry = self._journal.observe("bands", wanted[card], parents=[outputs[card]], blobs=[reply.body])
            self._journal.reduce("bands/1", [entry])
            entries.append((card, entry))
        return entries

    def _ask(
        self, step: str, orders: Mapping[int, Any], shape: type[T], most: int = 0
    ) -> dict[int, Reply[T]]:
        return self._asker.ask(f"bench.{step}", orders, shape, limits.PREPARE_S, most) if orders else {}


def _caption(card: int, workload: Workload, figure: str) -> str:
    return f"card {card} {plan.name_of(workload)} {figure}"
