"""The gemm workload, version 1: a leaf is an 8 x 8 tile of A times B transposed, exact to a design."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import msgspec
import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import NDArray

from gpuwitness.arithmetic import matmul_codes
from gpuwitness.arithmetic.designs import Design
from gpuwitness.core import limits
from gpuwitness.evidence.entries import Hash
from gpuwitness.worker import shapes
from gpuwitness.workloads.size import Size

InputsName = Literal["bf16", "fp16", "e4m3", "integers"]
_Count = Annotated[int, msgspec.Meta(ge=1, le=limits.ROUND_PARTS)]


class Gemm(msgspec.Struct, frozen=True, kw_only=True, tag_field="workload", tag="gemm/1"):
    """A has `bands * side` rows and B has `panels * side`, all of `depth` inputs."""

    nonce: Hash
    inputs: InputsName
    design: Design | None
    """None for integers, whose sum is the same on every design."""
    side: Annotated[int, msgspec.Meta(ge=shapes.TILE, le=32768)]
    depth: Annotated[int, msgspec.Meta(ge=64, le=65536, multiple_of=64)]
    panels: _Count
    bands: _Count

    def __post_init__(self) -> None:
        if self.side.bit_count() != 1 or (self.design is None) != (self.inputs == "integers"):
            raise ValueError("a product needs a side that is a power of two, and a design unless of integers")

    @property
    def trees(self) -> int:
        return 1

    @property
    def tree_leaves(self) -> int:
        return self.bands * self.panels * (self.side // shapes.TILE) ** 2

    def work(self, size: Size) -> int:
        """Operations, counting a multiply and an add as two."""
        return 2 * self.bands * self.panels * self.side**2 * self.depth * size.gemm_scale

    def leaves(self, numbers: Sequence[int], commitment: bytes = b"") -> Iterator[bytes]:
        # Fresh memory for each leaf would cost more in page faults than its ChaCha does.
        room_a, room_b = self._room(), self._room()
        for number in numbers:
            row, column = shapes.tile_corner(number, self.side, self.panels)
            a, bt = self._draw(shapes.MATRIX_A, row, room_a), self._draw(shapes.MATRIX_B, column, room_b)
            if self.design is None:
                tile = a.view(np.float16).astype(np.float32) @ bt.view(np.float16).astype(np.float32).T
            else:
                tile = matmul_codes(a, bt, self.design, self.inputs, threads=1)
            yield tile.tobytes()

    def rows(self, matrix: int, first: int) -> NDArray[np.uint8 | np.uint16]:
        """The codes of one tile's rows. Row r is the ChaCha20 stream whose nonce is (matrix, r, 0)."""
        return self._draw(matrix, first, self._room())

    def _room(self) -> NDArray[np.uint32]:
        return np.empty((shapes.TILE, self.depth * shapes.INPUTS[self.inputs].code_bytes // 4), np.uint32)

    def _draw(self, matrix: int, first: int, words: NDArray[np.uint32]) -> NDArray[np.uint8 | np.uint16]:
        inputs, zeros = shapes.INPUTS[self.inputs], bytes(words[0].nbytes)
        stream = Cipher(algorithms.ChaCha20(bytes.fromhex(self.nonce), bytes(16)), None).encryptor()
        for row, out in enumerate(words, first):
            stream.reset_nonce((matrix << 32 | row << 64).to_bytes(16, "little"))
            stream.update_into(zeros, out.data.cast("B"))
        words &= inputs.mask
        words += inputs.offset
        return words.view(f"u{inputs.code_bytes}")
