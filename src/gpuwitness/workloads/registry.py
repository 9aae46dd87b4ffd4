"""The one list of workloads. It is sent to a host, so it imports none until asked."""

from __future__ import annotations

import importlib
from typing import Any

NAMES = ("gemm", "argon2", "vdf", "memory", "die", "bench")


def gather(module: str, attribute: str) -> dict[str, Any]:
    """By workload, what this module of its folder gives."""
    return {
        name: getattr(importlib.import_module(f"{__package__}.{name}.{module}"), attribute) for name in NAMES
    }
