"""The training benchmarks' clocks and patches reach the run that they measure."""

import runpy
from pathlib import Path

import pytest

import gpuwitness

SMALL = "--steps 6 --layers 1 --heads 2 --width 32 --context 8 --batch 1"


def test_each_step_is_timed_once_and_its_loss_is_heard(tmp_path, as_shipped):
    pytest.importorskip("torch")
    ours = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "training.py"))["ours"]
    losses, times, result = ours(gpuwitness.predict, SMALL.split(), card="h100", out=tmp_path / "said.gwr")
    assert (len(losses), len(times), result.steps) == (6, 6, 6)
