"""Each claim with the entries under it, within a size that does not depend on the record's."""

import json
from collections import deque

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Claim, Label, Result
from gpuwitness.evidence.entries import Entry
from gpuwitness.evidence.record import Record
from gpuwitness.features import kind_named


class Ground(msgspec.Struct, frozen=True):
    entry: Entry
    label: Label
    value: str
    params: str | None


class Opened(msgspec.Struct, frozen=True):
    claim: Claim
    line: int
    value: str
    grounds: list[Ground]
    """Nearest first."""
    more: bool


def opened_claims(record: Record, result: Result) -> list[Opened]:
    """Of too many, the first and the last: a long run states its conclusions at the end."""
    labels, entries = _labels_and_claims(record, bool(result.signer and result.signer.trusted))
    pairs = list(zip(result.claims, entries, strict=True))
    half = limits.PAGE_CLAIMS // 2
    del pairs[half:-half]
    each = min(limits.PAGE_ENTRIES_A_CLAIM, limits.PAGE_ENTRIES // max(len(pairs), 1))
    opened = []
    for claim, entry in pairs:
        under = _under(record, entry, each + 1)
        grounds = [_ground(parent, labels[parent.hash]) for parent in under[:each]]
        opened.append(Opened(claim, entry.position, _shown(claim.value), grounds, len(under) > each))
    return opened


def _labels_and_claims(record: Record, trusted: bool) -> tuple[dict[str, Label], list[Entry]]:
    kind = kind_named(record.kind)
    labels: dict[str, Label] = {}
    claims = []
    for entry in record.entries():
        if entry.role in ("observation", "reduction"):
            labels[entry.hash] = kind.label(entry, labels, trusted)
        elif entry.role == "claim":
            claims.append(entry)
    return labels, claims


def _under(record: Record, claim: Entry, most: int) -> list[Entry]:
    """Breadth first, so that a cut loses the most remote."""
    found: dict[str, Entry] = {}
    waiting = deque(claim.parents)
    while waiting and len(found) < most:
        if (hash := waiting.popleft()) not in found:
            found[hash] = entry = record.entry(hash)
            waiting.extend(entry.parents[:most])
    return [entry for entry in found.values() if entry.role in ("observation", "reduction")]


def _ground(entry: Entry, label: Label) -> Ground:
    return Ground(entry, label, _shown(entry.value), _shown(entry.params) if entry.params else None)


def _shown(value: object) -> str:
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
