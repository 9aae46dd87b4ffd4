"""Operators that only make or move numbers."""

from gpuwitness.runtime.operators.stock.table import exact

exact("empty empty_strided fill_ zero_ copy_ cat _local_scalar_dense")
