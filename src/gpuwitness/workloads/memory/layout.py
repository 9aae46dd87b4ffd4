"""What the card and the verifier must agree on in version 1. A change needs a new version."""

from __future__ import annotations

import hashlib

CHUNK_BYTES = 8192
PAGE_BYTES = 4096
LANE_PAGES = 16


def wave_nonce(nonce: bytes, wave: int) -> bytes:
    """A wave's seed is the tree node over this and the root of the wave two before, or else 32 zeros."""
    return hashlib.sha256(b"gpuwitness/wave/1" + nonce + wave.to_bytes(8, "little")).digest()
