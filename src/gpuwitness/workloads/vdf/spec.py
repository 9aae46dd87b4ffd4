"""The vdf workload, version 1: a leaf is the end of a chain of squarings modulo RSA-2048, up to its sign."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import gmpy2
import msgspec

from gpuwitness.core import limits
from gpuwitness.evidence.entries import Hash
from gpuwitness.worker import puzzles
from gpuwitness.worker.puzzles import MODULUS
from gpuwitness.worker.shapes import LEAF_BYTES
from gpuwitness.workloads.size import SMALL, Size

SMALL_SCALE = 1 << 18
"""The real squarings that one simulated squaring stands for."""


class Batch(msgspec.Struct, frozen=True):
    prime: int
    coefficients: tuple[int, ...]


def batch_for(commitment: bytes, salt: bytes, count: int) -> Batch:
    """A 256-bit prime and 128-bit coefficients, which nobody knows until the chains are committed to."""
    data = hashlib.shake_256(b"gpuwitness/vdf/batch/1" + commitment + salt).digest(32 + 16 * count)
    prime = int(gmpy2.next_prime(int.from_bytes(data[:32], "little") | 1 << 255))
    return Batch(
        prime, tuple(int.from_bytes(data[at : at + 16], "little") for at in range(32, len(data), 16))
    )


class Vdf(msgspec.Struct, frozen=True, kw_only=True, tag_field="workload", tag="vdf/1"):
    nonce: Hash
    delay: Annotated[int, msgspec.Meta(ge=1, le=limits.VDF_DELAY)]
    chains: Annotated[int, msgspec.Meta(ge=1, le=limits.VDF_CHAINS)]

    @property
    def trees(self) -> int:
        return 1

    @property
    def tree_leaves(self) -> int:
        return self.chains

    @property
    def steps(self) -> int:
        """From `delay` to an eighth more, as the nonce has it."""
        drawn = hashlib.sha256(b"gpuwitness/vdf/steps/1" + bytes.fromhex(self.nonce)).digest()
        return self.delay + int.from_bytes(drawn, "little") % (self.delay // 8 + 1)

    def work(self, size: Size) -> int:
        """Squarings."""
        return self.chains * self.steps * (SMALL_SCALE if size is SMALL else 1)

    def bases(self, numbers: Sequence[int]) -> list[Any]:
        return [gmpy2.mpz(puzzles.vdf_base(bytes.fromhex(self.nonce), number)) for number in numbers]

    def leaves(self, numbers: Sequence[int], commitment: bytes = b"") -> Iterator[bytes]:
        for base in self.bases(numbers):
            end = int(pow(base, 1 << self.steps, MODULUS))
            yield min(end, MODULUS - end).to_bytes(LEAF_BYTES, "little")

    def proves(self, numbers: Sequence[int], leaves: Sequence[bytes], batch: Batch, proof: bytes) -> bool:
        """Anyone knows -1, so only the lesser of y and N - y is an answer, and the sides may differ by it."""
        *ends, quotient = values = [gmpy2.mpz(int.from_bytes(data, "little")) for data in (*leaves, proof)]
        if not all(0 < value <= MODULUS // 2 for value in values):
            return False
        base, end = (puzzles.combine(each, batch.coefficients) for each in (self.bases(numbers), ends))
        found = puzzles.combine([quotient, base], [batch.prime, pow(2, self.steps, batch.prime)])
        return found in (end, MODULUS - end)
