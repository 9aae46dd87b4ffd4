"""Compiles a kernel with other values for its constants."""

from __future__ import annotations

from collections.abc import Mapping

from ..cuda.driver import Device, Module
from ..cuda.sources import kernel_sources


def load_tuned(device: Device, name: str, constants: Mapping[str, int]) -> Module:
    sources = kernel_sources()
    sources[name] = "".join(f"#define {key} {value}\n" for key, value in constants.items()) + sources[name]
    return device.load(name, sources)
