"""Receipts and states that release 0.1.0 stored."""

import shutil
from pathlib import Path

import pytest
from features.receipts.user import command, replay, said
from stored import verify_stored

import gpuwitness
from gpuwitness.evidence.record import open_record


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("samples") / "2" / "states", tmp_path / "old"))


def test_they_replay_to_the_byte():
    result = replay("--weights", "half.safetensors", name="whole.gwr")
    assert (result["verdict"], result["agreed_steps"]) == ("pass", 6)
    assert replay("--steps", 2, name="stopped.gwr")["verdict"] == "pass"
    result = replay("--segments", 2, name="whole.gwr")
    assert (result["verdict"], len(result["segments"])) == ("pass", 2)


def test_they_verify_and_compare():
    with open_record("whole.gwr") as record:
        key = "--key", record.signer
    assert verify_stored("whole.gwr").verdict == verify_stored("stopped.gwr").verdict == "pass"
    assert command("verify", "whole.gwr", "--weights", "model.safetensors", *key)["verdict"] == "pass"
    # It does not say what its run saved.
    assert command("verify", "whole.gwr", "--weights", "half.safetensors", *key)["verdict"] == "inconclusive"
    assert command("compare", "whole.gwr", "stopped.gwr", "--steps", 2, *key)["verdict"] == "pass"


def test_a_card_is_held_to_one(install_card):
    install_card()
    assert gpuwitness.record("train.py", against="whole.gwr", out="did.gwr").verdict == "pass"
    assert command("compare", "whole.gwr", "did.gwr")["verdict"] == "pass"


def test_their_changed_data_is_named():
    """They do not say which files their runs rewrote, so it may be nobody's fault."""
    Path("data.txt").write_text("a run of another release")
    result = replay(name="whole.gwr")
    assert (result["verdict"], "data.txt is not the one" in said(result)) == ("inconclusive", True)


def test_their_secrets_are_not_shown():
    shown = command("verify", "whole.gwr")
    command("report", "whole.gwr", "--out", "page.html")
    assert shown["arguments"] == ["--hf_token", "<secret:HF_TOKEN>"]
    assert "made-up-value" not in Path("page.html").read_text()
