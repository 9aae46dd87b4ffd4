"""A simulated card under the worker's own benchmark: each kernel in NumPy, on a modelled clock."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpuwitness.arithmetic import designs, matmul
from gpuwitness.core.refusal import Refusal
from gpuwitness.evidence import merkle
from gpuwitness.worker.shapes import TILE
from gpuwitness.workloads.bench import layout
from gpuwitness.workloads.bench import spec as bench
from gpuwitness.workloads.bench.feature import Bench
from gpuwitness.workloads.bench.machine import Digests, Engine, Link, Machine, Matrix
from gpuwitness.workloads.gemm.layout import Inputs
from gpuwitness.workloads.simulation import Answer, Card, Feature

# The link's is an H200's as measured. The others are round guesses, which only pace the modelled clock.
_LINK_GBS = 41
_ATOMIC_GOPS = 100
_WARM_UP_S = 60


class Buffer:
    def __init__(self, size: int) -> None:
        self.size = size
        self.data = np.full(size, 0x7B, np.uint8)

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        return self.data[offset:][:size].tobytes()

    def write(self, data: bytes, offset: int = 0) -> None:
        self.data[offset : offset + len(data)] = np.frombuffer(data, np.uint8)

    def zero(self) -> None:
        self.data[:] = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """NumPy frees it."""


def _codes(matrix: Matrix) -> NDArray[Any]:
    if matrix.transposed:
        return _codes(matrix.turned()).T
    codes: NDArray[Any] = matrix.buffer.data.view(f"u{matrix.code_bytes}")
    return codes.reshape(matrix.rows, matrix.columns)


def _values(matrix: Matrix) -> NDArray[Any]:
    if matrix.code_bytes == 2:
        return bench.widen(_codes(matrix), layout.INPUTS["bf16"])
    return _codes(matrix).view(f"f{matrix.code_bytes}")


class SimulatedMachine:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._now_s = 0.0

    def alloc(self, size: int) -> Buffer:
        return Buffer(size)

    def draw(self, out: Matrix, seed: bytes, number: int, inputs: Inputs) -> None:
        _codes(out)[:] = bench.draw(seed, number, inputs, range(out.rows), out.columns)

    @contextlib.contextmanager
    def product(self, format: str, design: list[int], a: Matrix, b: Matrix, c: Matrix) -> Iterator[Engine]:
        card = self._card
        if format not in designs.formats(card.profile):
            raise Refusal("no-engine", f"The card has no {format} products.")
        own = designs.design(card.profile, format)
        tflops = {"e4m3": card.fp8_tflops, "tf32": card.tflops / 2}.get(format, card.tflops)

        def run() -> None:
            left, right = (bench.widen(_codes(each), layout.INPUTS[format]) for each in (a, b))
            _values(c)[:] = matmul(left, right.T, own, format, threads=1)
            self._spend(2 * c.rows * c.columns * a.columns, 1000 * tflops)

        yield Engine(run, list(msgspec.structs.astuple(own)) == design)

    @contextlib.contextmanager
    def link(self, size: int) -> Iterator[Link]:
        host = Buffer(size)

        def move(source: Buffer, target: Buffer) -> None:
            target.data[:] = source.data
            self._spend(size, _LINK_GBS)

        yield Link(lambda target: move(host, target), lambda source: move(source, host), host.zero)

    @contextlib.contextmanager
    def digests(self, matrix: Matrix) -> Iterator[Digests]:
        rows, across = layout.band_rows(matrix.rows, matrix.columns), matrix.columns // TILE
        tiles = _codes(matrix).reshape(-1, TILE, across, TILE).swapaxes(1, 2)
        count = rows // TILE * across
        leaves: list[bytes] = []

        def bands() -> bytes:
            leaves[:] = [merkle.leaf_hash(tile.tobytes()) for line in tiles for tile in line]
            return b"".join(merkle.root(leaves[at : at + count]) for at in range(0, len(leaves), count))

        def path(leaf: int) -> bytes:
            return b"".join(merkle.prove_inclusion(leaves[leaf - leaf % count :][:count], leaf % count))

        yield Digests(bands, path)

    def copy(self, source: Buffer, target: Buffer) -> None:
        target.data[:] = source.data
        self._spend(2 * source.size, self._card.bandwidth_gbs)

    def e4m3_to_bf16(self, source: Buffer, target: Buffer) -> None:
        target.data.view(np.uint16)[:] = bench.widen(source.data, layout.INPUTS["e4m3"]).view(np.uint32) >> 16

    def scatter(self, values: Buffer, places: Buffer, sums: Buffer) -> None:
        order = np.random.default_rng().permutation(values.size // 4)
        bins = places.data.view(np.uint32)[order] % (sums.size // 4)
        np.add.at(sums.data.view(np.float32), bins, values.data.view(np.float32)[order])
        self._spend(len(order), _ATOMIC_GOPS)

    def softmax(self, scores: Matrix, weights: Matrix) -> None:
        _codes(weights)[:] = bench.softmax(_values(scores)).view(np.uint32) >> 16
        self._spend(scores.buffer.size + weights.buffer.size, self._card.bandwidth_gbs)

    def project(self, matrix: Matrix, vectors: Matrix, out: Matrix) -> None:
        with np.errstate(all="ignore"):
            _values(out)[:] = _values(matrix).astype(np.float64) @ _values(vectors)

    def compare(self, first: Buffer, later: Buffer, run: int, tally: Buffer) -> None:
        old, new = first.data.view(np.uint32), later.data.view(np.uint32)
        places = np.flatnonzero(old != new)
        count, largest = layout.TALLY.unpack_from(tally.read(0, layout.TALLY.size))
        slots = tally.data[layout.TALLY.size :].view(np.uint32).reshape(-1, 4)[count:][: len(places)]
        slots[:] = np.stack([np.full_like(places, run), places, old[places], new[places]], 1)[: len(slots)]
        with np.errstate(all="ignore"):
            gaps = abs(old[places].view(np.float32) - new[places].view(np.float32))
        tally.write(layout.TALLY.pack(count + len(places), gaps.max(initial=largest)))
        new[:] = ~old

    def finish(self) -> float:
        return self._now_s

    def status(self) -> dict[str, Any]:
        heat = 1 - math.exp(-self._now_s / _WARM_UP_S)
        return {
            "sm_clock_mhz": round((1980 - 280 * heat) * self._card.speed),
            "temperature_c": round(35 + 40 * heat),
            "power_w": self._card.power_limit_w,
        }

    def _spend(self, work: int, billions_a_second: float) -> None:
        self._now_s += work * bench.SIMULATED_SCALE / (1e9 * billions_a_second * self._card.speed)


class _Modelled:
    """Tells the session how long each request would have taken."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._bench = Bench(machine)

    def __getattr__(self, step: str) -> Callable[..., Answer]:
        def call(**arguments: Any) -> Answer:
            started_s = self._machine.finish()
            value, body = getattr(self._bench, step)(**arguments)
            return value | {"modelled_s": self._machine.finish() - started_s}, body

        return call


def feature(fault: Callable[[Machine], Any] = lambda machine: machine) -> Feature:
    return lambda card: _Modelled(fault(SimulatedMachine(card)))


FEATURE = feature()
