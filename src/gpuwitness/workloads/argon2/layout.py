"""What the card and the verifier must agree on in version 1. A change needs a new version."""

from __future__ import annotations

import struct

from ...worker.shapes import LEAF_BYTES

ARGON2_SALT = b"gpuwitness/arg/1"


def argon2_preimage(
    password: bytes,
    salt: bytes,
    secret: bytes,
    data: bytes,
    lanes: int,
    tag_bytes: int,
    kib: int,
    passes: int,
) -> bytes:
    """What H0 hashes (RFC 9106, section 3.2), for Argon2id 1.3."""
    fields = b"".join(struct.pack("<I", len(field)) + field for field in (password, salt, secret, data))
    return struct.pack("<6I", lanes, tag_bytes, kib, passes, 0x13, 2) + fields


def leaf_preimage(nonce: bytes, memory_kib: int) -> bytes:
    """Of leaf 0. A leaf's password is its number, as 8 little-endian bytes, and the nonce is the key."""
    return argon2_preimage(bytes(8), ARGON2_SALT, nonce, b"", 1, LEAF_BYTES, memory_kib, 1)
