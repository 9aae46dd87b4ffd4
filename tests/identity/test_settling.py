"""`benchmarks/dies_settling.py`, as far as it goes without a card."""

import importlib
from pathlib import Path

import pytest
from softcard import nvidia_folder

from gpuwitness.worker.nvidia import nvrtc

ROOT = Path(__file__).parents[2]


@pytest.fixture
def settling(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("dies_settling")


def test_its_kernel_compiles(settling):
    compiler = nvrtc.compiler_for(90, 13, (str(nvidia_folder() / "lib"),))
    assert compiler.compile("settle.cu", {"settle.cu": settling.SOURCE}, 90).startswith(b"\x7fELF")


def test_it_gives_the_figures_of_the_recorded_cards(settling, capsys):
    settling.score(ROOT / "examples" / "settling")
    lines = capsys.readouterr().out.splitlines()
    assert "tickets: heat moved 7140e32ffa07 by up to 0.125" in lines
    assert "lost cycles: heat moved 7140e32ffa07 by up to 0.083" in lines
