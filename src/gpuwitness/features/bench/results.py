"""What a benchmark returns: tables of figures, and a soak's time series."""

from typing import Literal

import msgspec

from gpuwitness.core.verdict import Label, Result, Verdict

Stability = Literal["bit-stable", "bounded"]


class Fault(msgspec.Struct, frozen=True):
    """An element that is not what the CPU computes. Its values are float32 bits, in hex."""

    run: int
    """0 is the output that was committed to."""
    row: int
    column: int
    bits: tuple[int, ...]
    """Those that differ, where 0 is the lowest and 31 the sign."""
    found: str
    expected: str


class Guard(msgspec.Struct, frozen=True):
    """A test within a tolerance. Its figures are relative errors."""

    name: str
    residual: float
    floor: float | None
    """What the CPU expects of a right answer. None where the tolerance is a bound, and not calibrated."""
    tolerance: float
    label: Label


class Step(msgspec.Struct, frozen=True):
    stage: Literal["acquire", "witness", "decide", "repair"]
    outcome: str


class Measurement(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    """Its claims are named `card INDEX NAME FIGURE`."""
    family: Literal["product", "attention", "atomics", "bandwidth", "own"]
    format: str | None
    size: int
    """The rows of its output."""
    verdict: Verdict
    rate: float | None
    """Over all the timed batches, by the host's clock, and so only reported."""
    unit: str
    spread: float | None = None
    """The batches' median absolute deviation, as a share of the median."""
    digest: str
    stability: Stability | None = None
    divergence: float | None = None
    """The most that an element of a bounded output moved between runs."""
    recomputed: int = 0
    """Elements that the reader's CPU redid to the bit."""
    wrong: int = 0
    guards: tuple[Guard, ...] = ()
    faults: tuple[Fault, ...] = ()
    transcript: tuple[Step, ...] = ()


class Sample(msgspec.Struct, frozen=True, kw_only=True):
    """About a second of a soak, as the host reports it. Counts run from the soak's start."""

    time_s: float
    checks: int
    differences: int
    tflops: float
    sm_clock_mhz: float | None
    temperature_c: float | None
    power_w: float | None


class Soak(msgspec.Struct, frozen=True, kw_only=True):
    duration_s: float
    checks: int
    """Whole outputs that the host compared, bit for bit, with one that it committed to."""
    errors: int
    """Wrong elements that the CPU confirmed."""
    recomputed: int
    faults: tuple[Fault, ...]
    samples: tuple[Sample, ...]


class BenchCard(msgspec.Struct, frozen=True, kw_only=True):
    index: int
    name: str
    profile: str | None
    verdict: Verdict
    measurements: tuple[Measurement, ...] = ()
    soak: Soak | None = None


class Difference(msgspec.Struct, frozen=True, kw_only=True):
    """One measurement on two cards, or on a card and then on a CPU."""

    name: str
    card: int | None
    """The second of the two; None for a CPU."""
    bits: Literal["same", "different", "not comparable"]
    share: float
    """How much of the output was compared."""
    rows: tuple[int, int] | None = None
    """The first and last row of the first band that differs."""
    stabilities: tuple[Stability | None, Stability | None]
    residuals: tuple[float | None, float | None]
    rates: tuple[float | None, float | None]
    unit: str


class BenchResult(Result, frozen=True, kw_only=True):
    target: str
    code_sha256: str
    cards: tuple[BenchCard, ...]
    rebuilt: tuple[Difference, ...] = ()
    """With `--from`: the earlier record first, and this one second."""


class Differential(Result, frozen=True, kw_only=True):
    differences: tuple[Difference, ...]


class OwnResult(Result, frozen=True, kw_only=True):
    """Of a record of the user's own products."""

    measurements: tuple[Measurement, ...]
