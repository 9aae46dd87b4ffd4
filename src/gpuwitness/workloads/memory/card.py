"""The memory round on a card: a table that fills it, waves of lanes over it, and a read-back for faults."""

from __future__ import annotations

import contextlib
import time
from array import array
from ctypes import c_uint32, c_uint64
from typing import Any

from ...core.refusal import Refusal
from ...cuda.driver import Buffer, Device
from ...worker.shapes import LEAF_BYTES, TILE
from ...worker.tree import HASH_BYTES, Tree, parent
from . import layout

# A card that drives a display ends any kernel that runs for seconds.
_CHUNKS_A_LAUNCH = 1 << 18
# The rest are as in memory.cu.
_WAVES_A_LAUNCH = 64
_MOST_LANES = 256 * 256
_WAVE_BYTES = 2 * HASH_BYTES
_TURN_BYTES = 4 * (8 + 256) + 256 * HASH_BYTES


class Memory:
    def __init__(self, device: Device) -> None:
        self._device = device
        module = device.load("memory.cu")
        self._seed_chunks, self._fill_chunks = module.kernel("seed_chunks"), module.kernel("fill_chunks")
        self._walk_lanes, self._walk_waves = module.kernel("walk_lanes"), module.kernel("walk_waves")
        self._scan_chunks = module.kernel("scan_chunks")
        self._waves: Buffer | None = None
        self._owned = contextlib.ExitStack()

    def prepare(self, key: str, chunks: int, lanes: int) -> tuple[dict[str, Any], bytes]:
        if lanes > _MOST_LANES:
            raise Refusal("bad-request", f"A wave has at most {_MOST_LANES} lanes.")
        self.release()
        device, own = self._device, self._owned.enter_context
        self._chunks, self._lanes = chunks, lanes
        self._pages = c_uint32(chunks * layout.CHUNK_BYTES // layout.PAGE_BYTES)
        # Two waves are in flight, so that the memory is never idle while one is hashed.
        self._ends = own(device.alloc(2 * lanes * LEAF_BYTES))
        self._turns = own(device.alloc(2 * _TURN_BYTES))
        self._tree = own(Tree(device, lanes))
        self._sums = own(device.alloc(8 * chunks))
        self._table = own(device.alloc(chunks * layout.CHUNK_BYTES))
        words = (c_uint32 * 8).from_buffer_copy(bytes.fromhex(key))
        for first in range(0, chunks, _CHUNKS_A_LAUNCH):
            count = min(_CHUNKS_A_LAUNCH, chunks - first)
            span = c_uint32(first), c_uint32(first + count)
            self._seed_chunks(-(-count // 64), 128, words, *span, self._table)
            self._fill_chunks(-(-count // 4), 32, *span, self._table, self._sums)
        device.synchronize()
        return {}, b""

    def commit(self, nonce: str, waves: int) -> tuple[dict[str, Any], bytes]:
        """The card seeds each wave itself, so it never waits for Python, however many cards share that."""
        started_s, key = time.monotonic(), bytes.fromhex(nonce)
        chain = self._room_for(waves + 2)
        seeds = (parent([layout.wave_nonce(key, wave), bytes(HASH_BYTES)]) for wave in range(2))
        chain.write(bytes(HASH_BYTES).join(seeds))
        self._turns.zero()
        for first in range(0, waves, _WAVES_A_LAUNCH):
            nonces = b"".join(layout.wave_nonce(key, first + 2 + at) for at in range(_WAVES_A_LAUNCH))
            self._walk_waves(
                min(_WAVES_A_LAUNCH, waves - first) * -(-self._lanes // 8),
                256,
                *(self._table, self._pages, c_uint32(self._lanes), c_uint32(first)),
                (c_uint32 * (len(nonces) // 4)).from_buffer_copy(nonces),
                *(chain, self._turns, self._ends),
            )
        data = chain.read(0, waves * _WAVE_BYTES)
        roots = b"".join(data[at : at + HASH_BYTES] for at in range(HASH_BYTES, len(data), _WAVE_BYTES))
        return {"elapsed_s": time.monotonic() - started_s}, roots

    def open(self, leaves: list[int]) -> tuple[dict[str, Any], bytes]:
        """No lane's end was kept, so each wave that is asked for is walked again."""
        parts: list[bytes] = []
        walked = None
        with self._device.alloc(HASH_BYTES) as root:
            for leaf in leaves:
                wave, lane = divmod(leaf, self._lanes)
                if wave != walked:
                    self._walk_again(wave, root)
                    walked = wave
                parts += self._ends.read(lane * LEAF_BYTES, LEAF_BYTES), self._tree.path(lane)
        return {}, b"".join(parts)

    def scan(self, room: int) -> tuple[dict[str, Any], bytes]:
        """Counts reads of a chunk that miss its checksum, and sends the first `room` as they were read."""
        with (
            self._device.alloc(4 + 4 * room) as found,
            self._device.alloc(room * layout.CHUNK_BYTES) as copies,
        ):
            found.zero()
            for flip in (0, 2**64 - 1):
                arguments = c_uint32(self._chunks), c_uint64(flip), c_uint32(room), found, copies
                self._scan_chunks(-(-self._chunks // 8), 256, self._table, self._sums, *arguments)
            bad, *chunks = array("I", found.read())
            return {"bad": bad, "chunks": chunks[:bad]}, copies.read(0, min(bad, room) * layout.CHUNK_BYTES)

    def release(self) -> tuple[dict[str, Any], bytes]:
        self._owned.close()
        self._waves = None
        return {}, b""

    def _room_for(self, waves: int) -> Buffer:
        """Each wave's seed and root. A watch's rounds are short, so they must not wait to allocate."""
        if self._waves is None or self._waves.size < waves * _WAVE_BYTES:
            self._waves = self._owned.enter_context(self._device.alloc(waves * _WAVE_BYTES))
        return self._waves

    def _walk_again(self, wave: int, root: Buffer) -> None:
        seed = c_uint64(self._room_for(wave + 1).address + wave * _WAVE_BYTES)
        arguments = self._table, self._pages, seed, c_uint32(self._lanes), self._ends
        self._walk_lanes(-(-self._lanes // 8), 256, *arguments)
        # As a matrix one tile wide, the ends are one leaf after another.
        self._tree.hash_leaves(self._ends.address, LEAF_BYTES // TILE, 1)
        self._tree.fold(root.address)


FEATURE = Memory
