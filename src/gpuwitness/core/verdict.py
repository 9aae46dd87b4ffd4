"""Verdicts, the findings that support them, and what every command returns."""

import enum
from collections.abc import Iterable
from typing import Any

import msgspec


class Verdict(enum.StrEnum):
    """Listed from the worst to the best."""

    FAIL = "fail"
    DEGRADED = "degraded"
    ERROR = "error"
    INCONCLUSIVE = "inconclusive"
    PASS = "pass"

    @property
    def exit_code(self) -> int:
        return {"pass": 0, "fail": 1, "error": 2, "degraded": 3, "inconclusive": 4}[self.value]


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=list(Verdict).index, default=Verdict.PASS)


class Finding(msgspec.Struct, frozen=True):
    """One thing learned. `code` is stable; `verdict` is the best that it allows, so a note has `pass`."""

    code: str
    message: str
    verdict: Verdict = Verdict.PASS
    card: int | None = None


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    return worst(finding.verdict for finding in findings)


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: list(Verdict).index(finding.verdict)))


class Label(enum.StrEnum):
    """What a claim rests on, listed from the weakest to the strongest."""

    REPORTED = "reported"
    WITNESSED = "witnessed"
    RECOMPUTED = "recomputed"


class Claim(msgspec.Struct, frozen=True):
    """A figure that a record states. Its signer chose `name`; `source` is where the figure really stands."""

    name: str
    value: Any
    label: Label
    source: str


class Signer(msgspec.Struct, frozen=True):
    key: str
    trusted: bool


class Result(msgspec.Struct, frozen=True, kw_only=True):
    """What `--json` prints. Each command's result adds its own fields."""

    verdict: Verdict
    simulated: bool = False
    findings: tuple[Finding, ...] = ()
    record: str | None = None
    claims: tuple[Claim, ...] = ()
    signer: Signer | None = None
    """Only `verify` fills in `claims` and `signer`."""
    recorded_verdict: Verdict | None = None
    """Where the verdict would rest on an unknown signer's word: what it would be if they were trusted."""

    @property
    def figures_are_proven(self) -> bool:
        return self.recorded_verdict is None
