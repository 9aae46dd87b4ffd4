"""The workloads as a card runs them. spec.py says what each must give."""

from __future__ import annotations

import contextlib
from array import array
from typing import Any

from . import layout
from .machine import Engine, Machine, Matrix


class Job:
    """`run` is the call that is timed. After it and `collect`, `out` holds the answer."""

    out: Matrix

    def __init__(self, machine: Machine, owned: contextlib.ExitStack, seed: str, design: list[int]) -> None:
        self.machine = machine
        self.one_chain = True
        self._owned = owned
        self._seed = bytes.fromhex(seed)
        self._design = design

    def run(self) -> None:
        raise NotImplementedError

    def collect(self) -> None:
        """Most runs leave their answer in `out` themselves."""

    def sketch(self, seed: bytes) -> bytes:
        """Each guard's figures, in float64."""
        return self._sketch(self.out, self._probes(seed, "right", self.out.columns), seed)

    def matrix(self, rows: int, columns: int, code_bytes: int = 4) -> Matrix:
        buffer = self._owned.enter_context(self.machine.alloc(rows * columns * code_bytes))
        return Matrix(buffer, rows, columns)

    def _drawn(self, number: int, name: str, rows: int, columns: int) -> Matrix:
        matrix = self.matrix(rows, columns, layout.INPUTS[name].code_bytes)
        self.machine.draw(matrix, self._seed, number, layout.INPUTS[name])
        return matrix

    def _engine(self, format: str, a: Matrix, b: Matrix, c: Matrix) -> Engine:
        engine = self._owned.enter_context(self.machine.product(format, self._design, a, b, c))
        self.one_chain &= engine.one_chain
        return engine

    def _probes(self, seed: bytes, side: str, length: int) -> Matrix:
        probes = self.matrix(length, layout.PROBES, 8)
        probes.buffer.write(layout.probes(seed, side, length))
        return probes

    def _project(self, matrix: Matrix, vectors: Matrix) -> Matrix:
        out = self.matrix(matrix.rows, vectors.columns, 8)
        self.machine.project(matrix, vectors, out)
        return out

    def _sketch(self, matrix: Matrix, right: Matrix, seed: bytes) -> bytes:
        """`(matrix . right)^T . left`, whose size does not grow with the matrix's."""
        narrow = self._project(matrix, right)
        return bytes(self._project(narrow.turned(), self._probes(seed, "left", matrix.rows)).buffer.read())


class Product(Job):
    def set_up(self, format: str, side: int, depth: int, widened: bool) -> None:
        a, b = (self._drawn(number, format, side, depth) for number in range(2))
        if widened:
            format, a, b = "bf16", self._widened(a), self._widened(b)
        self.out = self.matrix(side, side)
        self._product = self._engine(format, a, b, self.out)

    def run(self) -> None:
        self._product.run()

    def _widened(self, narrow: Matrix) -> Matrix:
        wide = self.matrix(narrow.rows, narrow.columns, 2)
        self.machine.e4m3_to_bf16(narrow.buffer, wide.buffer)
        return wide


class Attention(Job):
    """One head, in three steps whose results all stay in memory, where the guards can read them."""

    def set_up(self, side: int, depth: int) -> None:
        queries, keys = (self._drawn(number, "bf16", side, depth) for number in range(2))
        self._values = self._drawn(2, "bf16", depth, side)
        self._scores, self._weights = self.matrix(side, side), self.matrix(side, side, 2)
        self.out = self.matrix(side, depth)
        self._score = self._engine("bf16", queries, keys, self._scores)
        # The second engine is tested on real weights.
        self._score.run()
        self.machine.softmax(self._scores, self._weights)
        self._mix = self._engine("bf16", self._weights, self._values, self.out)

    def run(self) -> None:
        self._score.run()
        self.machine.softmax(self._scores, self._weights)
        self._mix.run()

    def sketch(self, seed: bytes) -> bytes:
        side, depth = self.out.rows, self.out.columns
        ones = self.matrix(side, 1, 8)
        ones.buffer.write(array("d", [1] * side).tobytes())
        sums = array("d", self._project(self._weights, ones).buffer.read())
        # Written so that a NaN is the worst.
        worst = max(sums, key=lambda total: (total != total, abs(total - 1)))
        right = self._probes(seed, "right", depth)
        return b"".join(
            (
                self._sketch(self._scores, self._probes(seed, "right", side), seed),
                self._sketch(self.out, right, seed),
                self._sketch(self._weights, self._project(self._values.turned(), right), seed),
                array("d", [worst]).tobytes(),
            )
        )


class Atomics(Job):
    def set_up(self, values: str, side: int, depth: int) -> None:
        self._values = self._drawn(0, values, side, side * depth)
        self._places = self._drawn(1, "words", side, side * depth)
        self._zeros, self.out = self.matrix(side, side), self.matrix(side, side)
        self._zeros.buffer.zero()

    def run(self) -> None:
        self.machine.copy(self._zeros.buffer, self.out.buffer)
        self.machine.scatter(self._values.buffer, self._places.buffer, self.out.buffer)


class Copy(Job):
    def set_up(self, route: str, side: int) -> None:
        self._route = route
        self._source, self.out = self._drawn(0, "words", side, side).buffer, self.matrix(side, side)
        if route != "memory":
            self._link = self._owned.enter_context(self.machine.link(self._source.size))
            self._link.clear()
        if route == "upload":
            self._link.download(self._source)

    def run(self) -> None:
        if self._route == "memory":
            self.machine.copy(self._source, self.out.buffer)
        elif self._route == "upload":
            self._link.upload(self.out.buffer)
        else:
            self._link.download(self._source)

    def collect(self) -> None:
        if self._route == "download":
            self._link.upload(self.out.buffer)
            self._link.clear()


JOBS: dict[str, Any] = {
    "product/1": Product,
    "attention/1": Attention,
    "atomics/1": Atomics,
    "copy/1": Copy,
}
