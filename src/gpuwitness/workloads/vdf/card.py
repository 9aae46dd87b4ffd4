"""The vdf round on a card: many chains of squarings, a tree over their ends, and one proof."""

from __future__ import annotations

import contextlib
import time
from ctypes import c_uint32
from typing import Any

from ...cuda.driver import Device
from ...worker.shapes import LEAF_BYTES, TILE
from ...worker.tree import HASH_BYTES, Tree
from ...worker.tuning import load_tuned
from . import layout

_MODULUS = (c_uint32 * 65).from_buffer_copy(
    (layout.MODULUS | pow(-layout.MODULUS, -1, 1 << 32) << 2048).to_bytes(260, "little")
)


class Vdf:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._round = contextlib.ExitStack()

    def prepare(self, **tuning: int) -> tuple[dict[str, Any], bytes]:
        module = load_tuned(self._device, "vdf.cu", tuning)
        self._device.load("tree.cu")  # Compiled here, before any clock starts.
        names = ("draw_bases", "square_chains", "settle_chains")
        self._draw, self._square, self._settle = map(module.kernel, names)
        return {}, b""

    def commit(self, nonce: str, chains: int, steps: int) -> tuple[dict[str, Any], bytes]:
        started_s = time.monotonic()
        self._round.close()
        device, own = self._device, self._round.enter_context
        self._nonce, self._steps = bytes.fromhex(nonce), steps
        self._ends = own(device.alloc(chains * LEAF_BYTES))
        self._tree, root = own(Tree(device, chains)), own(device.alloc(HASH_BYTES))
        blocks, count = -(-chains // 128), c_uint32(chains)
        self._draw(4 * blocks, 128, (c_uint32 * 8).from_buffer_copy(self._nonce), count, self._ends)
        self._square(blocks, 128, _MODULUS, count, c_uint32(steps), self._ends)
        self._settle(blocks, 128, _MODULUS, count, self._ends)
        self._tree.hash_leaves(self._ends.address, LEAF_BYTES // TILE, 1)
        self._tree.fold(root.address)
        commitment = root.read()
        return {"elapsed_s": time.monotonic() - started_s}, commitment

    def open(self, leaves: list[int], prime: str, coefficients: list[str]) -> tuple[dict[str, Any], bytes]:
        """The proof is a single chain, which the host's CPU makes sooner than its card could."""
        opened = b"".join(
            self._ends.read(leaf * LEAF_BYTES, LEAF_BYTES) + self._tree.path(leaf) for leaf in leaves
        )
        bases = [layout.vdf_base(self._nonce, leaf) for leaf in leaves]
        return {}, opened + layout.prove(bases, [*map(int, coefficients)], self._steps, int(prime))

    def release(self) -> tuple[dict[str, Any], bytes]:
        self._round.close()
        return {}, b""


FEATURE = Vdf
