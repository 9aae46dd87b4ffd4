"""cuBLASLt's kernels for a training product: either operand transposed, batched, with a bias."""

import contextlib
import functools
from ctypes import byref, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p, sizeof
from typing import Any

import torch

from gpuwitness.core.errors import WitnessError
from gpuwitness.cuda import abi, cublaslt
from gpuwitness.cuda.driver import Device
from gpuwitness.runtime.backends.machine import Array, Stock

# From cublas_api.h and cublasLt.h; a test holds them to those.
CUBLAS_STATUS_INVALID_VALUE = 7
CUBLASLT_MATMUL_DESC_TRANSB = 4
CUBLASLT_MATMUL_DESC_EPILOGUE = 7
CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8
CUBLASLT_EPILOGUE_BIAS = 4
CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5
CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6

_TYPES = {torch.bfloat16: abi.CUDA_R_16BF, torch.float16: abi.CUDA_R_16F, torch.float32: abi.CUDA_R_32F}
_DECLINES = (abi.CUBLAS_STATUS_NOT_SUPPORTED, abi.CUBLAS_STATUS_ARCH_MISMATCH, CUBLAS_STATUS_INVALID_VALUE)
_MOST_KERNELS = 16
_WORKSPACE_BYTES = 32 << 20
_ONE, _ZERO = c_float(1), c_float(0)


class _Declined(Exception):
    pass


class Cublas:
    """The library is column-major, so it is asked for the transpose: bt is its first operand."""

    def __init__(self, device: Device) -> None:
        self._library: Any = cublaslt._open(device.cuda.major(), device.cuda.chosen)
        self._owned = contextlib.ExitStack()
        self.close = self._owned.close
        self._handle = self._create("cublasLt")
        self._workspace = self._owned.enter_context(device.alloc(_WORKSPACE_BYTES)).address
        self._preference = self._create("cublasLtMatmulPreference")

    def kernels(self, a: Array, bt: Array, format: str, biased: bool, out: Array) -> list[Stock]:
        """Those that claim not to split K; none if the library declines the product."""
        try:
            operation, layouts = self._operation(a, bt, format, biased), [*map(self._layout, (bt, a, out))]
            # Some split K whatever is asked. With no workspace, others come up in their place.
            found = [
                each for room in (_WORKSPACE_BYTES, 0) for each in self._offered(operation, layouts, room)
            ]
        except _Declined:
            return []
        different = {bytes(algorithm): algorithm for algorithm in found}.values()
        return [functools.partial(self._run, operation, layouts, algorithm) for algorithm in different]

    def _offered(self, operation: c_void_p, layouts: Any, workspace_bytes: int) -> list[Any]:
        results, count = (abi.cublasLtMatmulHeuristicResult_t * _MOST_KERNELS)(), c_int()
        self._prefer(workspace_bytes)
        arguments = self._handle, operation, *layouts, layouts[2], self._preference, len(results), results
        with contextlib.suppress(_Declined):
            self._call("cublasLtMatmulAlgoGetHeuristic", *arguments, byref(count))
        return [result.algo for result in results[: count.value] if result.state == 0]

    def _run(
        self, operation: c_void_p, layouts: Any, algorithm: Any, a: int, bt: int, bias: int, out: int
    ) -> None:
        if bias:
            self._set("cublasLtMatmulDesc", operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(bias))
        status = self._library.cublasLtMatmul(
            *(self._handle, operation, byref(_ONE), bt, layouts[0], a, layouts[1]),
            *(byref(_ZERO), out, layouts[2], out, layouts[2]),
            *(byref(algorithm), self._workspace, _WORKSPACE_BYTES, None),
        )
        if status:
            raise WitnessError("cuda-error", f"cublasLtMatmul failed with cuBLAS status {status}.")

    def _operation(self, a: Array, bt: Array, format: str, biased: bool) -> c_void_p:
        compute = abi.CUBLAS_COMPUTE_32F_FAST_TF32 if format == "tf32" else abi.CUBLAS_COMPUTE_32F
        operation = self._create("cublasLtMatmulDesc", compute, abi.CUDA_R_32F)
        describe = functools.partial(self._set, "cublasLtMatmulDesc", operation)
        if bt.stride()[2] == 1:
            describe(abi.CUBLASLT_MATMUL_DESC_TRANSA, c_int32(abi.CUBLAS_OP_T))
        if a.stride()[2] != 1:
            describe(CUBLASLT_MATMUL_DESC_TRANSB, c_int32(abi.CUBLAS_OP_T))
        if biased:
            describe(CUBLASLT_MATMUL_DESC_EPILOGUE, c_uint32(CUBLASLT_EPILOGUE_BIAS))
            # The heuristic reads the pointer's alignment, so it is shown the least that a bias will have.
            describe(CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(self._workspace + 16))
        return operation

    def _layout(self, x: Array) -> c_void_p:
        (batch, rows, columns), (between, down, along) = x.shape, x.stride()
        sizes = (columns, rows, down) if along == 1 else (rows, columns, along)
        layout = self._create("cublasLtMatrixLayout", _TYPES[x.dtype], *sizes)
        if batch > 1:
            self._set("cublasLtMatrixLayout", layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, c_int32(batch))
            self._set(
                "cublasLtMatrixLayout", layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, c_int64(between)
            )
        return layout

    def _prefer(self, workspace_bytes: int) -> None:
        prefer = functools.partial(self._set, "cublasLtMatmulPreference", self._preference)
        prefer(abi.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, c_uint64(workspace_bytes))
        prefer(abi.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, c_uint32(abi.CUBLASLT_REDUCTION_SCHEME_NONE))
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, c_uint32(16))
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, c_uint32(16))

    def _create(self, kind: str, *arguments: int) -> c_void_p:
        handle = c_void_p()
        self._call(f"{kind}Create", byref(handle), *arguments)
        self._owned.callback(getattr(self._library, f"{kind}Destroy"), handle)
        return handle

    def _set(self, kind: str, handle: c_void_p, attribute: int, value: Any) -> None:
        self._call(f"{kind}SetAttribute", handle, attribute, byref(value), c_size_t(sizeof(value)))

    def _call(self, name: str, *arguments: object) -> None:
        status = getattr(self._library, name)(*arguments)
        if status in _DECLINES:
            raise _Declined
        if status:
            raise WitnessError("cuda-error", f"{name} failed with cuBLAS status {status}.")
