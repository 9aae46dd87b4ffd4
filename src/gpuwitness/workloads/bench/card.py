"""The benchmark's steps on a real card."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import time
from collections.abc import Iterator
from ctypes import c_int32, c_uint32, c_void_p
from typing import Any

from ...core.refusal import Refusal
from ...cuda import nvml
from ...cuda.cublaslt import Algorithm, Product
from ...cuda.driver import Buffer, Device
from ...worker.shapes import TILE
from ...worker.tree import HASH_BYTES, Tree
from ..gemm.layout import Inputs
from . import layout
from .feature import Bench
from .machine import Digests, Engine, Link, Matrix

_THREADS = 256
_CHACHA_BYTES = 64
# Timed over a few calls, a small product's engines came out in a different order each time.
_TRIAL_S = 0.005


class CudaMachine:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._module = device.load("bench.cu")
        self._draw_rows = device.load("gemm.cu").kernel("draw_rows")

    def alloc(self, size: int) -> Buffer:
        return self._device.alloc(size)

    def draw(self, out: Matrix, seed: bytes, number: int, inputs: Inputs) -> None:
        count = out.buffer.size // _CHACHA_BYTES
        self._draw_rows(
            -(-count // _THREADS),
            _THREADS,
            *((c_uint32 * 8).from_buffer_copy(seed), c_uint32(number), c_uint32(0), c_void_p()),
            *map(c_uint32, (count // out.rows, count, inputs.mask, inputs.offset)),
            out.buffer,
        )

    @contextlib.contextmanager
    def product(self, format: str, design: list[int], a: Matrix, b: Matrix, c: Matrix) -> Iterator[Engine]:
        with Product(self._device, format, a.rows, b.rows, a.columns) as product:

            def run(algorithm: Algorithm) -> None:
                product.run(algorithm, a.buffer.address, b.buffer.address, c.buffer.address)

            def is_one_chain(algorithm: Algorithm) -> bool:
                run(algorithm)
                return self._count_unchained(layout.INPUTS[format], design, a, b, c) == 0

            candidates = product.ranked(a.buffer.address, b.buffer.address, c.buffer.address, _TRIAL_S)
            if not candidates:
                raise Refusal("no-engine", f"The host's cuBLASLt has no {format} product for this card.")
            chained = next(filter(is_one_chain, candidates), None)
            chosen = candidates[0] if chained is None else chained
            yield Engine(functools.partial(run, chosen), chained is not None)

    @contextlib.contextmanager
    def link(self, size: int) -> Iterator[Link]:
        # Pageable memory would time the driver's staging copy, and not the link.
        cuda = self._device.cuda
        with self._device.pinned(size) as host:

            def clear() -> None:
                self._device.synchronize()
                ctypes.memset(host, 0, size)

            yield Link(
                lambda target: cuda.call("cuMemcpyHtoD_v2", target.address, host, size),
                lambda source: cuda.call("cuMemcpyDtoH_v2", host, source.address, size),
                clear,
            )

    @contextlib.contextmanager
    def digests(self, matrix: Matrix) -> Iterator[Digests]:
        tiles = matrix.rows * matrix.columns // TILE**2
        count = matrix.rows // layout.band_rows(matrix.rows, matrix.columns)
        height = -(-((tiles // count).bit_length() - 1) // 4)
        with Tree(self._device, tiles, height) as tree, self.alloc(count * HASH_BYTES) as roots:

            def bands() -> bytes:
                tree.hash_leaves(matrix.buffer.address, 4 * matrix.columns, 1)
                tree.fold(roots.address)
                return roots.read()

            yield Digests(bands, tree.path)

    def copy(self, source: Buffer, target: Buffer) -> None:
        self._launch("copy_words", source.size // 16, source, target)

    def e4m3_to_bf16(self, source: Buffer, target: Buffer) -> None:
        self._launch("e4m3_to_bf16", source.size, source, target)

    def scatter(self, values: Buffer, places: Buffer, sums: Buffer) -> None:
        self._launch("scatter", values.size // 4, values, places, sums.size // 4, sums)

    def softmax(self, scores: Matrix, weights: Matrix) -> None:
        self._launch("softmax", 32 * scores.rows, scores.buffer, scores.columns, weights.buffer)

    def project(self, matrix: Matrix, vectors: Matrix, out: Matrix) -> None:
        steps = (1, matrix.rows) if matrix.transposed else (matrix.columns, 1)
        self._launch(
            "project",
            out.rows * out.columns,
            *(matrix.buffer, matrix.code_bytes, *steps, matrix.columns),
            *(vectors.buffer, vectors.columns, out.buffer),
        )

    def compare(self, first: Buffer, later: Buffer, run: int, tally: Buffer) -> None:
        room = (tally.size - layout.TALLY.size) // layout.DIFFERENCE.size
        self._launch("compare", first.size // 16, first, later, run, room, tally)

    def finish(self) -> float:
        self._device.synchronize()
        return time.perf_counter()

    def status(self) -> dict[str, Any]:
        return nvml.status(self._device.uuid)

    def _count_unchained(self, inputs: Inputs, design: list[int], a: Matrix, b: Matrix, c: Matrix) -> int:
        with self.alloc(4) as wrong:
            wrong.zero()
            self._launch(
                "count_unchained",
                c.rows * c.columns // 32**2,
                *(a.buffer, b.buffer, c.buffer, c.columns, a.columns),
                *(inputs.exponent_bits, inputs.mantissa_bits, (c_int32 * 4)(*design), wrong),
            )
            return int.from_bytes(wrong.read(), "little")

    def _launch(self, name: str, threads: int, *arguments: object) -> None:
        """Each kernel takes its number of threads first."""
        values = (c_uint32(each) if isinstance(each, int) else each for each in (threads, *arguments))
        self._module.kernel(name)(-(-threads // _THREADS), _THREADS, *values)


def bench_on(device: Device) -> Bench:
    return Bench(CudaMachine(device))


FEATURE = bench_on
