"""The argon2 workload, version 1: a leaf is a 256-byte Argon2id tag of its number, keyed by the nonce."""

from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec

from gpuwitness.core import limits
from gpuwitness.evidence.entries import Hash
from gpuwitness.worker import puzzles
from gpuwitness.worker.shapes import LEAF_BYTES
from gpuwitness.workloads import _leaves
from gpuwitness.workloads.size import SMALL, Size

MEMORY_KIB = 1024
SMALL_MEMORY_KIB = 8
SMALL_SCALE = 1 << 17
"""The real hashes that one simulated hash stands for."""


class Argon2(msgspec.Struct, frozen=True, kw_only=True, tag_field="workload", tag="argon2/1"):
    nonce: Hash
    memory_kib: Annotated[int, msgspec.Meta(ge=8, le=MEMORY_KIB, multiple_of=4)]
    hashes: Annotated[int, msgspec.Meta(ge=1, le=limits.ROUND_HASHES)]

    @property
    def trees(self) -> int:
        return 1

    @property
    def tree_leaves(self) -> int:
        return self.hashes

    def work(self, size: Size) -> int:
        """Hashes of 1 MiB."""
        return self.hashes * SMALL_SCALE if size is SMALL else self.hashes * self.memory_kib // MEMORY_KIB

    def leaves(self, numbers: Sequence[int], commitment: bytes = b"") -> Iterator[bytes]:
        preimage = puzzles.leaf_preimage(bytes.fromhex(self.nonce), self.memory_kib)
        tags = _leaves.hash_argon2(preimage, list(numbers))
        return (tags[at : at + LEAF_BYTES] for at in range(0, len(tags), LEAF_BYTES))
