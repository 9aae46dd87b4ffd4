"""Tensor-core matrix products through cuBLASLt."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from ctypes import byref, c_float, c_int, c_int8, c_int32, c_uint32, c_uint64, c_void_p, sizeof
from typing import Any

from ..core.refusal import Refusal
from . import abi, libraries
from .driver import Device, Stream
from .timing import launch_s

Algorithm = abi.cublasLtMatmulAlgo_t

_MOST_ALGORITHMS = 8
# What NVIDIA recommends for Hopper, whose fastest kernels need a workspace even with K unsplit.
_WORKSPACE_BYTES = 32 << 20
_ONE, _ZERO = c_float(1), c_float(0)
# The inputs' type, and the compute type.
_FORMATS = {
    "bf16": (abi.CUDA_R_16BF, abi.CUBLAS_COMPUTE_32F),
    "fp16": (abi.CUDA_R_16F, abi.CUBLAS_COMPUTE_32F),
    "tf32": (abi.CUDA_R_32F, abi.CUBLAS_COMPUTE_32F_FAST_TF32),
    "e4m3": (abi.CUDA_R_8F_E4M3, abi.CUBLAS_COMPUTE_32F),
}


class Product:
    """C[m, n] = A[m, k] . B[n, k]^T, all row-major, with float32 sums and C.

    cuBLASLt is column-major, so it is asked for C^T = B . A^T: our B is its first operand,
    transposed, and our A its second. That is the TN form, the only one that fp8 has on Hopper.
    The workspace is shared by all runs, so they must not overlap. Without `one_chain` the library
    adds as it does by default: it may split K, and it moves fp8's partial sums to float32.
    """

    def __init__(self, device: Device, format: str, m: int, n: int, k: int, one_chain: bool = True) -> None:
        if format not in _FORMATS:
            raise ValueError(f"cuBLASLt products take {', '.join(_FORMATS)}, not {format}.")
        input_type, compute_type = _FORMATS[format]
        # CUDA 13 dropped every card before Turing.
        major = device.cuda.major() if device.capability >= (7, 5) else 12
        self._library = _open(major, device.cuda.chosen)
        self._device = device
        device.bind()
        with contextlib.ExitStack() as self._owned:
            self._handle = self._create("cublasLt")
            self._operation = self._create("cublasLtMatmulDesc", compute_type, abi.CUDA_R_32F)
            self._describe(abi.CUBLASLT_MATMUL_DESC_TRANSA, c_int32(abi.CUBLAS_OP_T))
            if format == "e4m3" and one_chain:
                # Otherwise partial sums move to float32 every so often, and the sum is not one chain.
                self._describe(abi.CUBLASLT_MATMUL_DESC_FAST_ACCUM, c_int8(1))
            self._b = self._create("cublasLtMatrixLayout", input_type, k, n, k)
            self._a = self._create("cublasLtMatrixLayout", input_type, k, m, k)
            self._c = self._create("cublasLtMatrixLayout", abi.CUDA_R_32F, n, m, n)
            self._preference = self._create("cublasLtMatmulPreference")
            self._prefer(abi.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, c_uint64(_WORKSPACE_BYTES))
            if one_chain:
                schemes = c_uint32(abi.CUBLASLT_REDUCTION_SCHEME_NONE)
                self._prefer(abi.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, schemes)
            self._workspace = self._owned.enter_context(device.alloc(_WORKSPACE_BYTES))
            self._owned = self._owned.pop_all()

    def algorithms(self) -> list[Algorithm]:
        """Candidates, likely fastest first; none if the card lacks the format."""
        self._bind()
        results, count = (abi.cublasLtMatmulHeuristicResult_t * _MOST_ALGORITHMS)(), c_int()
        status = self._library.cublasLtMatmulAlgoGetHeuristic(
            self._handle,
            self._operation,
            *(self._b, self._a, self._c, self._c),
            self._preference,
            len(results),
            results,
            byref(count),
        )
        if status in (abi.CUBLAS_STATUS_NOT_SUPPORTED, abi.CUBLAS_STATUS_ARCH_MISMATCH):
            return []
        _check(status, "cublasLtMatmulAlgoGetHeuristic")
        return [result.algo for result in results[: count.value] if result.state == 0]

    def ranked(self, a_address: int, b_address: int, c_address: int, trial_s: float = 0) -> list[Algorithm]:
        """The candidates that do start on these operands, fastest first. The caller tests how they add."""
        candidates = self.algorithms()
        if not candidates:
            # A kernel that the library would allow to split K need not do so.
            schemes = c_uint32(abi.CUBLASLT_REDUCTION_SCHEME_MASK)
            self._prefer(abi.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, schemes)
            candidates = self.algorithms()
        timed, refusal = [], None
        for algorithm in candidates:
            launch = functools.partial(self.run, algorithm, a_address, b_address, c_address)
            try:
                timed.append((launch_s(self._device, launch, trial_s), algorithm))
            except Refusal as error:
                refusal = error
        if refusal and not timed:
            raise refusal
        return [algorithm for _, algorithm in sorted(timed, key=lambda each: each[0])]

    def run(
        self,
        algorithm: Algorithm,
        a_address: int,
        b_address: int,
        c_address: int,
        stream: Stream | None = None,
    ) -> None:
        """Queues the product. The algorithms were chosen for addresses that are multiples of 256."""
        self._bind()
        self._call(
            "cublasLtMatmul",
            *(self._handle, self._operation),
            *(byref(_ONE), b_address, self._b, a_address, self._a),
            *(byref(_ZERO), c_address, self._c, c_address, self._c),
            byref(algorithm),
            *(self._workspace.address, self._workspace.size),
            stream.handle if stream else None,
        )

    def close(self) -> None:
        """Waits for queued products, then frees the workspace and every handle."""
        self._owned.close()

    def __enter__(self) -> Product:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _bind(self) -> None:
        if not self._workspace.address:
            raise ValueError("The product has been closed.")
        self._device.bind()

    def _create(self, kind: str, *arguments: int) -> c_void_p:
        handle = c_void_p()
        self._call(f"{kind}Create", byref(handle), *arguments)
        self._owned.callback(getattr(self._library, f"{kind}Destroy"), handle)
        return handle

    def _describe(self, attribute: int, value: Any) -> None:
        self._call("cublasLtMatmulDescSetAttribute", self._operation, attribute, byref(value), sizeof(value))

    def _prefer(self, attribute: int, value: Any) -> None:
        name = "cublasLtMatmulPreferenceSetAttribute"
        self._call(name, self._preference, attribute, byref(value), sizeof(value))

    def _call(self, name: str, *arguments: object) -> None:
        _check(getattr(self._library, name)(*arguments), name)


def _check(status: int, name: str) -> None:
    if status:
        code = "out-of-memory" if status == abi.CUBLAS_STATUS_ALLOC_FAILED else "cuda-error"
        raise Refusal(code, f"{name} failed with cuBLAS status {status}.")


@functools.cache
def _open(newest_major: int, chosen: tuple[str, ...]) -> ctypes.CDLL:
    for path in libraries.toolkit_paths("libcublasLt", newest_major, chosen):
        library = libraries.load(path, abi.CUBLASLT)
        if library:
            return library
    remedy = libraries.remedy("cublas", newest_major, chosen)
    raise Refusal("no-cublas", f"The host has no cuBLASLt that suits its driver and card: {remedy}.")
