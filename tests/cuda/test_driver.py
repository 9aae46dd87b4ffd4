"""Cards, buffers, threads and NVML, and what a host that lacks something is told."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_uint

import pytest
from softcard import LIBRARIES, SoftCard

from gpuwitness.core.refusal import Refusal
from gpuwitness.cuda import cublaslt, driver, libraries, nvml

SOURCES = {
    "fill.cu": """
    extern "C" __global__ void fill(unsigned char* out, unsigned value) { out[threadIdx.x] = value; }
    extern "C" __global__ void idle() {}"""
}


def fill(device, value):
    with device.alloc(8) as out, device.stream() as stream:
        device.load("fill.cu", SOURCES).kernel("fill")(1, 8, out, c_uint(value), stream=stream)
        stream.synchronize()
        return out.read()


def test_cards_are_described(install_card):
    cards = install_card(name="Tesla T4", capability=(7, 5), sm_count=40, memory_bytes=5 << 32, cards=2)
    assert [(c.index, c.name, c.capability, c.sm_count, c.total_bytes) for c in cards] == [
        (index, "Tesla T4", (7, 5), 40, 5 << 32) for index in range(2)
    ]
    assert cards[0].uuid != cards[1].uuid
    assert driver.devices() == cards


def test_a_buffer_is_written_and_read_in_parts(device):
    with device.alloc(10) as buffer:
        buffer.zero()
        buffer.write(b"a\0c", 2)
        buffer.write(bytearray(b"z"), 9)
        assert buffer.address % 256 == 0
        assert (buffer.read(), buffer.read(4, 1), buffer.read(10)) == (b"\0\0a\0c\0\0\0\0z", b"c", b"")
        for offset, size in ((8, 3), (-1, 1), (2, -1)):
            with pytest.raises(ValueError, match="outside"):
                buffer.read(offset, size)
    with pytest.raises(ValueError, match="freed"):
        buffer.read()


def test_running_out_of_memory_leaves_the_card_usable(device):
    with pytest.raises(Refusal) as refusal:
        device.alloc(1 << 42)
    assert refusal.value.code == "out-of-memory"
    assert fill(device, 7) == bytes([7] * 8)


def test_any_thread_may_use_any_card(install_card):
    cards = install_card(cards=2)
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda value: fill(cards[value % 2], value), range(24))
        assert list(results) == [bytes([value] * 8) for value in range(24)]


def test_a_launch_survives_another_librarys_change_of_context(device):
    kernel = device.load("fill.cu", SOURCES).kernel("fill")
    with device.alloc(8) as out:
        device.cuda.call("cuCtxSetCurrent", None)
        kernel(1, 8, out, c_uint(3))
        assert out.read() == bytes([3] * 8)


def test_a_kernel_with_no_parameters_takes_no_arguments(device):
    idle = device.load("fill.cu", SOURCES).kernel("idle")
    idle(1, 1)
    with pytest.raises(TypeError):
        idle(1, 1, c_uint(1))


def test_nvml_finds_the_card_that_cuda_names(device):
    status = nvml.status(device.uuid)
    assert status["memory_mib"] >= device.total_bytes >> 20
    assert status["driver_version"]


def test_nvml_goes_by_uuid_and_converts_units(install_card):
    first, second = (nvml.status(card.uuid) for card in install_card(cards=2, power_limit_w=350))
    assert (first["temperature_c"], second["temperature_c"]) == (30, 31)
    wanted = {"memory_mib": 256, "power_limit_w": 350, "default_power_limit_w": 700, "power_w": 70.5}
    assert first.items() >= {**wanted, "sm_clock_mhz": 1980, "utilisation": 0, "mig": False}.items()
    assert nvml.status("0" * 32)["memory_mib"] is None


def test_nvml_reads_a_mig_slice_and_its_card(install_card):
    status = nvml.status(install_card(mig=True)[0].uuid)
    assert (
        status.items() >= {"mig": True, "memory_mib": 256, "power_limit_w": 700, "utilisation": None}.items()
    )


def test_a_host_with_no_nvml_has_no_status(monkeypatch):
    monkeypatch.setattr(nvml, "_open", lambda _: None)
    assert set(nvml.status("0" * 32).values()) == {None}


def without(stem):
    return tuple(name for name in LIBRARIES if not name.startswith(stem))


def assert_one_sentence(refusal, code, advice):
    assert refusal.code == code
    assert advice in refusal.message
    assert refusal.message.endswith(".")
    assert ". " not in refusal.message


@pytest.mark.parametrize(
    ("settings", "code", "advice"),
    [
        ({"cards": 0}, "no-gpu", "check `nvidia-smi`"),
        ({"cuda_version": 11080}, "no-gpu", "update it to 525"),
        ({"libraries": without("libnvrtc")}, "no-nvrtc", "`pip install nvidia-cuda-nvrtc`"),
        ({"libraries": without("libnvrtc"), "cuda_version": 12040}, "no-nvrtc", "nvidia-cuda-nvrtc-cu12`"),
        ({"libraries": without("libcublasLt")}, "no-cublas", "`pip install nvidia-cublas`"),
        ({"libraries": without("libcublasLt"), "capability": (7, 0)}, "no-cublas", "nvidia-cublas-cu12`"),
        ({"libraries": without("libcublasLt")}, "no-cublas", "add its folder to GPUWITNESS_CUDA_PATH"),
    ],
)
def test_a_host_that_lacks_something_is_told_what_to_do(install_card, settings, code, advice):
    def use():
        (device,) = install_card(**settings)
        fill(device, 1)
        cublaslt.Product(device, "fp16", 16, 16, 16)

    with pytest.raises(Refusal) as refusal:
        use()
    assert_one_sentence(refusal.value, code, advice)


def test_a_host_with_no_driver_is_told_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setenv(libraries.PATH_VARIABLE, str(tmp_path))
    monkeypatch.setattr(libraries, "load", lambda *_: None)
    with pytest.raises(Refusal) as refusal:
        driver.devices()
    assert_one_sentence(refusal.value, "no-gpu", "--gpus all")


def test_another_process_reaches_the_software_card():
    script = "from gpuwitness.cuda import driver; print(driver.devices()[0].name)"
    environment = os.environ | SoftCard().environment()
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=environment) == b"NVIDIA H100 80GB HBM3\n"
    )
