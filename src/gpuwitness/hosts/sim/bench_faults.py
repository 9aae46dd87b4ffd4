"""Faults that wrap any machine, so that a simulated card and a real one can be given the same."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuwitness.workloads.bench import layout
from gpuwitness.workloads.bench import spec as bench
from gpuwitness.workloads.bench.machine import Buffer, Engine, Machine, Matrix
from gpuwitness.workloads.gemm.layout import Inputs


def _change(buffer: Buffer, first: int, count: int, kind: str, how: Callable[[NDArray[Any]], Any]) -> None:
    size = np.dtype(kind).itemsize
    values = np.frombuffer(buffer.read(first * size, count * size), kind)
    buffer.write(np.asarray(how(values)).astype(kind).tobytes(), first * size)


class Faulty:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def __getattr__(self, name: str) -> Any:
        return getattr(self.machine, name)


class _BadProducts(Faulty):
    @contextlib.contextmanager
    def product(self, format: str, design: list[int], a: Matrix, b: Matrix, c: Matrix) -> Iterator[Engine]:
        with self.machine.product(format, design, a, b, c) as engine:

            def run() -> None:
                engine.run()
                self.spoil(c)

            yield Engine(run, engine.one_chain)

    def spoil(self, c: Matrix) -> None:
        raise NotImplementedError


class FlipsBits(_BadProducts):
    """Flips any one bit of one output in `every`, starting with the first."""

    def __init__(self, machine: Machine, every: int = 7, chance: random.Random | None = None) -> None:
        super().__init__(machine)
        self.every, self.runs = every, 0
        self.flipped: list[tuple[int, int, int]] = []
        """Each one's row, column and bit, which the checker never sees."""
        self._chance = chance or random.Random()

    def spoil(self, c: Matrix) -> None:
        if self.runs % self.every == 0:
            place, bit = divmod(self._chance.randrange(c.rows * c.columns * 32), 32)
            _change(c.buffer, place, 1, "u4", lambda word: word ^ 1 << bit)
            self.flipped.append((*divmod(place, c.columns), bit))
        self.runs += 1


class WrongLastBit(_BadProducts):
    """Gets the same bit wrong every time, so that its outputs all agree."""

    def spoil(self, c: Matrix) -> None:
        _change(c.buffer, 21 * c.columns + 13, 1, "u4", lambda word: word ^ 1)


class HidesInNullSpace(_BadProducts):
    """Adds an error half as large as the whole output, which probes drawn from the inputs' seed miss."""

    def draw(self, out: Matrix, seed: bytes, number: int, inputs: Inputs) -> None:
        self._seed = seed
        self._error: NDArray[np.float64] | None = None
        self.machine.draw(out, seed, number, inputs)

    def spoil(self, c: Matrix) -> None:
        # One column more than there are probes leaves a null space, and touches few tiles.
        width = layout.PROBES + 1
        if c.columns < width or c.rows != c.columns:
            return
        if self._error is None:
            probes = np.frombuffer(layout.probes(self._seed, "right", width)).reshape(width, -1)
            row = np.frombuffer(c.buffer.read(0, 4 * c.columns), np.float32).astype(np.float64)
            self._error = np.linalg.svd(probes)[0][:, -1] * 0.5 * np.linalg.norm(row) * c.rows**0.5
        _change(c.buffer, 0, width, "f4", lambda values: values + self._error)


class HeavyRow(Faulty):
    """Always makes one row of attention's weights 2% too heavy."""

    def softmax(self, scores: Matrix, weights: Matrix) -> None:
        def heavier(codes: NDArray[Any]) -> NDArray[Any]:
            values = bench.widen(codes, layout.INPUTS["bf16"])
            return bench.to_bf16(values * np.float32(1.02)).view(np.uint32) >> 16

        self.machine.softmax(scores, weights)
        _change(weights.buffer, 5 * weights.columns, weights.columns, "u2", heavier)


class MisplacesAnAdd(Faulty):
    """Always moves 8 from one bin to the next, which leaves the plain total as it was."""

    def scatter(self, values: Buffer, places: Buffer, sums: Buffer) -> None:
        self.machine.scatter(values, places, sums)
        _change(sums, 100, 2, "f4", lambda pair: pair + np.array([-8, 8]))
