"""Which of cuBLASLt's kernels to try for a training product."""

import functools

import torch

from gpuwitness.core.errors import WitnessError
from gpuwitness.core.refusal import Refusal
from gpuwitness.cuda.cublaslt import WORKSPACE_BYTES, Algorithm, Declined, Layout, Library, Operation
from gpuwitness.runtime.backends.machine import Array, Stock

_FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "tf32"}
_MOST_KERNELS = 16
_ALIGNMENT_BYTES = 16


def kernels(library: Library, a: Array, bt: Array, biased: bool, out: Array) -> list[Stock]:
    """Those that claim not to split K; none if the library declines the product."""
    left, right, result = (Layout(_FORMATS[x.dtype], x.shape, x.stride()) for x in (a, bt, out))
    try:
        operation = Operation(library, left, right, result, biased)
    except Declined:
        return []
    # Some split K whatever is asked. With no workspace, others come up in their place.
    different = {
        bytes(algorithm): algorithm
        for room in (WORKSPACE_BYTES, 0)
        for algorithm in operation.algorithms(_MOST_KERNELS, workspace_bytes=room, alignment=_ALIGNMENT_BYTES)
    }
    return [functools.partial(_run, operation, algorithm) for algorithm in different.values()]


def _run(operation: Operation, algorithm: Algorithm, a: int, bt: int, bias: int, out: int) -> None:
    try:
        operation.run(algorithm, a, bt, bias, out)
    except Refusal as refusal:
        raise WitnessError(refusal.code, refusal.message) from None
