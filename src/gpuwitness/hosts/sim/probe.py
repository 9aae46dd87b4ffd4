"""A simulated card's answers to a probe. Its library is made up, after what real ones were seen to do."""

from typing import Any

import numpy as np

from gpuwitness.arithmetic import designs, matmul_codes
from gpuwitness.core.refusal import Refusal
from gpuwitness.worker import probe
from gpuwitness.workloads.simulation import Answer, Card


class Probe:
    def __init__(self, card: Card) -> None:
        self._card = card

    def multiply(self, jobs: list[dict[str, Any]], body: bytes) -> Answer:
        return probe.answer(jobs, body, lambda job, batch: b"".join(self._one(job, each) for each in batch))

    def _one(self, job: probe.Job, operands: probe.Operands) -> bytes:
        if job.format == "e5m2" or job.format not in designs.formats(self._card.profile):
            raise Refusal("no-engine", "The library has no such product on this card.")
        code = "f4" if job.format == "tf32" else f"u{probe.CODE_BYTES[job.format]}"
        a, bt = (np.frombuffer(codes, code).reshape(-1, job.k) for codes in (operands.a, operands.bt))
        if job.engine == "convolution":
            a, bt = (each.reshape(len(each), -1, 32, 9).mT.reshape(-1, job.k) for each in (a, bt))
        length = _slice_length(job)
        total = np.zeros((job.rows, job.columns), np.float32)
        for k in range(0, job.k, length):
            total += matmul_codes(a[:, k : k + length], bt[:, k : k + length], self._card.profile, job.format)
        if job.engine != "linear":
            return total.tobytes()
        total += (np.frombuffer(operands.bias, np.uint16).astype(np.uint32) << 16).view(np.float32)
        bits = total.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).tobytes()


def _slice_length(job: probe.Job) -> int:
    if job.engine != "library":
        return job.k
    if job.format == "e4m3":
        return 128
    # Too few outputs to fill the card are split three ways.
    return job.k if job.m * job.n > 1 << 20 else -(-job.k // (3 * 64)) * 64
