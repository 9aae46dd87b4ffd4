"""What the driver says of a card, through NVML. It only reads, and all of it is the host's claim."""

from __future__ import annotations

import ctypes
import functools
from ctypes import byref, c_uint, c_void_p
from typing import Any
from uuid import UUID

from . import abi, libraries


def status(uuid: str) -> dict[str, Any]:
    """The state of the card with this `Device.uuid`. A value is None where NVML is absent or declines.

    `utilisation` is a percentage. For a MIG slice, memory is the slice's and the rest the whole card's.
    """
    library = _open(libraries.chosen_folders())

    def ask(result: Any, name: str, subject: object, *middle: object, last: tuple[object, ...] = ()) -> Any:
        function = getattr(library, name, None)
        answered = subject and function and function(subject, *middle, byref(result), *last) == 0
        return result if answered else None

    def number(name: str, *middle: int) -> int | None:
        result = ask(c_uint(), name, card, *middle)
        return None if result is None else int(result.value)

    def watts(name: str) -> float | None:
        milliwatts = number(name)
        return None if milliwatts is None else milliwatts / 1000

    card = ask(c_void_p(), "nvmlDeviceGetHandleByUUID", f"GPU-{UUID(uuid)}".encode())
    mig_slice = None if card else ask(c_void_p(), "nvmlDeviceGetHandleByUUID", f"MIG-{UUID(uuid)}".encode())
    card = card or ask(c_void_p(), "nvmlDeviceGetDeviceHandleFromMigDeviceHandle", mig_slice)
    memory = ask(abi.nvmlMemory_t(), "nvmlDeviceGetMemoryInfo", mig_slice or card)
    rates = ask(abi.nvmlUtilization_t(), "nvmlDeviceGetUtilizationRates", card)
    mode = ask(c_uint(), "nvmlDeviceGetMigMode", card, last=(byref(c_uint()),))
    mig = None if mode is None else mode.value == abi.NVML_DEVICE_MIG_ENABLE
    return {
        "memory_mib": memory.total >> 20 if memory else None,
        "power_limit_w": watts("nvmlDeviceGetEnforcedPowerLimit"),
        "default_power_limit_w": watts("nvmlDeviceGetPowerManagementDefaultLimit"),
        "power_w": watts("nvmlDeviceGetPowerUsage"),
        "temperature_c": number("nvmlDeviceGetTemperature", abi.NVML_TEMPERATURE_GPU),
        "sm_clock_mhz": number("nvmlDeviceGetClockInfo", abi.NVML_CLOCK_SM),
        "utilisation": rates.gpu if rates else None,
        "mig": True if mig_slice else mig,
        "driver_version": _driver_version(library) if library else None,
    }


def _driver_version(library: ctypes.CDLL) -> str | None:
    text = ctypes.create_string_buffer(abi.NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE)
    return (
        None if library.nvmlSystemGetDriverVersion(text, len(text)) else text.value.decode(errors="replace")
    )


@functools.cache
def _open(chosen: tuple[str, ...]) -> ctypes.CDLL | None:
    library = libraries.driver_library("libnvidia-ml.so.1", abi.NVML, chosen)
    return library if library and library.nvmlInit_v2() == 0 else None
