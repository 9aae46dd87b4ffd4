"""Thin ctypes bindings to NVIDIA's driver, NVRTC, cuBLASLt and NVML. Importing them loads no library."""

from . import cublaslt, driver, nvml

__all__ = ["cublaslt", "driver", "nvml"]
