"""Verifies a record, and writes it as a page, an in-toto statement or the proof of one claim."""

import hashlib
import itertools
import os
import shlex
import zipfile
from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpuwitness import features
from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.files import require_writable, write_whole
from gpuwitness.core.policy import Policy, load_policy
from gpuwitness.core.progress import Progress, silent
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Result, worst_first
from gpuwitness.evidence import export, keys
from gpuwitness.evidence.record import Record, open_record
from gpuwitness.features.report.claims import opened_claims
from gpuwitness.features.verify.steps import verify
from gpuwitness.views.page_parts import Section, template


class _Form(NamedTuple):
    name: str
    suffix: str
    is_ours: Callable[[bytes], bool]


def _is_page(data: bytes) -> bool:
    return data.startswith(b"<!doctype html>") and b'<section id="record">\n<h2>Check this yourself' in data


_PAGE = _Form("a page", ".html", _is_page)
_STATEMENT = _Form("a statement", ".intoto.jsonl", export.is_attestation)
_PROOF = _Form("a proof", ".tlog-proof", export.is_inclusion_proof)


def report(
    path: str | PathLike[str],
    *,
    out: str | PathLike[str] | None = None,
    in_toto: bool = False,
    claim: str | None = None,
    key: keys.KeySource | Iterable[keys.KeySource] | None = None,
    policy: str | PathLike[str] | None = None,
    allow_simulated: bool = False,
    progress: Progress = silent,
) -> Result:
    """Returns what `verify` does. Nothing is written of a record that is altered or has the wrong signer."""
    if in_toto and claim is not None:
        raise WitnessError("bad-usage", "--in-toto and --claim each write one file; give one at a time.")
    thresholds = load_policy(policy)
    form = _STATEMENT if in_toto else _PAGE if claim is None else _PROOF
    target = Path(out or os.path.splitext(path)[0] + form.suffix)  # noqa: PTH122 (never raises)
    _require_free(target, form)
    result = verify(path, key=key, policy=thresholds, allow_simulated=allow_simulated, progress=progress)
    if result.signer is None or (key is not None and not result.signer.trusted):
        return _noted(result, Finding("not-written", f"{target} was not written."))
    with open_record(path, progress) as record, record.path.open("rb") as file:
        if not result.signer.trusted:
            record.limit_reading()
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        if claim is not None:
            data = export.inclusion_proof(record, claim)
        elif in_toto:
            predicate = _predicate(record, result, thresholds)
            data = export.attestation(printable(record.path.name), sha256, predicate, keys.signing_key())
        else:
            data = _page(record, result, thresholds, sha256).encode()
    _require_free(target, form)
    write_whole(target, [data])
    return _noted(result, Finding("written", f"Wrote {target}."))


def _require_free(path: Path, form: _Form) -> None:
    """Elsewhere --out names a record, so that slip is an easy one."""
    if path.suffix.lower() == ".gwr" or (os.path.isfile(path) and zipfile.is_zipfile(path)):  # noqa: PTH113
        raise WitnessError("bad-usage", f"{path} names a record; give --out a name such as page.html.")
    if path.name == keys.key_path().name or path.suffix == ".sqlite":
        raise WitnessError(
            "bad-usage", f"{path} names a key or your cards; give --out a name such as page.html."
        )
    require_writable(path, form.is_ours, f"{form.name} that `report` wrote")


def _noted(result: Result, note: Finding) -> Result:
    return msgspec.structs.replace(result, findings=(*result.findings, note))


def _predicate(record: Record, result: Result, policy: Policy) -> dict[str, object]:
    told = ("verdict", "simulated", "findings", "claims", "signer", "recorded_verdict")
    return {name: getattr(result, name) for name in told} | {
        "kind": record.kind,
        "started": record.opening.started,
        "policy": policy,
        "checkpoint": export.checkpoint_of(record).decode(),
    }


def _page(record: Record, result: Result, policy: Policy, sha256: str) -> str:
    claims = opened_claims(record, result)
    findings = worst_first(result.findings)
    sections = iter(_sections(result, record))
    name = printable(record.path.name)
    # To paste a stranger's key from their own record would be to trust them.
    trusted = result.signer and result.signer.trusted
    command = ["gpuwitness", "verify", f"./{name}", "--key", record.signer if trusted else "THEIR_KEY"]
    return template("record.html").render(
        record=record,
        result=result,
        name=name,
        sha256=sha256,
        command=shlex.join(command + ["--allow-simulated"] * record.simulated),
        policy={
            setting: value
            for setting, value in msgspec.structs.asdict(policy).items()
            if value != getattr(Policy(), setting)
        },
        findings=findings[: limits.PAGE_ROWS],
        sections=list(itertools.islice(sections, limits.PAGE_SECTIONS)),
        more_sections=next(sections, None) is not None,
        claims=claims,
        opens=lambda cell: next((each for each in claims if cell.claim.is_stated_by(each.claim)), None),
    )


def _sections(result: Result, record: Record) -> Iterable[Section]:
    """A record that was cut short before it could be decided has only a bare result."""
    page = features.page_of(record.kind)
    return page(result, record) if page and type(result) is not Result else ()
