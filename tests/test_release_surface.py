"""A program written for version 0.1.0 (commit 0640daf) still works. That commit made surface.json."""

import json
from pathlib import Path

import pytest
import surface

import gpuwitness

RELEASED = json.loads((Path(__file__).with_name("samples-0.1.0") / "surface.json").read_text())


def test_every_command_keeps_its_flags():
    now = surface.flags()
    for name, flags in RELEASED["flags"].items():
        assert set(flags.split()) <= set(now[name].split()), name


def test_every_call_still_binds():
    now = surface.signatures()
    for name, parameters in RELEASED["signatures"].items():
        old, new = parameters.split(), now[name].split()
        in_order = [each for each in old if not each.startswith("*")]
        assert [each.rstrip("=") for each in new[: len(in_order)]] == [each.rstrip("=") for each in in_order]
        assert {each.strip("*=") for each in old} <= {each.strip("*=") for each in new}, name
        assert {each for each in new if not each.endswith("=")} <= set(old), name
    assert {each.value: each.exit_code for each in gpuwitness.Verdict} == {
        "pass": 0,
        "fail": 1,
        "error": 2,
        "degraded": 3,
        "inconclusive": 4,
    }


@pytest.mark.parametrize("name", surface.SESSIONS)
def test_every_output_keeps_its_keys_and_exit_code(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    now = surface.session(surface.SESSIONS[name])
    for output, keys in RELEASED["sessions"][name].items():
        # What was null or empty may have keys of its own by now.
        lost = [key for key in keys.split() if f" {key}" not in f" {now[output]}"]
        assert not lost, output
