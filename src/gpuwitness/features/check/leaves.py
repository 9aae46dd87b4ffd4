"""The reductions that recompute a host's answers: opened leaves, and chunks that it found to be bad."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec

from gpuwitness.arithmetic.designs import Design
from gpuwitness.core import limits
from gpuwitness.evidence import merkle
from gpuwitness.evidence.entries import Altered, Entry, read_as
from gpuwitness.evidence.kinds import Log
from gpuwitness.features.check.rounds import Commit, Opening, picked
from gpuwitness.worker.shapes import CHUNK_BYTES
from gpuwitness.workloads import costs, sampling
from gpuwitness.workloads.argon2.spec import Argon2
from gpuwitness.workloads.gemm.spec import Gemm
from gpuwitness.workloads.memory.spec import Memory

# A tile's relative distance from ours, if only the rounding of its sum differed: at worst a unit in the last
# kept place for each block, which is 2^13 blocks of 2^-23 with 16-bit inputs and 2^11 of 2^-13 with fp8.
_NEAR = {"bf16": 2**-8, "fp16": 2**-8, "integers": 2**-8, "e4m3": 2**-2}
_LEAVES_THAT_NAME_A_DESIGN = 4

Rivals = Annotated[dict[str, Design], msgspec.Meta(max_length=limits.RIVAL_DESIGNS)]


class Checked(msgspec.Struct, frozen=True):
    outcome: Literal["right", "near", "wrong", "uncommitted"]
    opened: int
    wrong: int = 0
    first_wrong: int | None = None
    matches: str | None = None
    """The rival design that gives the wrong leaves to the bit."""


class Scan(msgspec.Struct, frozen=True):
    """Its parent is the memory round's commit, and its blob the listed chunks as they were read."""

    bad: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
    chunks: Annotated[
        tuple[Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)], ...], msgspec.Meta(max_length=limits.BAD_CHUNKS)
    ]


class Fault(msgspec.Struct, frozen=True):
    first_byte: int
    bits: int


class Faults(msgspec.Struct, frozen=True):
    reported: int
    confirmed: tuple[Fault, ...]


def commit_under(log: Log, entry: Entry, name: str) -> tuple[Commit, bytes]:
    """The commit, and its commitment, that an observation of this name is about."""
    (parent,) = map(log.entry, entry.parents)
    if (entry.name, parent.name, parent.role) != (name, "commit", "observation"):
        raise Altered(f"The entry at {entry.place} is not the {name} of a commit.")
    return parent.read(Commit), log.blob(parent.blobs[0])


def check_leaves(log: Log, parents: Sequence[Entry], params: Any) -> Checked:
    (opening,) = parents
    commit, commitment = commit_under(log, opening, "opening")
    workload = commit.workload
    numbers = picked(workload, commitment, opening.read(Opening))
    return check_opening(workload, commitment, numbers, log.blob(opening.blobs[0]), params)


def leaves_s(log: Log, opening: Entry, params: Any) -> float:
    """What `check_leaves` costs."""
    workload = commit_under(log, opening, "opening")[0].workload
    rivals = read_as(params, Rivals).values() if isinstance(workload, Gemm) and workload.design else ()
    naming_s = sum(costs.leaf_s(msgspec.structs.replace(workload, design=each)) for each in rivals)
    return opening.read(Opening).draws * costs.leaf_s(workload) + _LEAVES_THAT_NAME_A_DESIGN * naming_s


def check_opening(
    workload: Gemm | Memory | Argon2, commitment: bytes, numbers: Sequence[int], opening: bytes, rivals: Any
) -> Checked:
    if len(commitment) != workload.trees * merkle.HASH_BYTES:
        return Checked("uncommitted", len(numbers))
    try:
        sent = list(sampling.opened_leaves(commitment, workload.tree_leaves, numbers, opening))
    except ValueError:
        return Checked("uncommitted", len(numbers))

    triples = zip(numbers, sent, workload.leaves(numbers, commitment), strict=True)
    wrong = {number: (theirs, ours) for number, theirs, ours in triples if theirs != ours}
    if not wrong:
        return Checked("right", len(numbers))
    if not isinstance(workload, Gemm):
        return Checked("wrong", len(numbers), len(wrong), min(wrong))
    near = all(_is_near(theirs, ours, _NEAR[workload.inputs]) for theirs, ours in wrong.values())
    theirs = {number: wrong[number][0] for number in sorted(wrong)[:_LEAVES_THAT_NAME_A_DESIGN]}
    matches = _rival_that_gives(theirs, workload, read_as(rivals, Rivals)) if near else None
    return Checked("near" if near else "wrong", len(numbers), len(wrong), min(wrong), matches)


def _is_near(theirs: bytes, ours: bytes, share: float) -> bool:
    their_values, our_values = struct.unpack("<64f", theirs), struct.unpack("<64f", ours)
    errors = [x - y for x, y in zip(their_values, our_values, strict=True)]
    return math.fsum(e * e for e in errors) <= share * share * math.fsum(y * y for y in our_values)


def _rival_that_gives(
    theirs: Mapping[int, bytes], workload: Gemm, rivals: Mapping[str, Design]
) -> str | None:
    for name, design in sorted(rivals.items()):
        if list(msgspec.structs.replace(workload, design=design).leaves(list(theirs))) == [*theirs.values()]:
            return name
    return None


def confirm_faults(log: Log, parents: Sequence[Entry], params: Any) -> Faults:
    (entry,) = parents
    table = commit_under(log, entry, "scan")[0].workload
    if not isinstance(table, Memory):
        raise Altered(f"The scan at {entry.place} is not of a table.")
    scan, copies = entry.read(Scan), log.blob(entry.blobs[0])
    confirmed = []
    for place, number in enumerate(scan.chunks):
        copy = copies[place * CHUNK_BYTES : (place + 1) * CHUNK_BYTES]
        if number >= table.chunks or len(copy) < CHUNK_BYTES:
            continue
        if flips := int.from_bytes(copy, "little") ^ int.from_bytes(table.chunk(number), "little"):
            first_bit = (flips & -flips).bit_length() - 1
            confirmed.append(Fault(number * CHUNK_BYTES + first_bit // 8, flips.bit_count()))
    return Faults(scan.bad, tuple(dict.fromkeys(confirmed)))
