"""The benchmark's workloads, version 1: their parameters, and any block of an output on the CPU.

Every output is a matrix of 32-bit words. Nothing here rests on libm, or on the order in which BLAS adds.
"""

import functools
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import NDArray

from gpuwitness.arithmetic import matmul
from gpuwitness.arithmetic.designs import Design
from gpuwitness.core import limits
from gpuwitness.evidence import merkle
from gpuwitness.evidence.entries import Hash
from gpuwitness.worker.shapes import TILE
from gpuwitness.workloads.bench import layout
from gpuwitness.workloads.gemm.layout import Inputs

Floats = NDArray[np.float32]
Format = Literal["fp16", "bf16", "tf32", "e4m3"]
_Length = Annotated[int, msgspec.Meta(ge=32, le=limits.BENCH_SIDE)]

SAMPLED = ()
"""A benchmark's outputs have witnesses of their own."""
SIMULATED_SCALE = 1 << 24
"""How much work one operation or byte of a simulated card stands for."""
# Of 2^x for x from 0 to 1, highest power first, as in bench.cu.
_POLYNOMIAL = [np.float32(float.fromhex(x)) for x in ("1.bcp-7", "1.aap-5", "1.ee8p-3", "1.62dp-1", "1")]


def draw(seed: bytes, number: int, inputs: Inputs, rows: range, columns: int) -> NDArray[Any]:
    """Codes. Row r of matrix `number` is the ChaCha20 stream whose nonce is (number, r, 0), as in gemm."""
    zeros = bytes(columns * inputs.code_bytes)
    words = np.empty((len(rows), len(zeros) // 4), np.uint32)
    stream = Cipher(algorithms.ChaCha20(seed, bytes(16)), None).encryptor()
    for row, out in zip(rows, words, strict=True):
        stream.reset_nonce((number << 32 | row << 64).to_bytes(16, "little"))
        stream.update_into(zeros, out.data.cast("B"))
    words &= inputs.mask
    words += inputs.offset
    return words.view(f"u{inputs.code_bytes}")


def widen(codes: NDArray[Any], inputs: Inputs) -> Floats:
    """Of normal numbers only."""
    width = inputs.exponent_bits + inputs.mantissa_bits
    words = codes.astype(np.uint32)
    if inputs.exponent_bits == 8:
        words <<= 31 - width
    else:
        signs = words >> width << 31
        words &= (1 << width) - 1
        words <<= 23 - inputs.mantissa_bits
        words += 128 - (1 << inputs.exponent_bits - 1) << 23
        words |= signs
    return words.view(np.float32)


def to_bf16(values: Floats) -> Floats:
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).astype(np.uint32).view(np.float32)


def softmax(scores: Floats) -> Floats:
    """Each row's weights, about 2^(score / 128) over their total, rounded to bf16."""
    x = np.maximum((scores - scores.max(1, keepdims=True)) * np.float32(2**-7), np.float32(-60))
    whole = np.floor(x)
    power = np.zeros_like(x)
    for coefficient in _POLYNOMIAL:
        power = power * (x - whole) + coefficient
    weights = np.ldexp(power, whole.astype(np.int32))
    total = (weights * np.float32(2**30)).astype(np.int64).sum(1, keepdims=True)
    return to_bf16(weights * (np.float32(2**30) / total.astype(np.float32)))


def band_roots(words: NDArray[Any], band_rows: int) -> bytes:
    """The RFC 6962 root of each band, over its 8 x 8 tiles taken row by row."""
    tiles = words.reshape(-1, TILE, words.shape[1] // TILE, TILE).swapaxes(1, 2)
    bands = np.ascontiguousarray(tiles).reshape(len(words) // band_rows, -1, TILE * TILE)
    return b"".join(merkle.root(merkle.leaf_hash(tile.tobytes()) for tile in band) for band in bands)


class _Workload(msgspec.Struct, frozen=True, kw_only=True, tag_field="workload"):
    seed: Hash
    side: _Length
    """The rows of the output."""

    def __post_init__(self) -> None:
        if self.side.bit_count() != 1 or getattr(self, "depth", 1).bit_count() != 1:
            raise ValueError("a workload's sizes are powers of two")

    @property
    def columns(self) -> int:
        return self.side

    @property
    def core_format(self) -> str | None:
        """What its tensor cores multiply."""
        return None

    @property
    def is_exact(self) -> bool:
        """Whether there is one right answer, to the bit."""
        return True

    @property
    def band_rows(self) -> int:
        return layout.band_rows(self.side, self.columns)

    @property
    def bands(self) -> int:
        return self.side // self.band_rows

    @property
    def band_tiles(self) -> int:
        return self.band_rows * self.columns // TILE**2

    def band(self, index: int) -> range:
        return range(index * self.band_rows, (index + 1) * self.band_rows)

    def drawn(self, number: int, name: str, rows: range, columns: int) -> Floats:
        inputs = layout.INPUTS[name]
        return widen(draw(bytes.fromhex(self.seed), number, inputs, rows, columns), inputs)


class Product(_Workload, frozen=True, kw_only=True, tag="product/1"):
    """A times B transposed, each of `side` rows and `depth` columns."""

    format: Format
    depth: Annotated[int, msgspec.Meta(ge=64, le=limits.BENCH_SIDE)]
    widened: bool = False
    """The repair of an fp8 product: the same numbers as bf16, whose sums are float32's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.widened and self.format != "e4m3":
            raise ValueError("only an fp8 product can be widened")

    @property
    def core_format(self) -> str:
        return "bf16" if self.widened else self.format

    @property
    def work(self) -> int:
        return 2 * self.side**2 * self.depth

    def factor(self, number: int, rows: range) -> Floats:
        return self.drawn(number, self.format, rows, self.depth)

    def block(self, rows: range, columns: range, design: Design | None) -> Floats:
        assert design
        threads = 1 if len(columns) == TILE else None
        return matmul(
            self.factor(0, rows), self.factor(1, columns).T, design, self.core_format, None, threads
        )


class Attention(_Workload, frozen=True, kw_only=True, tag="attention/1"):
    """One head of `side` tokens and `depth` channels, in bf16 and with no mask."""

    side: Annotated[int, msgspec.Meta(ge=32, le=8192)]
    depth: Annotated[int, msgspec.Meta(ge=32, le=256)]

    @property
    def columns(self) -> int:
        return self.depth

    @property
    def core_format(self) -> str:
        return "bf16"

    @property
    def work(self) -> int:
        return 4 * self.side**2 * self.depth

    @property
    def scores(self) -> Product:
        """The queries and keys are this product's factors."""
        return Product(seed=self.seed, side=self.side, format="bf16", depth=self.depth)

    def weights(self, rows: range, design: Design | None) -> Floats:
        return softmax(self.scores.block(rows, range(self.side), design))

    def values(self, channels: range) -> Floats:
        return self.drawn(2, "bf16", channels, self.side)

    def block(self, rows: range, columns: range, design: Design | None) -> Floats:
        assert design
        return matmul(self.weights(rows, design), self.values(columns).T, design, "bf16", threads=1)


class Atomics(_Workload, frozen=True, kw_only=True, tag="atomics/1"):
    """Adds float32 values, `depth` to a bin on average, into `side` squared bins, in any order."""

    side: Annotated[int, msgspec.Meta(ge=32, le=128)]
    depth: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    values: Literal["floats", "whole"]

    @property
    def is_exact(self) -> bool:
        return self.values == "whole"

    @property
    def work(self) -> int:
        return self.side**2 * self.depth

    def sums(self) -> tuple[NDArray[np.float64], Floats]:
        """The true sums, and those that float32 gives in the order drawn."""
        return _sums(self)

    def block(self, rows: range, columns: range, design: Design | None) -> Floats:
        return self.sums()[1][np.ix_(rows, columns)]


@functools.lru_cache(2)
def _sums(atomics: Atomics) -> tuple[NDArray[np.float64], Floats]:
    side = atomics.side
    exact, rounded = np.zeros(side * side), np.zeros(side * side, np.float32)
    for row in range(side):
        values, places = (
            atomics.drawn(number, name, range(row, row + 1), side * atomics.depth)[0]
            for number, name in enumerate((atomics.values, "words"))
        )
        bins = places.view(np.uint32) % len(exact)
        exact += np.bincount(bins, values, len(exact))
        np.add.at(rounded, bins, values)
    return exact.reshape(side, side), rounded.reshape(side, side)


class Copy(_Workload, frozen=True, kw_only=True, tag="copy/1"):
    """Moves random words within the card's memory, up to it from the host's, or down from it."""

    route: Literal["memory", "upload", "download"]

    @property
    def work(self) -> int:
        """Bytes. Within the card, each is both read and written."""
        return 4 * self.side**2 * (2 if self.route == "memory" else 1)

    def block(self, rows: range, columns: range, design: Design | None) -> Floats:
        return self.drawn(0, "words", rows, columns.stop)[:, columns.start :]


Workload = Product | Attention | Atomics | Copy
