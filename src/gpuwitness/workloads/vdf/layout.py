"""What the card and the verifier must agree on in version 1. A change needs a new version."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Sequence
from typing import Any

from ...worker.shapes import LEAF_BYTES

# RSA Laboratories' RSA-2048 challenge number, whose factors nobody is known to hold.
MODULUS = int(
    "2519590847565789349402718324004839857142928212620403202777713783604366202070759555626401852588078440"
    "6918290641249515082189298559149176184502808489120072844992687392807287776735971418347270261896375014"
    "9718246911650776133798590957000973304597488084284017974291006424586918171951187461215151726546322822"
    "1686998754918242243363725908514186546204357679842338718477444792073993423658482382428119816381501067"
    "4810451660377306056201619676256133844143603833904414952634432190114657544454178424020924616515723350"
    "7787077498171257724679629263863563732899121548314381678998850404453640235273819513786365643912120103"
    "97122822120720357"
)
_FROM_MONTGOMERY = pow(2, -2048, MODULUS)


def vdf_base(nonce: bytes, chain: int) -> int:
    """2,047 hashed bits, taken to be in Montgomery's form already."""
    data = b"".join(hashlib.blake2b(nonce + struct.pack("<2I", chain, part)).digest() for part in range(4))
    return int.from_bytes(data, "little") % (1 << 2047) * _FROM_MONTGOMERY % MODULUS


def combine(values: Sequence[Any], coefficients: Sequence[int]) -> Any:
    """The product of powers. The values may be of any integer type."""
    product = 1
    for at, value in enumerate(values):
        product = product * pow(value, coefficients[at], MODULUS) % MODULUS
    return product


def prove(bases: Sequence[Any], coefficients: Sequence[int], steps: int, prime: int) -> bytes:
    """Wesolowski's proof for many chains at once. All have one length, so it costs one more chain."""
    proof = int(pow(combine(bases, coefficients), (1 << steps) // prime, MODULUS))
    return min(proof, MODULUS - proof).to_bytes(LEAF_BYTES, "little")
