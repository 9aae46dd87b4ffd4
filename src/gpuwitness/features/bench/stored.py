"""Benchmarks that are read back: to be rebuilt, or to be set side by side."""

import hashlib
from os import PathLike
from pathlib import Path

from gpuwitness.core.errors import WitnessError
from gpuwitness.core.progress import Progress, silent
from gpuwitness.core.verdict import Finding, Verdict, verdict_of
from gpuwitness.evidence.entries import Altered
from gpuwitness.evidence.record import Record, open_record
from gpuwitness.evidence.trust import Trust
from gpuwitness.features.bench import differential
from gpuwitness.features.bench.gather import Trace, traces_by_card
from gpuwitness.features.bench.results import BenchResult, Differential
from gpuwitness.features.bench.run import Source
from gpuwitness.features.verify.steps import verify


def load_source(path: str | PathLike[str], trust: Trust, progress: Progress = silent) -> Source:
    with open_record(path) as record:
        cards = _verified(record, trust, progress)[1]
    unknown = None if trust.signer(record).trusted else record.signer
    with Path(path).open("rb") as file:
        return Source(hashlib.file_digest(file, "sha256").hexdigest(), record.simulated, cards[0], unknown)


def compare_benchmarks(first: Record, second: Record, trust: Trust) -> Differential:
    """Verifies both, and sets each card of the second beside the first card of the first."""
    if first.simulated != second.simulated:
        raise WitnessError(
            "not-comparable", "One record is simulated and the other is not; give two of a kind."
        )
    (one, firsts), (other, seconds) = _verified(first, trust), _verified(second, trust)
    findings = [
        Finding(
            "own-verdict",
            f"By itself, {each.record} gets '{verdict}'; `gpuwitness verify` says why.",
            verdict,
        )
        for each in (one, other)
        if (verdict := each.verdict if each.signer and each.signer.trusted else each.recorded_verdict)
        and verdict is not Verdict.PASS
    ]
    judged = []
    for traces in seconds:
        pairs = list(differential.between_cards(firsts[0], traces))
        card = f" (card {traces[0].output.card} of the second)" * (len(seconds) > 1)
        findings += differential.findings(pairs, f"The two records{card}")
        judged += pairs
    return Differential(
        verdict=verdict_of(findings),
        simulated=one.simulated,
        findings=tuple(findings),
        differences=tuple(difference for difference, _ in judged),
    )


def _verified(
    record: Record, trust: Trust, progress: Progress = silent
) -> tuple[BenchResult, list[list[Trace]]]:
    if record.kind == "bench":
        result = verify(record.path, key=trust, allow_simulated=True, progress=progress)
        if result.signer is None:
            raise Altered(result.findings[0].code, f"{record.path}: {result.findings[0].message}")
        if isinstance(result, BenchResult) and (cards := traces_by_card(record)):
            return result, cards
    raise WitnessError(
        "no-measurements",
        f"{record.path} holds no card's measurements; `gpuwitness bench TARGET` makes such a record.",
    )
