"""Verification, in the steps and the order of docs/formats/record.md."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike, fspath
from typing import Literal

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.policy import Policy, load_policy
from gpuwitness.core.progress import Progress, silent
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Claim, Finding, Label, Result, Signer, Verdict, verdict_of, worst
from gpuwitness.evidence.archive import too_large, too_much_work
from gpuwitness.evidence.entries import Altered, Entry, canonical, follow
from gpuwitness.evidence.kinds import Kind
from gpuwitness.evidence.record import Record, open_record
from gpuwitness.evidence.trust import Keys, Trust
from gpuwitness.features import file_check_of, kind_named

# Work that was counted may read what it works on, such as one matrix in many products.
_READ_BYTES_A_S = 256 * limits.MIB


def verify(
    path: str | PathLike[str],
    *,
    key: Keys | Trust = None,
    policy: Policy | str | PathLike[str] | None = None,
    allow_simulated: bool = False,
    weights: str | PathLike[str] | None = None,
    output: str | PathLike[str] | Sequence[str | PathLike[str]] | None = None,
    progress: Progress = silent,
) -> Result:
    """Checks a record and decides again under the reader's policy.

    An altered record gives a result whose verdict is `fail`; an unreadable one raises `WitnessError`.
    An intact one is `inconclusive` unless its signer is this user or is given in `key`.
    """
    trust = key if isinstance(key, Trust) else Trust.only(key)
    thresholds = policy if isinstance(policy, Policy) else load_policy(policy)
    simulated = False
    try:
        # Steps 1 to 4: the zip, the checkpoint, the log and the blobs.
        with open_record(path, progress) as record:
            simulated = record.simulated
            kind = kind_named(record.kind)
            signer = trust.signer(record)
            # Step 5: every reduction and claim.
            if not signer.trusted:
                _limit_work(record, kind)
            claims = _redo(record, kind, signer, progress)
            # Step 6: the kind's verdict.
            result = _decide(record, kind, thresholds)
            # Step 7: what the record's standing allows.
            refused_as_simulated = simulated and not allow_simulated
            standing = (_intact(record, claims), *_standing(record, refused_as_simulated))
            verdict = Verdict.INCONCLUSIVE if refused_as_simulated else result.verdict
            result = msgspec.structs.replace(
                result,
                verdict=worst([verdict, verdict_of(standing)]),
                simulated=simulated,
                findings=(*result.findings, *standing),
                record=fspath(path),
                claims=claims,
                signer=signer,
            )
            result = trust.applied(result, record)
            if weights is not None:
                result = _with_files(result, record, "weights", weights)
            return result if output is None else _with_files(result, record, "output", output)
    except Altered as error:
        return Result(
            verdict=Verdict.FAIL, simulated=simulated, findings=(error.finding,), record=fspath(path)
        )


def _with_files(
    result: Result, record: Record, option: Literal["weights", "output"], files: object
) -> Result:
    if (check := file_check_of(record.kind, option)) is None:
        raise WitnessError(
            "not-a-receipt", f"{record.path} holds no {option}; --{option} goes with a receipt."
        )
    return check(result, record, files)


def _limit_work(record: Record, kind: Kind) -> None:
    """Before any of it is done. A few bytes can describe hours of arithmetic."""
    record.limit_reading()
    asked_s, most_s = 0.0, kind.work.base_s + kind.work.s_a_mib * record.file_bytes / limits.MIB
    for name, cost in kind.work.costs.items():
        for entry in record.entries(name):
            with _nonsense_is_altered(f"The entry at {entry.place} cannot be recomputed"):
                asked_s += cost(record, record.entry(entry.parents[0]), entry.params)
            if asked_s > most_s:
                size = f"{record.file_bytes:,} bytes"
                raise too_much_work(f"asks for over {most_s:,.0f} s of recomputing, the most for its {size}")
    record.limit_reading(asked_s * _READ_BYTES_A_S)


def _redo(record: Record, kind: Kind, signer: Signer, progress: Progress) -> tuple[Claim, ...]:
    labels: dict[str, Label] = {}
    claims: list[Claim] = []
    for entry in record.entries():
        progress("Recomputing", entry.position, record.size)
        if entry.role == "observation" and entry.name not in kind.observations:
            raise _foreign(kind, entry)
        labels[entry.hash] = label = kind.label(entry, labels, signer.trusted)
        if entry.role == "reduction":
            _redo_reduction(record, kind, entry)
        elif entry.role == "claim":
            if len(claims) == limits.RECORD_CLAIMS:
                raise too_large(f"it has over {limits.RECORD_CLAIMS} claims")
            claims.append(Claim(entry.name, entry.value, label, _check_claim(record, entry)))
    return tuple(claims)


def _redo_reduction(record: Record, kind: Kind, entry: Entry) -> None:
    if entry.name not in kind.reductions:
        raise _foreign(kind, entry)
    found = {parent: record.entry(parent) for parent in set(entry.parents)}
    parents = tuple(found[parent] for parent in entry.parents)
    # Otherwise a claim, whose name is free, could pose as the observation that a reduction expects.
    if any(parent.role not in ("observation", "reduction") for parent in parents):
        raise Altered("bad-entry", f"A parent of {entry.place} is neither an observation nor a reduction.")
    with _nonsense_is_altered(f"The entry at {entry.place} cannot be recomputed"):
        value = canonical(kind.reductions[entry.name](record.before(entry), parents, entry.params))
    if value != canonical(entry.value):
        raise Altered("wrong-reduction", f"The value at {entry.place} does not follow from its parents.")


def _check_claim(record: Record, entry: Entry) -> str:
    """Returns where the claimed value stands."""
    if len(entry.parents) != 1 or not isinstance(entry.params, list):
        raise Altered("bad-entry", f"The entry at {entry.place} needs one parent and a path.")
    parent = record.entry(entry.parents[0])
    if parent.role not in ("observation", "reduction"):
        raise Altered("bad-entry", f"The parent of {entry.place} is neither an observation nor a reduction.")
    with _nonsense_is_altered(f"The path at {entry.place} cannot be followed"):
        value = follow(parent.value, entry.params)
    if canonical(value) != canonical(entry.value):
        raise Altered("wrong-claim", f"The value at {entry.place} is not what stands at {parent.place}.")
    return "/".join([parent.name, *map(str, entry.params)])


def _decide(record: Record, kind: Kind, policy: Policy) -> Result:
    try:
        with _nonsense_is_altered(f"The entries do not make up a {kind.name} record"):
            return kind.decide(record, policy)
    except Altered as error:
        if record.complete:
            raise
        # An honest run may be killed before it has written what a verdict needs.
        finding = Finding("undecided", error.message, Verdict.INCONCLUSIVE)
        return Result(verdict=Verdict.INCONCLUSIVE, findings=(finding,))


def _intact(record: Record, claims: tuple[Claim, ...]) -> Finding:
    counts = Counter(claim.label for claim in claims)
    labels = ", ".join(f"{counts[label]} {label}" for label in reversed(Label))
    redone = ", and its results recompute here" * any(each.role == "reduction" for each in record.entries())
    message = f"All {record.size} entries are as {record.signer} signed them{redone}."
    return Finding("intact", message + (f" Claims: {labels}; --json lists them." if claims else ""))


def _standing(record: Record, refused_as_simulated: bool) -> Iterator[Finding]:
    if not record.complete:
        message = "The run was cut short, so this record cannot pass; run it again."
        yield Finding("incomplete", message, Verdict.INCONCLUSIVE)
    if refused_as_simulated:
        message = (
            "This record is of a simulation and shows nothing of a real card; --allow-simulated accepts it."
        )
        yield Finding("simulated", message, Verdict.INCONCLUSIVE)


def _foreign(kind: Kind, entry: Entry) -> Altered:
    return Altered("bad-entry", f"The entry at {entry.place} has no meaning in a {kind.name} record.")


@contextmanager
def _nonsense_is_altered(what: str) -> Iterator[None]:
    """A signer can put anything in a record, and a kind's code need not foresee all of it."""
    try:
        yield
    except Altered as error:
        raise Altered(error.code, f"{what}. {error.message}") from None
    except WitnessError:
        raise
    except (ImportError, MemoryError, OSError) as error:
        # This machine's trouble is no proof against the record.
        raise WitnessError("cannot-verify", f"{what} on this machine: {printable(repr(error))}.") from None
    except Exception as error:
        raise Altered("bad-entry", f"{what}: {printable(repr(error))}.") from None
