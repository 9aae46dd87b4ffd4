"""The argon2 round on a card: batch after batch of hashes, and a tree over their tags."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from ctypes import Structure, c_uint32, c_uint64
from typing import Any

from ...cuda.driver import Device, Stream
from ...worker.lottery import Search
from ...worker.shapes import LEAF_BYTES, TILE
from ...worker.tree import HASH_BYTES, Tree
from ...worker.tuning import load_tuned
from . import layout

# 32 hashes an SM keep the bus busy through a read's latency.
_WARPS_AN_SM = 8
_PATCH = 256  # Only the nodes over this many leaves are kept.
_BLOCK_BYTES = 1024


class _Input(Structure):
    _fields_ = (("words", c_uint64 * 16), ("bytes", c_uint32))


class Hasher:
    """Memory for `warps * 4` hashes at a time, and the tags of up to `batch`."""

    def __init__(
        self, device: Device, preimage: bytes, batch: int, warps: int, tuning: Mapping[str, int]
    ) -> None:
        lanes, self._tag_bytes, kib, passes = (c_uint32 * 4).from_buffer_copy(preimage)
        segment, self._lanes, self._warps = kib // 4 // lanes, lanes, warps
        shape = {"LANES": lanes, "PASSES": passes, "SEGMENT": segment}
        module = load_tuned(device, "argon2.cu", {**shape, **tuning})
        self._seed, self._fill, self._tag = map(module.kernel, ("seed_hashes", "fill_hashes", "tag_hashes"))
        with contextlib.ExitStack() as owned:
            planned = 2 * lanes * segment
            randoms, uses, self._steps, self._seeds, self._memory, self.tags = (
                owned.enter_context(device.alloc(size))
                for size in (
                    8 * planned,
                    4 * planned,
                    16 * planned,
                    batch * 2 * lanes * _BLOCK_BYTES,
                    4 * warps * kib * _BLOCK_BYTES,
                    batch * self._tag_bytes,
                )
            )
            module.kernel("draw_addresses")((2 * lanes, -(-segment // 512)), 32, randoms)
            module.kernel("plan_steps")(1, 1, randoms, uses, self._steps)
            self.close = owned.pop_all().close

    def hash(self, preimage: bytes, first: int, count: int, stream: Stream | None = None) -> None:
        """`count` is a multiple of four."""
        given = _Input((c_uint64 * 16).from_buffer_copy(preimage.ljust(128, b"\0")), len(preimage))
        many, seeds = c_uint32(count), self._seeds
        self._seed(-(-count * self._lanes // 32), 64, given, c_uint64(first), many, seeds, stream=stream)
        self._fill(min(self._warps, count // 4), 32, many, self._steps, seeds, self._memory, stream=stream)
        self._tag(-(-count // 64), 64, seeds, many, c_uint32(self._tag_bytes), self.tags, stream=stream)


class Argon2:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._owned = contextlib.ExitStack()
        self._round = contextlib.ExitStack()

    def prepare(self, memory_kib: int, batch: int, **tuning: int) -> tuple[dict[str, Any], bytes]:
        """`batch` is a multiple of 256. Two are in flight, so that BLAKE2b runs while the bus is busy."""
        self.release()
        device, own = self._device, self._owned.enter_context
        self._kib, self._batch = memory_kib, batch
        fitting = device.free_bytes() // 3 // (4 * memory_kib * _BLOCK_BYTES)
        warps = max(1, min(_WARPS_AN_SM * device.sm_count, fitting))
        preimage = layout.leaf_preimage(bytes(32), memory_kib)
        self._hashers = [
            own(contextlib.closing(Hasher(device, preimage, batch, warps, tuning))) for _ in range(2)
        ]
        self._streams = [own(device.stream()) for _ in range(2)]
        self._trees = [own(Tree(device, batch, height=2)) for _ in range(2)]
        self._patch_tree = own(Tree(device, _PATCH))
        device.synchronize()
        return {}, b""

    def commit(self, nonce: str, hashes: int) -> tuple[dict[str, Any], bytes]:
        started_s = time.monotonic()
        self._round.close()
        self._preimage = layout.leaf_preimage(bytes.fromhex(nonce), self._kib)
        self._tree = self._round.enter_context(Tree(self._device, hashes // _PATCH))
        self._root = self._round.enter_context(self._device.alloc(HASH_BYTES))
        for first in range(0, hashes, self._batch):
            tree, stream = self._run(first)
            tree.fold(self._tree.nodes.address + first // _PATCH * HASH_BYTES, stream)
        self._tree.fold(self._root.address)
        commitment = self._root.read()
        return {"elapsed_s": time.monotonic() - started_s}, commitment

    def search(self, nonce: str, hashes: int, **terms: Any) -> tuple[dict[str, Any], bytes]:
        with Search(self._device, **terms) as search:
            self._preimage = layout.leaf_preimage(bytes.fromhex(nonce), self._kib)
            for number, first in enumerate(range(0, hashes, self._batch)):
                tree, stream = self._run(first)
                search.pick(tree.nodes, first, self._batch, stream)
                if number % 2 and search.over():
                    break
            return search.answer()

    def open(self, leaves: list[int]) -> tuple[dict[str, Any], bytes]:
        """No tag was kept, so each patch that is asked for is hashed again."""
        parts, hasher, hashed = [], self._hashers[0], None
        for leaf in leaves:
            patch, within = divmod(leaf, _PATCH)
            if patch != hashed:
                hasher.hash(self._preimage, patch * _PATCH, _PATCH)
                self._patch_tree.hash_leaves(hasher.tags.address, LEAF_BYTES // TILE, 1)
                self._patch_tree.fold(self._root.address)
                hashed = patch
            parts.append(hasher.tags.read(within * LEAF_BYTES, LEAF_BYTES))
            parts += self._patch_tree.path(within), self._tree.path(patch)
        return {}, b"".join(parts)

    def release(self) -> tuple[dict[str, Any], bytes]:
        self._round.close()
        self._owned.close()
        return {}, b""

    def _run(self, first: int) -> tuple[Tree, Stream]:
        turn = first // self._batch % 2
        hasher, tree, stream = self._hashers[turn], self._trees[turn], self._streams[turn]
        hasher.hash(self._preimage, first, self._batch, stream)
        tree.hash_leaves(hasher.tags.address, LEAF_BYTES // TILE, 1, stream)
        return tree, stream


FEATURE = Argon2
