"""Sizes each probe's rounds, and words the worker's orders for them."""

import math

import msgspec

from gpuwitness.core import limits
from gpuwitness.features.check import plan
from gpuwitness.features.check.rounds import fresh_nonce
from gpuwitness.features.check.subjects import Subject
from gpuwitness.features.watch.answers import Workload
from gpuwitness.workloads.argon2 import spec as argon2
from gpuwitness.workloads.argon2.spec import Argon2
from gpuwitness.workloads.gemm.spec import Gemm
from gpuwitness.workloads.memory.spec import Memory
from gpuwitness.workloads.size import SMALL, Size
from gpuwitness.workloads.vdf import spec as vdf
from gpuwitness.workloads.vdf.spec import Vdf

UNITS = {
    "gemm": ("TFLOP/s", 1e12),
    "memory": ("GB/s", 1e9),
    "argon2": ("M hashes/s", 1e6),
    "vdf": ("G squarings/s", 1e9),
}
# These only size rounds. A hash moves 2 MiB, and an SM multiplies 32 pairs of words a cycle at best.
_BYTES_A_HASH = 2 * limits.MIB
_SQUARINGS_AN_SM_S = 8e6
_HASHES_AN_SM = 512
_CHAINS_AN_SM = 384
_LONGEST_DELAY = 1 << 15  # The host's CPU makes one chain of this length a round, while the card idles.


def _batch(card: Subject, size: Size) -> int:
    return 1 if size is SMALL else _HASHES_AN_SM * card.card.sm_count


def argon2_round(card: Subject, size: Size, duration_s: float) -> Argon2:
    kib, scale = (argon2.SMALL_MEMORY_KIB, argon2.SMALL_SCALE) if size is SMALL else (argon2.MEMORY_KIB, 1)
    hashes, batch = card.likely_rate("memory") * 1e9 / _BYTES_A_HASH * duration_s / scale, _batch(card, size)
    return Argon2(nonce=fresh_nonce(), memory_kib=kib, hashes=math.ceil(hashes / batch) * batch)


def vdf_round(card: Subject, size: Size, duration_s: float) -> Vdf:
    """Whole waves of chains, so that every SM is busy to the end."""
    squarings = _SQUARINGS_AN_SM_S * card.card.sm_count * duration_s
    wave, longest = _CHAINS_AN_SM * card.card.sm_count, _LONGEST_DELAY
    if size is SMALL:
        squarings, wave, longest = squarings / vdf.SMALL_SCALE, 4, 1024
    chains = wave * math.ceil(squarings / wave / longest)
    return Vdf(nonce=fresh_nonce(), delay=math.ceil(squarings / chains), chains=chains)


def stretched(workload: Workload, card: Subject, size: Size, leaves: int) -> Workload:
    """With at least this many leaves, for a lottery to search."""
    if isinstance(workload, Gemm):
        bands = math.ceil(leaves * workload.bands / workload.tree_leaves)
        return msgspec.structs.replace(workload, bands=min(bands, limits.ROUND_PARTS))
    batch = _batch(card, size)
    return msgspec.structs.replace(
        workload, hashes=min(-(-leaves // batch), limits.ROUND_HASHES // batch) * batch
    )


def probe_of(workload: Workload) -> str:
    return type(workload).__name__.lower()


def set_up(workload: Workload, card: Subject, size: Size) -> dict[str, object]:
    order: dict[str, object] = {}
    if isinstance(workload, Gemm):
        order = plan.gemm_set_up(card, workload)
    elif isinstance(workload, Memory):
        order = {"key": workload.key, "chunks": workload.chunks, "lanes": workload.lanes}
    elif isinstance(workload, Argon2):
        order = {"memory_kib": workload.memory_kib, "batch": _batch(card, size)}
    return {"probe": probe_of(workload), "order": order}


def order(workload: Workload) -> dict[str, object]:
    names = {Gemm: ("bands",), Memory: ("waves",), Argon2: ("hashes",), Vdf: ("chains", "steps")}
    return {name: getattr(workload, name) for name in ("nonce", *names[type(workload)])}
