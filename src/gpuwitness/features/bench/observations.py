"""What a benchmark observes. All but the first few have an `output` as their one parent."""

from typing import Annotated

import msgspec

from gpuwitness.arithmetic.designs import Design
from gpuwitness.core import limits
from gpuwitness.evidence.entries import Altered, Entry, Hash
from gpuwitness.evidence.kinds import Log
from gpuwitness.evidence.merkle import HASH_BYTES
from gpuwitness.features.bench.results import Stability
from gpuwitness.hosts.asking import CardIndex
from gpuwitness.hosts.inventory import Text
from gpuwitness.workloads.bench.spec import Workload

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 53)]
_Seconds = Annotated[float, msgspec.Meta(ge=1e-9, le=1e9)]
_Reading = Annotated[float, msgspec.Meta(ge=0, le=1e6)]


class Request(msgspec.Struct, frozen=True, kw_only=True):
    target: str
    code_sha256: Hash
    """Of the worker and the kernels that were sent to the host."""
    workloads: Annotated[tuple[Workload, ...], msgspec.Meta(max_length=limits.BENCH_WORKLOADS)] = ()
    soak_s: Annotated[float, msgspec.Meta(ge=0, le=limits.SOAK_S)] = 0
    source_sha256: Hash | None = None
    """Of the record that is being rebuilt."""
    unknown_signer: Text | None = None
    """That record's key, if whoever rebuilt it did not trust that key."""


class Environment(msgspec.Struct, frozen=True):
    python: Text
    system: Text


class Output(msgspec.Struct, frozen=True):
    """Its blob is the root of each band."""

    card: CardIndex
    workload: Workload
    design: Design | None
    """What its bits are held to. None if it uses no tensor core."""


class Engine(msgspec.Struct, frozen=True):
    one_chain: bool


class Opening(msgspec.Struct, frozen=True):
    """Its blob is the tiles that the salt picks, with their paths."""

    salt: Hash
    draws: Annotated[int, msgspec.Meta(ge=1, le=limits.BENCH_DRAWS)]


class Bands(msgspec.Struct, frozen=True):
    """Its blob is these bands of the output, whole."""

    first: _Count
    count: Annotated[int, msgspec.Meta(ge=1, le=limits.BENCH_READ_BANDS)]


class Runs(msgspec.Struct, frozen=True):
    """Its blobs are the differences that were listed, and the bands' roots after each batch."""

    calls: Annotated[int, msgspec.Meta(ge=1, lt=1 << 32)]
    durations_s: Annotated[tuple[_Seconds, ...], msgspec.Meta(min_length=1, max_length=limits.BENCH_BATCHES)]
    differences: _Count
    largest: float | None


class Reading(msgspec.Struct, frozen=True):
    time_s: _Seconds
    checks: _Count
    differences: _Count
    sm_clock_mhz: _Reading | None
    temperature_c: _Reading | None
    power_w: _Reading | None


class Spell(msgspec.Struct, frozen=True):
    """Part of a soak, on one pair of inputs. Its blob is the differences that were listed."""

    samples: Annotated[tuple[Reading, ...], msgspec.Meta(min_length=1, max_length=limits.SOAK_SAMPLES)]
    differences: _Count


class Figures(msgspec.Struct, frozen=True):
    """What an earlier record says of an output, beside its bands."""

    bits_known: bool
    """Whether a measured design added in one chain, so that any other bits are wrong."""
    stability: Stability | None
    residual: float | None
    rate: float | None


def output_under(log: Log, entry: Entry, *names: str) -> tuple[Output, bytes]:
    """The output, and its bands' roots, that an observation with one of these names is about."""
    (parent,) = map(log.entry, entry.parents)
    if entry.name not in names or (parent.name, parent.role) != ("output", "observation"):
        raise Altered(f"The entry at {entry.place} is not the {names[0]} of an output.")
    return output_in(log, parent)


def output_in(log: Log, entry: Entry) -> tuple[Output, bytes]:
    """A host can send too few roots, but no verifier takes too many."""
    output, roots = entry.read(Output), log.blob(entry.blobs[0])
    if len(roots) > output.workload.bands * HASH_BYTES:
        raise Altered(f"The output at {entry.place} has more roots than bands.")
    return output, roots
