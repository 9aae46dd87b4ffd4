"""What the card and the verifier must agree on in version 1 of the benchmark's workloads."""

from __future__ import annotations

import hashlib
import struct

from ...worker.shapes import TILE
from ..gemm.layout import INPUTS as GEMM_INPUTS
from ..gemm.layout import Inputs

INPUTS = {
    **{name: GEMM_INPUTS[name] for name in ("fp16", "bf16", "e4m3")},
    # Stored as float32, with nothing in the 13 bits that a tensor core drops.
    "tf32": Inputs("tf32", 8, 23, 0x83FFE000, 0x3D800000),
    "floats": Inputs("fp32", 8, 23, 0x83FFFFFF, 0x3D800000),
    # From 8 to 15 with a sign, so that their sum is the same in any order.
    "whole": Inputs("fp32", 8, 23, 0x80700000, 0x41000000),
    "words": Inputs("fp32", 8, 23, 0xFFFFFFFF, 0),
}

PROBES = 64
"""An error escapes one probe at most half of the time, so a host must try 2^63 outputs to hide one."""
TALLY = struct.Struct("<Qf4x")
"""How many words differed, and by how much at most."""
DIFFERENCE = struct.Struct("<4I")
"""The run, the word's place in the output, what the first run gave there, and what this one did."""

_MOST_BANDS = 256
_SIGNS = [struct.pack("<8d", *(1 - 2 * (byte >> bit & 1) for bit in range(8))) for byte in range(256)]


def band_rows(rows: int, columns: int) -> int:
    """An output is committed to in bands of whole rows, each a subtree of a power of 16 tiles."""
    across, tiles = columns // TILE, 16
    while tiles < across or tiles * _MOST_BANDS < rows // TILE * across:
        tiles *= 16
    return min(rows, tiles // across * TILE)


def probes(seed: bytes, side: str, length: int) -> bytes:
    """`length` rows of PROBES float64 values, each 1 or -1."""
    stream = hashlib.shake_256(b"gpuwitness/probes/1" + seed + side.encode())
    return b"".join(map(_SIGNS.__getitem__, stream.digest(length * PROBES // 8)))
