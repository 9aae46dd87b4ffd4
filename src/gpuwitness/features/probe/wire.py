"""Jobs as a worker is sent them, and outputs as it returns them."""

import math
import zlib
from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np

from gpuwitness.core import limits
from gpuwitness.features.probe.black_box import Declined, Floats, Job


class Answers(msgspec.Struct, frozen=True):
    """An item for each job. With it come the float32 outputs of those that were not declined."""

    declined: Annotated[tuple[Declined | None, ...], msgspec.Meta(max_length=limits.PROBE_JOBS)]


def request(jobs: Sequence[Job]) -> tuple[dict[str, object], bytes]:
    heads = [
        msgspec.structs.asdict(job.call) | dict(zip(("batch", "rows", "columns"), job.shape, strict=True))
        for job in jobs
    ]
    parts = (
        _codes(matrix[item], job.call.format)
        for job in jobs
        for item in range(job.shape[0])
        for matrix in (job.a, job.bt, job.bias)
        if matrix is not None
    )
    # Designed inputs are nearly all zeros.
    return {"jobs": heads}, zlib.compress(b"".join(parts), 1)


def output_bytes(jobs: Sequence[Job]) -> int:
    return sum(4 * math.prod(job.shape) for job in jobs)


def outputs(jobs: Sequence[Job], answers: Answers, body: bytes) -> list[Floats | Declined]:
    answered = [job for job, declined in zip(jobs, answers.declined, strict=False) if declined is None]
    if len(answers.declined) != len(jobs) or len(body) != output_bytes(answered):
        return [Declined("bad-frame", "The host's answer does not fit the question.")] * len(jobs)
    rest = np.frombuffer(body, "<f4")
    results: list[Floats | Declined] = []
    for job, declined in zip(jobs, answers.declined, strict=True):
        if declined is None:
            own, rest = np.split(rest, [math.prod(job.shape)])
        results.append(own.reshape(job.shape) if declined is None else declined)
    return results


def _codes(values: Floats, format: str) -> bytes:
    """The values are ones that the format holds."""
    if format == "tf32":
        return values.astype("<f4").tobytes()
    if format == "bf16":
        return (values.view(np.uint32) >> 16).astype("<u2").tobytes()
    if format == "fp16":
        return values.astype("<f2").tobytes()
    if format == "e5m2":
        return (values.astype(np.float16).view(np.uint16) >> 8).astype(np.uint8).tobytes()
    # fp16's exponent bias is 8 more than e4m3's, so after this scaling even subnormal fields line up.
    halves = (values / 256).astype(np.float16).view(np.uint16)
    return (halves >> 8 & 0x80 | halves >> 7 & 0x7F).astype(np.uint8).tobytes()
