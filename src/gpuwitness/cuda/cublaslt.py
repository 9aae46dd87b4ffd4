"""Tensor-core matrix products through cuBLASLt."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_int8, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from ..core.refusal import Refusal
from . import abi, libraries
from .driver import Device, Stream
from .timing import launch_s

Algorithm = abi.cublasLtMatmulAlgo_t

# What NVIDIA recommends for Hopper, whose fastest kernels need a workspace even with K unsplit.
WORKSPACE_BYTES = 32 << 20
_ONE, _ZERO = c_float(1), c_float(0)
_TYPES = {"bf16": abi.CUDA_R_16BF, "fp16": abi.CUDA_R_16F, "tf32": abi.CUDA_R_32F, "e4m3": abi.CUDA_R_8F_E4M3}
_DECLINES = abi.CUBLAS_STATUS_NOT_SUPPORTED, abi.CUBLAS_STATUS_ARCH_MISMATCH, abi.CUBLAS_STATUS_INVALID_VALUE


class Declined(Refusal):
    """The library has no such product. The card is as it was."""


class Layout(NamedTuple):
    """Matrices as (batch, row, column), with strides in elements. One of the last two strides is 1."""

    format: str
    """`tf32` stands for any float32."""
    shape: Sequence[int]
    strides: Sequence[int]


class Library:
    """One card's handle and workspace. All its products share that workspace, so they must not overlap."""

    def __init__(self, device: Device) -> None:
        # CUDA 13 dropped every card before Turing.
        major = device.cuda.major() if device.capability >= (7, 5) else 12
        self.functions = _open(major, device.cuda.chosen)
        device.bind()
        with contextlib.ExitStack() as self._owned:
            self.handle = self.create("cublasLt")
            self.workspace = self._owned.enter_context(device.alloc(WORKSPACE_BYTES))
            self._owned = self._owned.pop_all()

    def create(self, kind: str, *arguments: int) -> c_void_p:
        handle = c_void_p()
        self.call(f"{kind}Create", byref(handle), *arguments)
        self._owned.callback(getattr(self.functions, f"{kind}Destroy"), handle)
        return handle

    def set(self, kind: str, handle: c_void_p, attribute: int, value: Any) -> None:
        self.call(f"{kind}SetAttribute", handle, attribute, byref(value), c_size_t(ctypes.sizeof(value)))

    def call(self, name: str, *arguments: object) -> None:
        status = getattr(self.functions, name)(*arguments)
        if status:
            code = "out-of-memory" if status == abi.CUBLAS_STATUS_ALLOC_FAILED else "cuda-error"
            kind = Declined if status in _DECLINES else Refusal
            raise kind(code, f"{name} failed with cuBLAS status {status}.")

    def close(self) -> None:
        """Waits for queued products, then frees the workspace and every handle."""
        self._owned.close()


class Operation:
    """out = a . bt^T, and a bias for each column, with float32 sums.

    cuBLASLt is column-major, so it is asked for the transpose: bt is its first operand, and a its second.
    """

    def __init__(
        self, library: Library, a: Layout, bt: Layout, out: Layout, biased: bool = False, fast: bool = False
    ) -> None:
        """Without `fast`, fp8's partial sums move to float32 every so often, and the sum is not one chain."""
        self._library = library
        compute = abi.CUBLAS_COMPUTE_32F_FAST_TF32 if a.format == "tf32" else abi.CUBLAS_COMPUTE_32F
        self._handle = library.create("cublasLtMatmulDesc", compute, abi.CUDA_R_32F)
        self._describe = functools.partial(library.set, "cublasLtMatmulDesc", self._handle)
        if bt.strides[2] == 1:
            self._describe(abi.CUBLASLT_MATMUL_DESC_TRANSA, c_int32(abi.CUBLAS_OP_T))
        if a.strides[2] != 1:
            self._describe(abi.CUBLASLT_MATMUL_DESC_TRANSB, c_int32(abi.CUBLAS_OP_T))
        if fast:
            self._describe(abi.CUBLASLT_MATMUL_DESC_FAST_ACCUM, c_int8(1))
        if biased:
            self._describe(abi.CUBLASLT_MATMUL_DESC_EPILOGUE, c_uint32(abi.CUBLASLT_EPILOGUE_BIAS))
            # The heuristic reads the pointer's alignment, so it is shown the least that a bias will have.
            self._describe(abi.CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(library.workspace.address + 16))
        self._bt, self._a, self._out = map(self._layout, (bt, a, out))
        self._preference = library.create("cublasLtMatmulPreference")

    def algorithms(
        self, most: int, split: bool = False, workspace_bytes: int = WORKSPACE_BYTES, alignment: int = 256
    ) -> list[Algorithm]:
        """Likely fastest first; none if the library declines. Some split K even without `split`."""
        prefer = functools.partial(self._library.set, "cublasLtMatmulPreference", self._preference)
        schemes = abi.CUBLASLT_REDUCTION_SCHEME_MASK if split else abi.CUBLASLT_REDUCTION_SCHEME_NONE
        results, count = (abi.cublasLtMatmulHeuristicResult_t * most)(), c_int()
        with contextlib.suppress(Declined):
            prefer(abi.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, c_uint64(workspace_bytes))
            prefer(abi.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, c_uint32(schemes))
            prefer(abi.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, c_uint32(alignment))
            prefer(abi.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, c_uint32(alignment))
            self._library.call(
                "cublasLtMatmulAlgoGetHeuristic",
                *(self._library.handle, self._handle, self._bt, self._a, self._out, self._out),
                *(self._preference, most, results, byref(count)),
            )
        return [result.algo for result in results[: count.value] if result.state == 0]

    def run(
        self, algorithm: Algorithm, a: int, bt: int, bias: int, out: int, stream: Stream | None = None
    ) -> None:
        """Queues the product of the matrices at these addresses, on the card that is bound."""
        library = self._library
        if bias:
            self._describe(abi.CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(bias))
        library.call(
            "cublasLtMatmul",
            *(library.handle, self._handle, byref(_ONE), bt, self._bt, a, self._a),
            *(byref(_ZERO), out, self._out, out, self._out),
            *(byref(algorithm), library.workspace.address, WORKSPACE_BYTES),
            stream.handle if stream else None,
        )

    def _layout(self, x: Layout) -> c_void_p:
        (batch, rows, columns), (between, down, along) = x.shape, x.strides
        sizes = (columns, rows, down) if along == 1 else (rows, columns, along)
        layout = self._library.create("cublasLtMatrixLayout", _TYPES[x.format], *sizes)
        if batch > 1:
            describe = functools.partial(self._library.set, "cublasLtMatrixLayout", layout)
            describe(abi.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, c_int32(batch))
            describe(abi.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, c_int64(between))
        return layout


class Product:
    """The one operation C[m, n] = A[m, k] . B[n, k]^T, all row-major, with C in float32.

    That is the TN form, the only one that fp8 has on Hopper. Without `one_chain` the library adds as it
    does by default: it may split K, and it moves fp8's partial sums to float32.
    """

    _MOST_ALGORITHMS = 8

    def __init__(self, device: Device, format: str, m: int, n: int, k: int, one_chain: bool = True) -> None:
        if format not in _TYPES:
            raise ValueError(f"cuBLASLt products take {', '.join(_TYPES)}, not {format}.")
        self._device, self._split = device, not one_chain
        a, bt, out = (
            Layout(each, (1, rows, columns), (0, columns, 1))
            for each, rows, columns in ((format, m, k), (format, n, k), ("tf32", m, n))
        )
        with contextlib.ExitStack() as owned:
            self._library = owned.enter_context(contextlib.closing(Library(device)))
            self._operation = Operation(self._library, a, bt, out, fast=format == "e4m3" and one_chain)
            owned.pop_all()

    def algorithms(self, split: bool = False) -> list[Algorithm]:
        """Candidates, likely fastest first; none if the card lacks the format."""
        self._bind()
        return self._operation.algorithms(self._MOST_ALGORITHMS, split or self._split)

    def ranked(self, a_address: int, b_address: int, c_address: int, trial_s: float = 0) -> list[Algorithm]:
        """The candidates that do start on these operands, fastest first. The caller tests how they add."""
        timed, refusal = [], None
        # A kernel that the library would allow to split K need not do so.
        for algorithm in self.algorithms() or self.algorithms(split=True):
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
        self._operation.run(algorithm, a_address, b_address, 0, c_address, stream)

    def close(self) -> None:
        self._library.close()

    def __enter__(self) -> Product:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _bind(self) -> None:
        if not self._library.workspace.address:
            raise ValueError("The product has been closed.")
        self._device.bind()


@functools.cache
def _open(newest_major: int, chosen: tuple[str, ...]) -> ctypes.CDLL:
    for path in libraries.toolkit_paths("libcublasLt", newest_major, chosen):
        library = libraries.load(path, abi.CUBLASLT)
        if library:
            return library
    remedy = libraries.remedy("cublas", newest_major, chosen)
    raise Refusal("no-cublas", f"The host has no cuBLASLt that suits its driver and card: {remedy}.")
