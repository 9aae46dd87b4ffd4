"""Offline verification: no GPU and no network."""

from gpuwitness.features.verify.steps import verify

__all__ = ["verify"]
