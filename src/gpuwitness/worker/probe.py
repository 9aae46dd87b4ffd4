"""Multiplies the verifier's own matrices, as a few rows of a library's product whose other rows are zero."""

from __future__ import annotations

import contextlib
import io
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.refusal import Refusal
from ..cuda.cublaslt import Product
from ..cuda.driver import Device

CODE_BYTES = {"bf16": 2, "fp16": 2, "tf32": 4, "e4m3": 1, "e5m2": 1}


class Job(NamedTuple):
    engine: str
    format: str
    m: int
    n: int
    k: int
    batch: int
    rows: int
    columns: int


class Operands(NamedTuple):
    """The codes of one product of a batch: rows of A, rows of B transposed, and `linear`'s bias."""

    a: bytes
    bt: bytes
    bias: bytes


def answer(
    jobs: list[dict[str, Any]], body: bytes, multiply: Callable[[Job, list[Operands]], bytes]
) -> tuple[dict[str, Any], bytes]:
    """One job's refusal does not cost the others their outputs."""
    take = io.BytesIO(zlib.decompress(body)).read
    declined: list[dict[str, str] | None] = []
    outputs = []
    for job in (Job(**each) for each in jobs):
        counts = job.rows * job.k, job.columns * job.k, job.columns * (job.engine == "linear")
        batch = [
            Operands(*(take(each * CODE_BYTES[job.format]) for each in counts)) for _ in range(job.batch)
        ]
        try:
            outputs.append(multiply(job, batch))
            declined.append(None)
        except Refusal as refusal:
            declined.append({"code": refusal.code, "message": refusal.message})
    return {"declined": declined}, b"".join(outputs)


def spread(count: int, whole: int) -> list[int]:
    """Places from the first to the last, since a library may treat its last tiles apart."""
    return [place * (whole - 1) // max(count - 1, 1) for place in range(count)]


class Probe:
    def __init__(self, device: Device) -> None:
        self._device = device

    def multiply(self, jobs: list[dict[str, Any]], body: bytes) -> tuple[dict[str, Any], bytes]:
        return answer(jobs, body, self._multiply)

    def _multiply(self, job: Job, batch: list[Operands]) -> bytes:
        if job.engine in ("chain", "library"):
            return self._in_cublaslt(job, batch)
        try:
            from . import probe_torch
        except (ImportError, OSError) as error:
            raise Refusal("no-torch", f"The host's Python cannot load PyTorch ({error}).") from None
        return probe_torch.on_card(job, batch, self._device.index)

    def _in_cublaslt(self, job: Job, batch: list[Operands]) -> bytes:
        if job.format == "e5m2":
            raise Refusal("no-engine", "cuBLASLt has no product of two e5m2 matrices.")
        device, row_bytes = self._device, job.k * CODE_BYTES[job.format]
        rows, columns = spread(job.rows, job.m), spread(job.columns, job.n)
        with contextlib.ExitStack() as owned:
            own = owned.enter_context
            product = own(Product(device, job.format, job.m, job.n, job.k, one_chain=job.engine == "chain"))
            algorithms = product.algorithms()
            if not algorithms:
                raise Refusal("no-engine", "cuBLASLt has no such product on this card.")
            a, b = (own(device.alloc(count * row_bytes)) for count in (job.m, job.n))
            c = own(device.alloc(4 * job.m * job.n))
            a.zero()
            b.zero()
            outputs: list[bytes] = []
            for operands in batch:
                for buffer, codes, places in ((a, operands.a, rows), (b, operands.bt, columns)):
                    for line, place in enumerate(places):
                        buffer.write(codes[line * row_bytes : (line + 1) * row_bytes], place * row_bytes)
                product.run(algorithms[0], a.address, b.address, c.address)
                for row in rows:
                    sums = c.read(4 * row * job.n, 4 * job.n)
                    outputs += (sums[4 * column : 4 * column + 4] for column in columns)
            return b"".join(outputs)
