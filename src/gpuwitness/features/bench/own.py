"""The witnesses for a product of the user's own. The record holds a, b and c, so the reader redoes all."""

import hashlib
import math
import os
from collections.abc import Sequence
from types import TracebackType
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np

from gpuwitness.arithmetic import designs, matmul
from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.policy import Policy, load_policy
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Label, Verdict, verdict_of
from gpuwitness.evidence.entries import Altered, Entry
from gpuwitness.evidence.journal import Journal
from gpuwitness.evidence.kinds import Kind, Log, Work
from gpuwitness.features.bench import costs, exact, freivalds, judge
from gpuwitness.features.bench.results import Measurement, OwnResult
from gpuwitness.hosts.inventory import Text
from gpuwitness.workloads import sampling
from gpuwitness.workloads.bench.spec import Floats, to_bf16
from gpuwitness.workloads.costs import product_s

_Length = Annotated[int, msgspec.Meta(ge=1, le=limits.OWN_SIDE)]
_FORMATS = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}
# Sets the floor of a product whose card is not named: the coarsest design that has every format.
_COARSEST = "ada"
# The most that rounding to each format moves a number, as a share of it.
_HALF_PLACE = {"fp32": 2**-24, "tf32": 2**-11, "fp16": 2**-11, "bf16": 2**-8, "e4m3": 2**-4, "e5m2": 2**-3}
# PyTorch may round each part of a split sum to the result's format. 64 such errors add up to this many.
_ROUNDINGS = 8


class Own(msgspec.Struct, frozen=True, kw_only=True):
    """Its blobs are a, b and c, in float32 and row by row."""

    name: Text
    shape: tuple[_Length, _Length, _Length]
    """M, K and N."""
    format: Literal["fp32", "tf32", "bf16", "fp16", "e4m3", "e5m2"]
    result: Literal["fp32", "bf16", "fp16"]
    design: designs.Design | None
    exact: bool
    """Whether c is said to have the design's very bits, or the design only sets the floor."""


class Witnessed(msgspec.Struct, frozen=True):
    residuals: freivalds.Residuals
    checked: exact.Checked


@np.errstate(all="ignore")
def _emulate(own: Own, a: Floats, b: Floats) -> Floats:
    if own.design:
        sums = matmul(a, b, own.design, own.format)
    else:
        sums = np.array([np.add.accumulate(row[:, None] * b)[-1] for row in a])
    if own.result == "bf16":
        return to_bf16(sums)
    return sums.astype(np.float16).astype(np.float32) if own.result == "fp16" else sums


def _matrices(log: Log, product: Entry) -> list[Floats]:
    m, k, n = product.read(Own).shape
    return [
        np.frombuffer(log.blob(hash), np.float32).reshape(shape)
        for hash, shape in zip(product.blobs, ((m, k), (k, n), (m, n)), strict=True)
    ]


def _seed(product: Entry) -> bytes:
    return hashlib.sha256(f"gpuwitness/own/1{''.join(product.blobs)}".encode()).digest()


def _true_sketch(a: Floats, b: Floats, seed: bytes) -> freivalds.Doubles:
    left = freivalds.probed(a, freivalds.probes(seed, "left", len(a)))
    right = freivalds.probed(b.T, freivalds.probes(seed, "right", b.shape[1]))
    return freivalds.dot(right, left)


def _far(log: Log, product: Entry) -> float:
    """The residual that accuses. The floor cannot say: a user's sampled rows may be padding, or lucky."""
    own, (a, b, _) = product.read(Own), _matrices(log, product)
    design, k = own.design, own.shape[1]
    adding = k / design.length * 2 ** (1 - design.keep_bits) if design else k * _HALF_PLACE["fp32"]
    # Errors go with the size of the terms, however those cancel.
    terms = np.einsum("ik,ik->k", a, a, dtype=float) @ np.einsum("kj,kj->k", b, b, dtype=float)
    sums = np.mean(_true_sketch(a, b, _seed(product)) ** 2)
    cancelling = math.sqrt(max(1, terms / sums)) if sums else 1
    return cancelling * (2 * adding + 2 * _HALF_PLACE[own.format] + _ROUNDINGS * _HALF_PLACE[own.result])


def _witness(log: Log, parents: Sequence[Entry], params: Any) -> Witnessed:
    (entry,) = parents
    own, (a, b, c), seed = entry.read(Own), _matrices(log, entry), _seed(entry)
    m, _, n = own.shape

    def some(most: int, total: int) -> list[int]:
        return list(range(total)) if total <= most else sampling.picks(seed, b"", most, total)

    residual = freivalds.distance(freivalds.sketch(c, seed), _true_sketch(a, b, seed))
    some_a, some_b = a[some(freivalds.CALIBRATION_SIDE, m)], b[:, some(freivalds.CALIBRATION_SIDE, n)]
    floor = freivalds.distance(_emulate(own, some_a, some_b), freivalds.dot(some_a.T, some_b))
    checked = exact.Checked()
    if own.exact:
        rows = some(_exact_rows(own), m)
        near = max(exact.near_share(own.format), _ROUNDINGS * _HALF_PLACE[own.result])
        checked = exact.compare(c[rows], _emulate(own, a[rows], b), rows, 0, near)
    return Witnessed({"product": freivalds.Residual(residual, floor)}, checked)


def _exact_rows(own: Own) -> int:
    m, k, n = own.shape
    return min(m, max(1, limits.OWN_PRODUCTS // (k * n))) * own.exact


def _witness_s(log: Log, product: Entry, params: Any) -> float:
    own = product.read(Own)
    m, k, n = own.shape
    emulated = k * (freivalds.CALIBRATION_SIDE**2 + _exact_rows(own) * n)
    # A line of any of the three is set against every pair of probes, which takes as long as 256 elements.
    return (m * k + k * n + m * n + 256 * (m + k + n)) * costs.ELEMENT_S + emulated * product_s(own.design)


def _measurement(log: Log, entry: Entry, policy: Policy) -> tuple[Measurement, list[Finding]]:
    product, witnessed = log.entry(entry.parents[0]), entry.read(Witnessed)
    own, checked = product.read(Own), witnessed.checked
    name, digest = printable(own.name), product.blobs[2]
    # Rounded to 16 bits, a sum taken in another order matches nearly everywhere too.
    measured = any(own.design == designs.PROFILES[each].get(own.format) for each in designs.MEASURED)
    known = measured and own.result == "fp32" and judge.confirms_the_design(checked)
    found = list(judge.of_bits(f"product '{name}'", checked, known))
    far = _far(log, product) if freivalds.decision(witnessed.residuals, math.inf) == "wrong" else 0
    found += judge.of_residuals(f"product '{name}'", witnessed.residuals, policy.own_residual, far)
    guards = judge.guards(witnessed.residuals, policy.own_residual, Label.RECOMPUTED)
    measurement = Measurement(
        name=name,
        family="own",
        format=own.format,
        size=own.shape[0],
        verdict=verdict_of(found),
        rate=None,
        unit="TFLOP/s",
        digest=digest,
        recomputed=checked.recomputed,
        wrong=checked.wrong,
        guards=guards,
        faults=checked.faults,
        transcript=judge.transcript(digest, checked, guards, judge.outcome(found)),
    )
    return measurement, found


def _rate(log: Log, parents: Sequence[Entry], params: Any) -> float:
    (entry,) = parents
    m, k, n = log.entry(entry.parents[0]).read(Own).shape
    return 2 * m * k * n / 1e12 / entry.read(float)


def _decide(log: Log, policy: Policy) -> OwnResult:
    entries = list(log.entries("witness/1"))
    if [entry.parents for entry in entries] != [(entry.hash,) for entry in log.entries("product")]:
        raise Altered("Not every product in the record was checked exactly once.")
    rates = {log.entry(entry.parents[0]).parents: entry.read(float) for entry in log.entries("rate/1")}
    measurements, findings = [], []
    for entry in entries:
        measurement, found = _measurement(log, entry, policy)
        measurements.append(msgspec.structs.replace(measurement, rate=rates.get(entry.parents)))
        findings += found
    if not entries:
        findings.append(
            Finding(
                "unproven",
                "No product was checked; call `product` on the Witness before it closes.",
                Verdict.INCONCLUSIVE,
            )
        )
    return OwnResult(verdict=verdict_of(findings), findings=tuple(findings), measurements=tuple(measurements))


PRODUCTS = Kind(
    name="products",
    observations={"product": Label.RECOMPUTED, "elapsed_s": Label.REPORTED},
    reductions={"witness/1": _witness, "rate/1": _rate},
    decide=_decide,
    work=Work({"witness/1": _witness_s}),
)


class Witness:
    """A record of your own products. It is signed when the `with` block ends, and `result` is then set."""

    result: OwnResult

    def __init__(
        self, out: str | os.PathLike[str] | None = None, *, policy: str | os.PathLike[str] | None = None
    ) -> None:
        self._policy = load_policy(policy)
        self._journal = Journal(out, PRODUCTS, simulated=False)

    def product(
        self,
        a: Any,
        b: Any,
        c: Any,
        *,
        name: str = "product",
        format: str | None = None,
        profile: str | None = None,
        elapsed_s: float | None = None,
    ) -> Measurement:
        """Checks that `c` is `a @ b`, and records it. Each is a matrix, of NumPy's or of PyTorch's.

        `format` is what was multiplied, by default `a`'s type; say "tf32" if that was on. With `profile`,
        `c` is also held to that design's bits. Raises `WitnessError` for bad arguments, and goes on.
        """
        (a, a_format), (b, _), (c, result) = _matrix("a", a), _matrix("b", b), _matrix("c", c)
        format = (format or a_format).strip().lower()
        try:
            if b.shape[0] != a.shape[1] or c.shape != (a.shape[0], b.shape[1]):
                raise ValueError(f"{a.shape} times {b.shape} is not {c.shape}")
            if not (np.isfinite(a).all() and np.isfinite(b).all()):
                raise ValueError("a or b holds a NaN or an infinity")
            if elapsed_s is not None and not 0 < elapsed_s < float("inf"):
                raise ValueError("elapsed_s must be above 0")
            design = None
            if profile or format != "fp32":
                design = designs.design((profile or _COARSEST).strip().lower(), format)
            fields = {"name": name, "shape": (*a.shape, b.shape[1]), "format": format, "result": result}
            own = msgspec.convert(
                msgspec.to_builtins(fields | {"design": design, "exact": bool(profile)}), Own
            )
        except (ValueError, msgspec.ValidationError) as error:
            raise WitnessError(
                "bad-product", f"Cannot witness this product: {str(error).rstrip('.')}."
            ) from None
        journal = self._journal
        product = journal.observe("product", own, blobs=[each.tobytes() for each in (a, b, c)])
        witnessed = journal.reduce("witness/1", [product])
        journal.claim(f"{name} residual"[-limits.TEXT_CHARS :], witnessed, "residuals", "product", "residual")
        measurement = _measurement(journal, witnessed, self._policy)[0]
        if elapsed_s is None:
            return measurement
        rate = journal.reduce("rate/1", [journal.observe("elapsed_s", float(elapsed_s), parents=[product])])
        journal.claim(f"{name} rate"[-limits.TEXT_CHARS :], rate)
        return msgspec.structs.replace(measurement, rate=rate.read(float))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._journal.__exit__(kind, error, trace)
        if kind is None:
            result = _decide(self._journal, self._policy)
            self.result = msgspec.structs.replace(result, record=str(self._journal.path))


def _matrix(name: str, given: Any) -> tuple[Floats, str]:
    is_tensor = hasattr(given, "detach")
    given = given if is_tensor else np.asarray(given)
    dtype = str(given.dtype).removeprefix("torch.")
    if dtype not in _FORMATS or given.ndim != 2:
        raise WitnessError(
            "bad-product",
            f"{name} has {given.ndim} dimensions of {dtype}; give a matrix of {', '.join(_FORMATS)}.",
        )
    return np.asarray(given.detach().cpu().float() if is_tensor else given, np.float32), _FORMATS[dtype]
