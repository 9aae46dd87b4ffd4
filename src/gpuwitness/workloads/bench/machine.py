"""What the benchmark needs of a card, real or simulated."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from ..gemm.layout import Inputs

Buffer = Any
"""Memory on the card, with the methods of `driver.Buffer`."""


class Matrix(NamedTuple):
    """Row-major, unless `transposed`."""

    buffer: Buffer
    rows: int
    columns: int
    transposed: bool = False

    @property
    def code_bytes(self) -> int:
        return int(self.buffer.size) // (self.rows * self.columns)

    def turned(self) -> Matrix:
        return Matrix(self.buffer, self.columns, self.rows, not self.transposed)


class Engine(NamedTuple):
    run: Callable[[], None]
    one_chain: bool
    """Whether it was seen to add as the design says."""


class Link(NamedTuple):
    """To and from page-locked memory on the host."""

    upload: Callable[[Buffer], None]
    download: Callable[[Buffer], None]
    clear: Callable[[], None]


class Digests(NamedTuple):
    bands: Callable[[], bytes]
    """Hashes the matrix as it stands, and gives the root of each band."""
    path: Callable[[int], bytes]
    """From a tile up to its band's root."""


class Machine(Protocol):
    """Work is queued, and done in order. bench.cu says what each step computes."""

    def alloc(self, size: int) -> Buffer: ...

    def draw(self, out: Matrix, seed: bytes, number: int, inputs: Inputs) -> None: ...

    def product(
        self, format: str, design: list[int], a: Matrix, b: Matrix, c: Matrix
    ) -> AbstractContextManager[Engine]:
        """`c = a . b^T` by the library's fastest engine that adds in one chain, or else by its fastest."""

    def link(self, size: int) -> AbstractContextManager[Link]: ...

    def digests(self, matrix: Matrix) -> AbstractContextManager[Digests]: ...

    def copy(self, source: Buffer, target: Buffer) -> None: ...

    def e4m3_to_bf16(self, source: Buffer, target: Buffer) -> None: ...

    def scatter(self, values: Buffer, places: Buffer, sums: Buffer) -> None: ...

    def softmax(self, scores: Matrix, weights: Matrix) -> None: ...

    def project(self, matrix: Matrix, vectors: Matrix, out: Matrix) -> None: ...

    def compare(self, first: Buffer, later: Buffer, run: int, tally: Buffer) -> None: ...

    def finish(self) -> float:
        """Waits for all queued work, and reads the host's clock, in seconds."""

    def status(self) -> dict[str, Any]:
        """As `nvml.status`. It does not wait for queued work."""
