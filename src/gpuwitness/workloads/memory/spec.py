"""The memory workload, version 1: a leaf is the end of a lane of dependent page reads over a keyed table."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec

from gpuwitness.core import limits
from gpuwitness.evidence import merkle
from gpuwitness.evidence.entries import Hash
from gpuwitness.worker import shapes
from gpuwitness.workloads import _leaves
from gpuwitness.workloads.size import Size

_Count = Annotated[int, msgspec.Meta(ge=1, le=limits.ROUND_PARTS)]


def table_key(nonce: bytes, gemm_root: bytes) -> bytes:
    """No table can be built before a gemm round has been answered, which ties it to that class of card."""
    return hashlib.sha256(b"gpuwitness/table/1" + nonce + gemm_root).digest()


class Memory(msgspec.Struct, frozen=True, kw_only=True, tag_field="workload", tag="memory/1"):
    nonce: Hash
    key: Hash
    chunks: Annotated[int, msgspec.Meta(ge=1, le=limits.TABLE_CHUNKS)]
    lanes: _Count
    waves: _Count

    @property
    def trees(self) -> int:
        return self.waves

    @property
    def tree_leaves(self) -> int:
        return self.lanes

    def work(self, size: Size) -> int:
        """Bytes read."""
        return self.waves * self.lanes * shapes.LANE_PAGES * shapes.PAGE_BYTES * size.read_scale

    def table_bytes(self, size: Size) -> int:
        return self.chunks * shapes.CHUNK_BYTES * size.table_scale

    def chunk(self, number: int) -> bytes:
        return _leaves.build_chunks(bytes.fromhex(self.key), number, 1)

    def seed(self, wave: int, roots: bytes) -> bytes:
        width = merkle.HASH_BYTES
        before = roots[(wave - 2) * width : (wave - 1) * width] if wave >= 2 else bytes(width)
        return merkle.node_hash(shapes.wave_nonce(bytes.fromhex(self.nonce), wave), before)

    def leaves(self, numbers: Sequence[int], commitment: bytes) -> Iterator[bytes]:
        key, pages = bytes.fromhex(self.key), self.chunks * shapes.CHUNK_BYTES // shapes.PAGE_BYTES
        # A table with fewer chunks than the lanes would rebuild is cheaper to build whole.
        whole = self.chunks < len(numbers) * shapes.LANE_PAGES
        table = _leaves.build_chunks(key, 0, self.chunks) if whole else b""
        for number in numbers:
            wave, lane = divmod(number, self.lanes)
            seed = self.seed(wave, commitment)
            yield (
                _leaves.read_lane(table, seed, lane)
                if whole
                else _leaves.rebuild_lane(key, pages, seed, lane)
            )
