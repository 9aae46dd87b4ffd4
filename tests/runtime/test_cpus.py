"""A prediction does not depend on the CPU that makes it."""

import functools
import json
import os
import subprocess
import sys

import pytest
import torch
from runtime.cases import CASES, EXAMPLES, RANDOM_CASES, SAMPLES, bits, on

import gpuwitness
from gpuwitness.runtime.backends.cpu import Cpu
from gpuwitness.runtime.device import virtual_device


def everything():
    cases = (CASES | RANDOM_CASES).values()
    return [
        bits(on(Cpu("hopper"), case, dtype)) for case in cases for dtype in (torch.float32, torch.bfloat16)
    ]


@pytest.mark.parametrize("path", ["avx2", "avx512"])
def test_vector_path_gives_the_portable_bits(path, monkeypatch):
    monkeypatch.setenv("GPUWITNESS_VECTORS", path)
    try:
        found = everything()
    except ValueError as error:
        pytest.skip(str(error))
    monkeypatch.setenv("GPUWITNESS_VECTORS", "portable")
    assert everything() == found


def test_threads_change_nothing(request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    case = (lambda x, w: (x @ w).softmax(1).sum(0) + x.square().sum(), (900, 70), (70, 500))
    found = []
    for count in (1, 3):
        torch.set_num_threads(count)
        found.append(bits(on(Cpu("hopper"), case, torch.float32)))
    assert found[0] == found[1]


@pytest.mark.parametrize("draw", [torch.rand, torch.randperm, functools.partial(torch.randint, 99)])
def test_the_device_does_not_repeat_the_hosts_draws(draw):
    machine, drawn = Cpu("hopper"), []
    with virtual_device(machine):
        for device in ("cpu", "cuda"):
            torch.manual_seed(3)
            drawn.append(draw(16 if draw is torch.randperm else (16,), device=device).tolist())
    assert drawn[0] != drawn[1]


def test_host_tensors_get_the_same_operators():
    for name in ("gelu", "long sum", "linear", "powers"):
        assert bits(on(Cpu("hopper"), CASES[name], torch.float32, "cpu")) == bits(
            on(Cpu("hopper"), CASES[name], torch.float32)
        )


@pytest.mark.parametrize("sample", ["gpt", "llama", "resnet", "2/gpt", "2/resnet"])
def test_sample_prediction_still_replays(sample):
    """If this fails, an operator's bits have changed, and ARITHMETIC must go up. 2/resnet splits K."""
    name = sample.rpartition("/")[2]
    if name == "llama":
        pytest.importorskip("transformers")
    try:
        result = gpuwitness.replay(SAMPLES / f"{sample}.gwr", script=EXAMPLES / f"{name}.py")
    except gpuwitness.WitnessError as error:
        if "The receipt has transformers" not in error.message:
            raise
        pytest.skip(error.message)
    assert (result.verdict, result.agreed_steps, result.findings) == ("pass", 3, ())


def test_command_replays_on_torchs_scalar_kernels_and_another_libm_path():
    plain = {
        "ATEN_CPU_CAPABILITY": "default",
        "OMP_NUM_THREADS": "1",
        "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-AVX2",
    }
    command = ["replay", SAMPLES / "gpt.gwr", "--script", EXAMPLES / "gpt.py", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "gpuwitness", *command], env=os.environ | plain, capture_output=True, text=True
    )
    assert (done.returncode, json.loads(done.stdout)["agreed_steps"]) == (0, 3)
    assert "step 3 loss" in done.stderr
    assert "will take about" in done.stderr
