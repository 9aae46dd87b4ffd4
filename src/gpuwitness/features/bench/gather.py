"""Collects all that a log holds of each output."""

from collections import Counter
from typing import Any

import msgspec

from gpuwitness.evidence.entries import Altered
from gpuwitness.evidence.kinds import Log, only
from gpuwitness.features.bench import exact, freivalds, plan
from gpuwitness.features.bench.figures import Summary
from gpuwitness.features.bench.observations import Bands, Engine, Figures, Output, Spell, output_in
from gpuwitness.hosts.inventory import Inventory


class Trace(msgspec.Struct, frozen=True):
    """What it takes to compare an output with another card's."""

    output: Output
    bands: bytes
    figures: Figures


class Evidence(msgspec.Struct):
    output: Output
    bands: bytes
    measured: bool
    """As `plan.is_measured`."""
    one_chain: bool = False
    all_checked: bool = True
    """False if the record shows part of the output that nothing recomputes."""
    shown: list[exact.Checked] = []
    """Of the committed output: opened tiles, and whole bands."""
    differences: list[exact.Checked] = []
    residuals: freivalds.Residuals = {}
    summary: Summary | None = None
    spell: Spell | None = None

    @property
    def trace(self) -> Trace:
        summary, first = self.summary, next(iter(sorted(self.residuals.items())), None)
        figures = Figures(
            self.one_chain and self.measured,
            summary.stability if summary else None,
            first[1].residual if first else None,
            summary.rate if summary else None,
        )
        return Trace(self.output, self.bands, figures)


def gather(log: Log) -> list[Evidence]:
    found = _outputs(log)
    _hold_to_one_check_each(log, found)

    def each(name: str, shape: Any) -> list[tuple[Evidence, Any]]:
        pairs = []
        for entry in log.entries(name):
            observation = log.entry(entry.parents[0]) if entry.role == "reduction" else entry
            pairs.append((found[observation.parents[0]], entry.read(shape)))
        return pairs

    for evidence, engine in each("engine", Engine):
        evidence.one_chain = engine.one_chain
    for evidence, checked in each("tiles/1", exact.Checked) + each("bands/1", exact.Checked):
        evidence.shown.append(checked)
    for evidence, checked in each("differences/1", exact.Checked):
        evidence.differences.append(checked)
    for name in ("freivalds/1", "checksums/1"):
        for evidence, residuals in each(name, freivalds.Residuals):
            if evidence.residuals:
                raise Altered("The record probes one output twice.")
            evidence.residuals = residuals
    for evidence, summary in each("summary/1", Summary) + each("summary/2", Summary):
        evidence.summary = summary
    for evidence, spell in each("spell", Spell):
        evidence.spell = spell
    return list(found.values())


def _outputs(log: Log) -> dict[str, Evidence]:
    outputs = [(entry, *output_in(log, entry)) for entry in log.entries("output")]
    cards = only(log, "inventory").read(Inventory).cards if outputs else ()
    if any(output.card >= len(cards) for _, output, _ in outputs):
        raise Altered("The record has an output of a card that the host did not list.")
    return {
        entry.hash: Evidence(output, bands, plan.is_measured(cards[output.card], output.workload))
        for entry, output, bands in outputs
    }


def _hold_to_one_check_each(log: Log, found: dict[str, Evidence]) -> None:
    """Checked twice, elements would count twice. Left unchecked, wrong ones would stand in a pass."""
    for name, reduction in (("opening", "tiles/1"), ("bands", "bands/1")):
        checks = Counter(entry.parents[0] for entry in log.entries(reduction))
        seen = set()
        for entry in log.entries(name):
            place = entry.parents[0], entry.read(Bands).first if name == "bands" else None
            if checks[entry.hash] > 1 or place in seen:
                raise Altered("The record counts the same part of an output twice.")
            seen.add(place)
            found[entry.parents[0]].all_checked &= entry.hash in checks


def earlier_traces(log: Log) -> dict[str, Trace]:
    """Those of the record that this one rebuilds, by the hash of their entries here."""
    traces = {}
    for entry in log.entries("earlier-figures"):
        earlier = log.entry(entry.parents[0])
        traces[earlier.hash] = Trace(*output_in(log, earlier), entry.read(Figures))
    return traces


def traces_by_card(log: Log) -> list[list[Trace]]:
    """A soak's outputs are left out: nobody else has their inputs."""
    cards: dict[int, list[Trace]] = {}
    for evidence in gather(log):
        if evidence.summary:
            cards.setdefault(evidence.output.card, []).append(evidence.trace)
    return [cards[card] for card in sorted(cards)]
