"""`leaks`: which stock PyTorch operators vary, which give a card away, and what stopping that costs.

A run's blob has a signed byte for each output, which says in 127ths how much more often it was above its
float64 value than below, and then a byte for each with the sign of its summed error.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from os import PathLike
from typing import Annotated, Literal

import msgspec
import numpy as np

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.policy import Policy
from gpuwitness.core.progress import Progress, silent
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Label, Result, Verdict, verdict_of
from gpuwitness.evidence.entries import Altered
from gpuwitness.evidence.journal import Journal
from gpuwitness.evidence.kinds import Kind, Log
from gpuwitness.features.identity import statistics
from gpuwitness.features.identity.statistics import Array
from gpuwitness.hosts.inventory import Text, take_inventory
from gpuwitness.hosts.session import VERIFIER_CODES, Refused, Session, connect
from gpuwitness.worker.leaks import OPERATORS

# Three signatures of three cards are the fewest that can reach the p below.
_PADS_MIB = (0, 37, 211)
FEWEST_CARDS = 3
_REPEATS, _SIMULATED_REPEATS = 400, 2
_MOST_P, _LEAST_RIGHT = 0.01, 0.9
Shown = Literal["repeatable", "varies", "not-identified", "identifies", "unmeasured"]


class Torch(msgspec.Struct, frozen=True):
    torch: Text


class Measured(msgspec.Struct, frozen=True):
    varied: Annotated[float, msgspec.Meta(ge=0, le=1)]
    """The share of outputs whose bits ever changed."""
    call_s: Annotated[float, msgspec.Meta(ge=1e-9, le=1e6)]


class Run(msgspec.Struct, frozen=True, kw_only=True):
    """Its blob is the signature. Cards are numbered across all targets."""

    card: int
    series: str
    """The model and PyTorch's version. Telling two of those apart says nothing about dies."""
    operator: str
    deterministic: bool
    measured: Measured | None = None
    refusal: str | None = None


class Mode(msgspec.Struct, frozen=True, kw_only=True):
    shown: Shown
    varied: float | None = None
    call_s: float | None = None
    nearest_right: float | None = None
    permutation_p: float | None = None


class Operator(msgspec.Struct, frozen=True):
    name: str
    stock: Mode
    deterministic: Mode
    cost: float | None
    """The time of a call in deterministic mode, over its stock time."""


class LeaksResult(Result, frozen=True, kw_only=True):
    cards: int
    operators: tuple[Operator, ...]


def leaks(
    *targets: str,
    out: str | PathLike[str] | None = None,
    python: str | None = None,
    simulate: str | None = None,
    progress: Progress = silent,
) -> LeaksResult:
    """Runs each operator on every card of these hosts, with and without deterministic mode."""
    progress("Reaching the hosts", 0, 1)
    with ExitStack() as stack:
        places = dict.fromkeys(target.strip() for target in targets or ["local"])
        sessions = [stack.enter_context(connect(each, python=python, simulate=simulate)) for each in places]
        if len({session.simulated for session in sessions}) > 1:
            raise WitnessError("bad-target", "Simulated and real hosts cannot be compared; give one kind.")
        journal = stack.enter_context(Journal(out, LEAKS, simulated=sessions[0].simulated))
        cards = [(session, *card) for session in sessions for card in _prepare(session)]
        if len(cards) > limits.HOST_CARDS:
            raise WitnessError(
                "too-large", f"At most {limits.HOST_CARDS} cards are compared at once; give fewer hosts."
            )
        for number, (session, index, series) in enumerate(cards):
            progress(f"Running the operators on card {number}", number, len(cards))
            for run, signature in _runs(session, index, number, series):
                journal.observe("run", run, blobs=[signature])
        result = decide(journal, Policy())
    return msgspec.structs.replace(result, record=str(journal.path))


def _prepare(session: Session) -> Iterator[tuple[int, str]]:
    for index, card in enumerate(take_inventory(session).cards):
        reply = session.ask("leaks.prepare", {index: {}}, Torch, timeout_s=limits.PREPARE_S).replies[index]
        if isinstance(reply, Refused):
            raise WitnessError(reply.code, reply.message)
        yield index, f"{card.name}, PyTorch {reply.value.torch}"


def _runs(session: Session, index: int, number: int, series: str) -> Iterator[tuple[Run, bytes]]:
    for operator, deterministic, pad_mib in (
        (o, d, p) for o in OPERATORS for d in (False, True) for p in _PADS_MIB
    ):
        order = {
            "operator": operator,
            "deterministic": deterministic,
            "pad_mib": pad_mib,
            "repeats": _REPEATS,
        }
        if session.simulated:
            order |= {"pad_mib": 0, "repeats": _SIMULATED_REPEATS}
        reply = session.ask(
            "leaks.measure",
            {index: order},
            Measured,
            timeout_s=limits.ANSWER_S,
            max_body_bytes=limits.LEAK_BYTES,
        ).replies[index]
        run = Run(card=number, series=series, operator=operator, deterministic=deterministic)
        if not isinstance(reply, Refused):
            yield msgspec.structs.replace(run, measured=reply.value), reply.body
            continue
        yield msgspec.structs.replace(run, refusal=reply.message), b""
        if reply.code in VERIFIER_CODES:
            return


def decide(log: Log, policy: Policy) -> LeaksResult:
    runs: dict[tuple[str, bool], list[tuple[Run, str]]] = defaultdict(list)
    refusals: dict[Finding, None] = {}
    cards = set()
    for entry in log.entries("run"):
        run = entry.read(Run)
        cards.add(run.card)
        if run.measured is None:
            message = f"{printable(run.operator)} was not measured: {printable(run.refusal or '')}"
            refusals[Finding("unmeasured", message, Verdict.INCONCLUSIVE, run.card)] = None
            continue
        runs[run.operator, run.deterministic].append((run, entry.blobs[0]))
        if len(runs[run.operator, run.deterministic]) > len(_PADS_MIB) * limits.HOST_CARDS:
            raise Altered("The record has more runs than `leaks` makes.")
    operators = []
    for name in OPERATORS:
        stock, fixed = (_mode(log, runs[name, deterministic]) for deterministic in (False, True))
        cost = fixed.call_s / stock.call_s if fixed.call_s and stock.call_s else None
        operators.append(Operator(name, stock, fixed, cost))
    if not refusals and any("unmeasured" in (e.stock.shown, e.deterministic.shown) for e in operators):
        refusals[Finding("unmeasured", "Some operators were not run.", Verdict.INCONCLUSIVE)] = None
    findings = (*refusals, *_what_was_shown(operators, log.simulated))
    return LeaksResult(
        verdict=verdict_of(findings),
        simulated=log.simulated,
        findings=findings,
        cards=len(cards),
        operators=tuple(operators),
    )


def _mode(log: Log, runs: list[tuple[Run, str]]) -> Mode:
    if not (measured := [run.measured for run, _ in runs if run.measured]):
        return Mode(shown="unmeasured")
    varied, call_s = (
        max(each.varied for each in measured),
        float(np.median([each.call_s for each in measured])),
    )
    alike: dict[tuple[str, int], list[tuple[int, Array]]] = defaultdict(list)
    for run, blob in runs:
        planes = np.frombuffer(log.blob(blob)[: limits.LEAK_BYTES], np.int8)
        alike[run.series, len(planes)].append((run.card, planes[: len(planes) // 2]))
    most = max(alike.values(), key=len)
    labels, signatures = np.array([card for card, _ in most]), [signature for _, signature in most]
    if not varied and all(np.array_equal(each, signatures[0]) for each in signatures):
        return Mode(shown="repeatable", varied=varied, call_s=call_s)
    if len(set(labels)) < FEWEST_CARDS:
        return Mode(shown="varies", varied=varied, call_s=call_s)
    right, p = identification(labels, signatures)
    shown: Shown = "identifies" if right >= _LEAST_RIGHT and p <= _MOST_P else "not-identified"
    return Mode(shown=shown, varied=varied, call_s=call_s, nearest_right=right, permutation_p=p)


def correlations(signatures: Sequence[Array]) -> Array:
    """Between each two, once the mean of all is taken away."""
    residuals = np.stack(signatures).astype(np.float32)
    residuals -= residuals.mean(0)
    residuals /= np.maximum(np.linalg.norm(residuals, axis=1, keepdims=True), 1e-9)
    products: Array = residuals @ residuals.T
    return products


def identification(labels: Array, signatures: Sequence[Array]) -> tuple[float, float]:
    """The share of signatures whose nearest is their own card's, and the chance of that by luck."""
    rows = statistics.nearest(correlations(signatures))
    return float((labels == labels[rows]).mean()), statistics.permutation_p([(labels, rows)])


def _what_was_shown(operators: list[Operator], simulated: bool) -> Iterator[Finding]:
    if simulated:
        yield Finding("on-a-cpu", "The operators ran on a CPU, which says nothing of what they do on a card.")
    messages = {
        "identifies": "These operators' outputs identify the card, across memory allocations: {}.",
        "not-identified": "These operators vary between runs, but did not tell the cards apart: {}.",
        "varies": "These operators vary between runs: {}. To learn whether that identifies a card, "
        f"give {FEWEST_CARDS} cards of one model and PyTorch version.",
    }
    for shown, message in messages.items():
        if names := [each.name for each in operators if each.stock.shown == shown]:
            yield Finding(shown, message.format(", ".join(names)))
    if names := [each.name for each in operators if each.deterministic.shown in messages]:
        yield Finding("still-varies", f"These operators vary in deterministic mode too: {', '.join(names)}.")


LEAKS = Kind("leaks", {"run": Label.REPORTED}, {}, decide)
