"""The gemm workload, version 1: a leaf is an 8 x 8 tile of A times B transposed, exact to a design."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, ClassVar, Self

import msgspec
import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import NDArray

from gpuwitness.arithmetic import matmul_codes
from gpuwitness.arithmetic.designs import Design
from gpuwitness.catalog import Ceiling
from gpuwitness.core import limits
from gpuwitness.worker.shapes import TILE
from gpuwitness.workloads import costs
from gpuwitness.workloads.gemm import layout
from gpuwitness.workloads.sampled import Checked, Claimed, InputsName, Order, Sampled, Wanted, fresh_nonce
from gpuwitness.workloads.size import SPARE_BYTES, Size, parts

# A tile's relative distance from ours, if only the rounding of its sum differed: at worst a unit in the last
# kept place for each block, which is 2^13 blocks of 2^-23 with 16-bit inputs and 2^11 of 2^-13 with fp8.
_NEAR = {"bf16": 2**-8, "fp16": 2**-8, "integers": 2**-8, "e4m3": 2**-2}
_LEAVES_THAT_NAME_A_DESIGN = 4
_Count = Annotated[int, msgspec.Meta(ge=1, le=limits.ROUND_PARTS)]


class Gemm(Sampled, frozen=True, kw_only=True, tag="gemm/1"):
    """A has `bands * side` rows and B has `panels * side`, all of `depth` inputs."""

    name: ClassVar[str] = "gemm"
    unit: ClassVar[str] = "TFLOP/s"
    work_a_unit: ClassVar[int] = 10**12
    has_lottery: ClassVar[bool] = True
    by_design: ClassVar[bool] = True

    inputs: InputsName
    design: Design | None
    """None for integers, whose sum is the same on every design."""
    side: Annotated[int, msgspec.Meta(ge=TILE, le=32768)]
    depth: Annotated[int, msgspec.Meta(ge=64, le=65536, multiple_of=64)]
    panels: _Count
    bands: _Count

    def __post_init__(self) -> None:
        if self.side.bit_count() != 1 or (self.design is None) != (self.inputs == "integers"):
            raise ValueError("a product needs a side that is a power of two, and a design unless of integers")

    @classmethod
    def sized(cls, card: Claimed, size: Size, wanted: Wanted) -> Self:
        row_bytes = size.deep_row_bytes if wanted.deep and card.inputs != "e4m3" else size.row_bytes

        def fits(side: int) -> bool:
            # The inputs and the output, and a quarter more for the trees and the library.
            return 1.25 * side * ((1 + size.panels) * row_bytes + 4 * side) + SPARE_BYTES <= wanted.free_bytes

        side = next(filter(fits, size.sides), size.sides[-1])
        depth = row_bytes // layout.INPUTS[card.inputs].code_bytes
        band_tflop = 2 * size.panels * side**2 * depth * size.gemm_scale / 1e12
        return cls(
            nonce=fresh_nonce(),
            inputs=card.inputs,
            design=card.design,
            side=side,
            depth=depth,
            panels=size.panels,
            bands=parts(card.tflops * wanted.duration_s / band_tflop),
        )

    @classmethod
    def likely_rate(cls, card: Claimed) -> float:
        return card.tflops * 1e12

    def has_planned_shape(self, card: Claimed, size: Size) -> bool:
        row_bytes = self.depth * layout.INPUTS[self.inputs].code_bytes
        deep = self.inputs != "e4m3" and row_bytes == size.deep_row_bytes
        return (
            self.side in size.sides and self.panels == size.panels and (deep or row_bytes == size.row_bytes)
        )

    def most_rate(self, ceiling: Ceiling) -> float:
        return 1e12 * (ceiling.fp8_tflops if self.inputs == "e4m3" else ceiling.tflops)

    def follows(self, card: Claimed) -> bool:
        return (self.inputs, self.design) == (card.inputs, card.design)

    def stretched(self, card: Claimed, size: Size, leaves: int) -> Self:
        return msgspec.structs.replace(self, bands=parts(leaves * self.bands / self.tree_leaves))

    def set_up(self, card: Claimed, size: Size) -> Order:
        return {
            "inputs": self.inputs,
            "side": self.side,
            "depth": self.depth,
            "panels": self.panels,
            "design": card.engine_design and msgspec.structs.astuple(card.engine_design),
            "strict": card.strict,
        }

    def order(self) -> Order:
        return {"nonce": self.nonce, "bands": self.bands}

    @property
    def leaf_s(self) -> float:
        return costs.CALL_S + self.depth * TILE * (TILE * costs.product_s(self.design) + 4e-9)

    def check_s(self, draws: int, rivals: Mapping[str, Design]) -> float:
        others = rivals.values() if self.design else ()
        naming_s = sum(msgspec.structs.replace(self, design=each).leaf_s for each in others)
        return draws * self.leaf_s + _LEAVES_THAT_NAME_A_DESIGN * naming_s

    def _missed(
        self, opened: int, wrong: Mapping[int, tuple[bytes, bytes]], rivals: Mapping[str, Design]
    ) -> Checked:
        near = all(_is_near(theirs, ours, _NEAR[self.inputs]) for theirs, ours in wrong.values())
        theirs = {number: wrong[number][0] for number in sorted(wrong)[:_LEAVES_THAT_NAME_A_DESIGN]}
        matches = self._rival_that_gives(theirs, rivals) if near else None
        return Checked("near" if near else "wrong", opened, len(wrong), min(wrong), matches)

    def _rival_that_gives(self, theirs: Mapping[int, bytes], rivals: Mapping[str, Design]) -> str | None:
        for name, design in sorted(rivals.items()):
            if list(msgspec.structs.replace(self, design=design).leaves(list(theirs))) == [*theirs.values()]:
                return name
        return None

    @property
    def tree_leaves(self) -> int:
        return self.bands * self.panels * (self.side // TILE) ** 2

    def work(self, size: Size) -> int:
        """Operations, counting a multiply and an add as two."""
        return 2 * self.bands * self.panels * self.side**2 * self.depth * size.gemm_scale

    def leaves(self, numbers: Sequence[int], commitment: bytes = b"") -> Iterator[bytes]:
        # Fresh memory for each leaf would cost more in page faults than its ChaCha does.
        room_a, room_b = self._room(), self._room()
        for number in numbers:
            row, column = layout.tile_corner(number, self.side, self.panels)
            a, bt = self._draw(layout.MATRIX_A, row, room_a), self._draw(layout.MATRIX_B, column, room_b)
            if self.design is None:
                tile = a.view(np.float16).astype(np.float32) @ bt.view(np.float16).astype(np.float32).T
            else:
                tile = matmul_codes(a, bt, self.design, self.inputs, threads=1)
            yield tile.tobytes()

    def rows(self, matrix: int, first: int) -> NDArray[np.uint8 | np.uint16]:
        """The codes of one tile's rows. Row r is the ChaCha20 stream whose nonce is (matrix, r, 0)."""
        return self._draw(matrix, first, self._room())

    def _room(self) -> NDArray[np.uint32]:
        return np.empty((TILE, self.depth * layout.INPUTS[self.inputs].code_bytes // 4), np.uint32)

    def _draw(self, matrix: int, first: int, words: NDArray[np.uint32]) -> NDArray[np.uint8 | np.uint16]:
        inputs, zeros = layout.INPUTS[self.inputs], bytes(words[0].nbytes)
        stream = Cipher(algorithms.ChaCha20(bytes.fromhex(self.nonce), bytes(16)), None).encryptor()
        for row, out in enumerate(words, first):
            stream.reset_nonce((matrix << 32 | row << 64).to_bytes(16, "little"))
            stream.update_into(zeros, out.data.cast("B"))
        words &= inputs.mask
        words += inputs.offset
        return words.view(f"u{inputs.code_bytes}")


def _is_near(theirs: bytes, ours: bytes, share: float) -> bool:
    their_values, our_values = struct.unpack("<64f", theirs), struct.unpack("<64f", ours)
    errors = [x - y for x, y in zip(their_values, our_values, strict=True)]
    return math.fsum(e * e for e in errors) <= share * share * math.fsum(y * y for y in our_values)


SAMPLED = (Gemm,)
