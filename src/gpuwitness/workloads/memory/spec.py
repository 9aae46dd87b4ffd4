"""The memory workload, version 1: a leaf is the end of a lane of dependent page reads over a keyed table."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Self

import msgspec

from gpuwitness.catalog import Ceiling
from gpuwitness.core import limits
from gpuwitness.evidence import merkle
from gpuwitness.evidence.entries import Hash
from gpuwitness.workloads import _leaves
from gpuwitness.workloads.memory import layout
from gpuwitness.workloads.sampled import Claimed, Order, Sampled, Wanted, fresh_nonce
from gpuwitness.workloads.size import SPARE_BYTES, Size, parts

_SPARE_SHARE = 1 / 1024
_Count = Annotated[int, msgspec.Meta(ge=1, le=limits.ROUND_PARTS)]


def table_key(nonce: bytes, gemm_root: bytes) -> bytes:
    """No table can be built before a gemm round has been answered, which ties it to that class of card."""
    return hashlib.sha256(b"gpuwitness/table/1" + nonce + gemm_root).digest()


class Memory(Sampled, frozen=True, kw_only=True, tag="memory/1"):
    name: ClassVar[str] = "memory"
    unit: ClassVar[str] = "GB/s"
    work_a_unit: ClassVar[int] = 10**9
    has_table: ClassVar[bool] = True

    key: Hash
    chunks: Annotated[int, msgspec.Meta(ge=1, le=limits.TABLE_CHUNKS)]
    lanes: _Count
    waves: _Count

    @classmethod
    def sized(cls, card: Claimed, size: Size, wanted: Wanted) -> Self:
        chunk_bytes = layout.CHUNK_BYTES * size.table_scale
        room = min(wanted.free_bytes, card.memory_mib * limits.MIB) * (1 - _SPARE_SHARE) - SPARE_BYTES
        wave_gb = size.lanes * layout.LANE_PAGES * layout.PAGE_BYTES * size.read_scale / 1e9
        return cls(
            nonce=fresh_nonce(),
            key=wanted.key.hex(),
            chunks=max(
                1, min(int(room) // chunk_bytes, math.ceil((wanted.table_bytes or room) / chunk_bytes))
            ),
            lanes=size.lanes,
            waves=parts(card.bandwidth_gbs * wanted.duration_s / wave_gb),
        )

    @classmethod
    def likely_rate(cls, card: Claimed) -> float:
        return card.bandwidth_gbs * 1e9

    def has_planned_shape(self, card: Claimed, size: Size) -> bool:
        fits = self.chunks == 1 or self.table_bytes(size) <= card.memory_mib * limits.MIB
        return fits and self.lanes == size.lanes

    def most_rate(self, ceiling: Ceiling) -> float:
        return ceiling.bandwidth_gbs * 1e9

    @property
    def table(self) -> str:
        return self.key

    def rekeyed(self, key: bytes) -> Self:
        return msgspec.structs.replace(self, key=key.hex())

    def set_up(self, card: Claimed, size: Size) -> Order:
        return {"key": self.key, "chunks": self.chunks, "lanes": self.lanes}

    def order(self) -> Order:
        return {"nonce": self.nonce, "waves": self.waves}

    @property
    def leaf_s(self) -> float:
        return 2.5e-3

    @property
    def trees(self) -> int:
        return self.waves

    @property
    def tree_leaves(self) -> int:
        return self.lanes

    def work(self, size: Size) -> int:
        """Bytes read."""
        return self.waves * self.lanes * layout.LANE_PAGES * layout.PAGE_BYTES * size.read_scale

    def table_bytes(self, size: Size) -> int:
        return self.chunks * layout.CHUNK_BYTES * size.table_scale

    def chunk(self, number: int) -> bytes:
        return _leaves.build_chunks(bytes.fromhex(self.key), number, 1)

    def seed(self, wave: int, roots: bytes) -> bytes:
        width = merkle.HASH_BYTES
        before = roots[(wave - 2) * width : (wave - 1) * width] if wave >= 2 else bytes(width)
        return merkle.node_hash(layout.wave_nonce(bytes.fromhex(self.nonce), wave), before)

    def leaves(self, numbers: Sequence[int], commitment: bytes = b"") -> Iterator[bytes]:
        key, pages = bytes.fromhex(self.key), self.chunks * layout.CHUNK_BYTES // layout.PAGE_BYTES
        # A table with fewer chunks than the lanes would rebuild is cheaper to build whole.
        whole = self.chunks < len(numbers) * layout.LANE_PAGES
        table = _leaves.build_chunks(key, 0, self.chunks) if whole else b""
        for number in numbers:
            wave, lane = divmod(number, self.lanes)
            seed = self.seed(wave, commitment)
            yield (
                _leaves.read_lane(table, seed, lane)
                if whole
                else _leaves.rebuild_lane(key, pages, seed, lane)
            )


SAMPLED = (Memory,)
