"""What a watch's record holds of a round, and the reduction that recomputes it."""

import struct
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from gpuwitness.core import limits
from gpuwitness.evidence.entries import Altered, Entry, Hash
from gpuwitness.evidence.kinds import Log
from gpuwitness.hosts.asking import CardIndex
from gpuwitness.workloads import lottery, sampling
from gpuwitness.workloads.sampled import Checked, Sampled
from gpuwitness.workloads.versions import AnySampled

Phase = Literal["binding", "pacing", "watching"]
_Time = Annotated[int, msgspec.Meta(ge=1)]
# Skipping the 4% that would hide a slowdown of 20% is caught in 73% of rounds, and a watch has many.
DRAWS = 32


class Attempt(msgspec.Struct, frozen=True, kw_only=True):
    """Its blob is the timed reply, a commitment or a list of winners, and then any opening."""

    card: CardIndex
    workload: AnySampled
    terms: lottery.Terms | None
    elapsed_ns: _Time
    """To the reply, the refusal or the time limit."""
    control_ns: _Time | None
    reported_s: float | None
    reply_bytes: Annotated[int, msgspec.Meta(ge=0)]
    salt: Hash
    refusal: str | None


class Round(msgspec.Struct, frozen=True):
    phase: Phase
    started_ns: Annotated[int, msgspec.Meta(ge=0)]
    """Since the watch began."""
    attempts: Annotated[tuple[Attempt, ...], msgspec.Meta(max_length=limits.HOST_CARDS)]


class Gap(msgspec.Struct, frozen=True):
    cause: Literal["link", "asleep", "unready", "stalled"]
    started_ns: Annotated[int, msgspec.Meta(ge=0)]
    elapsed_ns: Annotated[int, msgspec.Meta(ge=0)]


def picks(workload: Sampled, commitment: bytes, salt: str) -> list[int]:
    return sampling.picks(commitment, bytes.fromhex(salt), DRAWS, workload.trees * workload.tree_leaves)


def check_round(log: Log, parents: Sequence[Entry], params: Any) -> list[Checked | None]:
    """None for an attempt that was refused."""
    (entry,) = parents
    # Otherwise a small record could ask for one round's work a million times.
    if entry.name != "round" or entry.position != log.size:
        raise Altered(f"The entry at {entry.place} is not the round just before it.")
    attempts = entry.read(Round).attempts
    if len({attempt.card for attempt in attempts}) < len(attempts):
        raise Altered(f"The round at {entry.place} names a card twice.")
    return [
        None if attempt.refusal else _check(attempt, log.blob(blob))
        for attempt, blob in zip(attempts, entry.blobs, strict=True)
    ]


def round_s(log: Log, entry: Entry, params: Any) -> float:
    """What `check_round` costs."""
    return sum(_check_s(attempt) for attempt in entry.read(Round).attempts if not attempt.refusal)


def _check_s(attempt: Attempt) -> float:
    if attempt.terms and attempt.workload.has_lottery:
        return min(attempt.reply_bytes // 8, attempt.terms.winners) * attempt.workload.leaf_s
    return attempt.workload.check_s(DRAWS, {})


def _check(attempt: Attempt, data: bytes) -> Checked:
    workload, reply, opening = attempt.workload, data[: attempt.reply_bytes], data[attempt.reply_bytes :]
    if attempt.terms:
        return _check_winners(workload, attempt.terms, reply)
    numbers = picks(workload, reply, attempt.salt)
    return workload.check(reply, bytes.fromhex(attempt.salt), numbers, opening, {})


def _check_winners(workload: Sampled, terms: lottery.Terms, reply: bytes) -> Checked:
    if not workload.has_lottery:
        raise Altered(f"A {workload.name} round has no lottery.")
    count = len(reply) // 8
    if len(reply) % 8 or count > terms.winners:
        return Checked("wrong", count)
    numbers = struct.unpack(f"<{count}Q", reply)
    distinct = sorted({number for number in numbers if number < workload.tree_leaves})
    wrong = count - len(distinct) + len(lottery.losers(distinct, workload.leaves(distinct), terms.difficulty))
    return Checked("wrong" if wrong else "right", count, wrong)
