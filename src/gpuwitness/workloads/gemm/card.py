"""The gemm round on a card: one long product, block by block, and a tree over all of its tiles."""

from __future__ import annotations

import contextlib
import time
from array import array
from ctypes import c_int32, c_uint32, c_uint64
from typing import Any

from ...core.refusal import Refusal
from ...cuda.cublaslt import Algorithm, Product
from ...cuda.driver import Buffer, Device
from ...worker.lottery import Search
from ...worker.shapes import LEAF_BYTES, TILE
from ...worker.tree import HASH_BYTES, Tree
from . import layout

_PATCH_SIDE = layout.PATCH_TILES * TILE
_PATCH_LEAVES = layout.PATCH_TILES**2
_CHACHA_BYTES = 64


class Gemm:
    """B stays on the card as `panels` blocks of rows; A is drawn one band of rows at a time."""

    def __init__(self, device: Device) -> None:
        self._device = device
        module = device.load("gemm.cu")
        self._draw_rows, self._count_wrong = module.kernel("draw_rows"), module.kernel("count_wrong")
        self._owned = contextlib.ExitStack()
        self._round = contextlib.ExitStack()

    def prepare(
        self, inputs: str, side: int, depth: int, panels: int, design: list[int] | None, strict: bool
    ) -> tuple[dict[str, Any], bytes]:
        """Picks the fastest engine that adds as `design` says. If none does, `strict` refuses."""
        self.release()
        device, own = self._device, self._owned.enter_context
        self._inputs, self._side, self._depth = layout.INPUTS[inputs], side, depth
        self._across = side // _PATCH_SIDE
        self._a, *self._b = [
            own(device.alloc(side * depth * self._inputs.code_bytes)) for _ in range(1 + panels)
        ]
        self._c = own(device.alloc(side * side * 4))
        self._block_tree = own(Tree(device, (side // TILE) ** 2, height=2))
        self._product = own(Product(device, self._inputs.format, side, side, depth))

        self._key = bytes(32)
        self._draw(self._a, layout.MATRIX_A)
        self._draw(self._b[0], layout.MATRIX_B)
        candidates = self._product.ranked(self._a.address, self._b[0].address, self._c.address)
        exact = next((each for each in candidates if design and self._is_exact(each, design)), None)
        if not candidates or (strict and exact is None):
            raise Refusal(
                "no-engine",
                f"None of the {len(candidates)} {self._inputs.format} products that the host's cuBLASLt "
                "offers adds in one chain; try another version of it.",
            )
        self._algorithm = candidates[0] if exact is None else exact
        return {}, b""

    def commit(self, nonce: str, bands: int) -> tuple[dict[str, Any], bytes]:
        started_s = time.monotonic()
        self._round.close()
        self._key = bytes.fromhex(nonce)
        patches, panels = self._across**2, len(self._b)
        self._tree = self._round.enter_context(Tree(self._device, bands * panels * patches))
        root = self._round.enter_context(self._device.alloc(HASH_BYTES))
        for panel, b in enumerate(self._b):
            self._draw(b, layout.MATRIX_B, panel * self._side)
        for band in range(bands):
            self._draw(self._a, layout.MATRIX_A, band * self._side)
            for panel, b in enumerate(self._b):
                self._block(b, self._tree.nodes.address + (band * panels + panel) * patches * HASH_BYTES)
        self._tree.fold(root.address)
        commitment = root.read()
        return {"elapsed_s": time.monotonic() - started_s}, commitment

    def search(self, nonce: str, bands: int, **terms: Any) -> tuple[dict[str, Any], bytes]:
        """The lottery: block after block, until its terms are met."""
        with Search(self._device, **terms) as search:
            self._key, count = bytes.fromhex(nonce), (self._side // TILE) ** 2
            for panel, b in enumerate(self._b):
                self._draw(b, layout.MATRIX_B, panel * self._side)
            for block in range(bands * len(self._b)):
                band, panel = divmod(block, len(self._b))
                if panel == 0:
                    self._draw(self._a, layout.MATRIX_A, band * self._side)
                self._multiply(self._b[panel])
                self._block_tree.hash_leaves(self._c.address, 4 * self._side, layout.PATCH_TILES)
                search.pick(self._block_tree.nodes, block * count, count)
                if search.over():
                    break
            return search.answer()

    def open(self, leaves: list[int]) -> tuple[dict[str, Any], bytes]:
        """No output was kept. The same engine redoes the patches wanted, along one block's diagonal."""
        across = self._across
        with self._device.alloc(4 * across) as starts, self._device.alloc(across**2 * HASH_BYTES) as tops:
            batches = (leaves[first : first + across] for first in range(0, len(leaves), across))
            return {}, b"".join(self._open_batch(batch, starts, tops) for batch in batches)

    def release(self) -> tuple[dict[str, Any], bytes]:
        self._round.close()
        self._owned.close()
        return {}, b""

    def _open_batch(self, leaves: list[int], starts: Buffer, tops: Buffer) -> bytes:
        corners = [layout.tile_corner(leaf, self._side, len(self._b)) for leaf in leaves]
        starts.zero()
        for matrix, out in ((layout.MATRIX_A, self._a), (layout.MATRIX_B, self._b[0])):
            starts.write(array("I", (at[matrix] - at[matrix] % _PATCH_SIDE for at in corners)).tobytes())
            self._draw(out, matrix, starts=starts.address)
        self._block(self._b[0], tops.address)
        patches = [leaf // _PATCH_LEAVES for leaf in leaves]
        diagonal = [slot * self._across + slot for slot in range(len(leaves))]
        gather = self._tree.gather
        committed = gather(self._tree.nodes.address + patch * HASH_BYTES for patch in patches)
        if gather(tops.address + patch * HASH_BYTES for patch in diagonal) != committed:
            raise Refusal("not-repeatable", "The card gave other bits when it redid part of the product.")
        moved = [
            [slot * _PATCH_SIDE + at % _PATCH_SIDE for at in corner] for slot, corner in enumerate(corners)
        ]
        tiles = gather(
            self._c.address + 4 * (line * self._side + column)
            for row, column in moved
            for line in range(row, row + TILE)
        )
        lower = self._block_tree.paths(
            [at * _PATCH_LEAVES + leaf % _PATCH_LEAVES for at, leaf in zip(diagonal, leaves)]
        )
        upper, size = self._tree.paths(patches), LEAF_BYTES
        return b"".join(
            tiles[at * size : (at + 1) * size] + lower[at] + upper[at] for at in range(len(leaves))
        )

    def _multiply(self, b: Buffer) -> None:
        self._product.run(self._algorithm, self._a.address, b.address, self._c.address)

    def _block(self, b: Buffer, patch_nodes: int) -> None:
        """In one stream: the library's blocks fill each SM's registers, and share L2 only while in step."""
        self._multiply(b)
        self._block_tree.hash_leaves(self._c.address, 4 * self._side, layout.PATCH_TILES)
        self._block_tree.fold(patch_nodes)

    def _draw(self, out: Buffer, matrix: int, first_row: int = 0, starts: int = 0) -> None:
        count = out.size // _CHACHA_BYTES
        self._draw_rows(
            -(-count // 256),
            256,
            (c_uint32 * 8).from_buffer_copy(self._key),
            *(c_uint32(matrix), c_uint32(first_row), c_uint64(starts)),
            *map(c_uint32, (count // self._side, count, self._inputs.mask, self._inputs.offset)),
            out,
        )

    def _is_exact(self, algorithm: Algorithm, design: list[int]) -> bool:
        self._product.run(algorithm, self._a.address, self._b[0].address, self._c.address)
        with self._device.alloc(4) as wrong:
            wrong.zero()
            self._count_wrong(
                -(-(self._across**2) // 32),
                32,
                *(self._a, self._b[0], self._c, c_uint32(self._side), c_uint32(self._depth)),
                *(c_int32(self._inputs.exponent_bits), c_int32(self._inputs.mantissa_bits)),
                (c_int32 * 4)(*design),
                wrong,
            )
            return wrong.read() == bytes(4)


FEATURE = Gemm
