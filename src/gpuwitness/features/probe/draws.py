"""Random inputs. They come from SHAKE-128, so that a seed gives the same ones under every NumPy."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from gpuwitness.arithmetic.designs import layout
from gpuwitness.arithmetic.profile_file import Call
from gpuwitness.features.probe.black_box import Floats, Job

TILE = 16
# Eleven binades, so that even products of fp8 inputs give every block bits to cut.
_SPREAD = (-5, 5)
_TF32_SPARE_BITS = 13


class Draws:
    def __init__(self, seed: bytes, call: Call) -> None:
        self._seed = seed + f" {call.engine} {call.format} {call.m} {call.n} {call.k}".encode()
        self._call = call
        self._fields = layout(call.format)
        self._count = 0

    def for_order(self) -> Job:
        """Two products. In the first every term meets its negative somewhere along K, so the exact sum
        is zero and an output is all rounding error: even its leading bits depend on the order."""
        (a, other_a), (bt, other_bt) = self._matrices(_SPREAD), self._matrices(_SPREAD, columns=True)
        half = self._call.k // 2
        a[:, half : 2 * half], bt[:, half : 2 * half], a[:, 2 * half :] = a[:, :half], -bt[:, :half], 0
        shuffled = np.argsort(self._words((self._call.k,)), kind="stable")
        a, bt = np.stack([a[:, shuffled], other_a]), np.stack([bt[:, shuffled], other_bt])
        if self._call.engine != "linear":
            return Job(self._call, a, bt)
        # Each bias is about as large as its product's sums.
        bias = [self._numbers(bt.shape[1:2], binades) for binades in ((-12, -6), (6, 12))]
        return Job(self._call, a, bt, np.stack(bias))

    def for_design(self) -> Job:
        """Products that are wide, tiny, subnormal, of one sign, and sparse."""
        least = self._fields.least_exponent
        wide = (max(least - 1, -40), min(1 - least, 40))
        # Around the floor, which lies among float32's subnormal numbers.
        tiny = (-74, -64) if least < -74 else (least - 1, least + 1)
        pairs = [(wide, wide), (tiny, tiny), ((least - 1, least), (0, 5)), ((0, 0), (0, 0)), (wide, wide)]
        a, bt = (np.stack([self._matrices(pair[side], side == 1)[0] for pair in pairs]) for side in (0, 1))
        a[3], bt[3] = np.abs(a[3]), np.abs(bt[3])
        a[4][self._words(a[4].shape) % 16 > 0] = 0
        return Job(self._call, a, bt)

    def _matrices(self, binades: tuple[int, int], columns: bool = False) -> Floats:
        return self._numbers((2, min(TILE, self._call.n if columns else self._call.m), self._call.k), binades)

    def _numbers(self, shape: tuple[int, ...], binades: tuple[int, int]) -> Floats:
        """Of any sign and mantissa. The binade under the format's least is that of its subnormal numbers."""
        words, least, bits = self._words(shape), self._fields.least_exponent, self._fields.mantissa_bits
        exponents = (words >> 24).astype(np.int32) % (binades[1] - binades[0] + 1) + binades[0]
        digits = words & 0x7FFFFF >> 23 - bits << 23 - bits
        if self._call.format == "tf32":
            # The library is given float32. Half are ties, where ways of rounding part.
            spare = words % (1 << _TF32_SPARE_BITS)
            digits |= np.where(spare % 2, spare, 1 << _TF32_SPARE_BITS - 1)
        sizes = (digits.astype(np.int32) + (exponents >= least) * np.int32(1 << 23)).astype(np.float32)
        sizes = np.ldexp(sizes, np.maximum(exponents, least) - 23)
        signed: Floats = np.where(words & 1 << 23, -sizes, sizes)
        return signed

    def _words(self, shape: tuple[int, ...]) -> NDArray[np.uint32]:
        self._count += 1
        stream = hashlib.shake_128(self._seed + f" {self._count}".encode()).digest(4 * math.prod(shape))
        return np.frombuffer(stream, "<u4").reshape(shape)
