"""Neither replay nor predict changes a file that existed, whatever writes it."""

import os
from pathlib import Path

import pytest
from features.receipts.user import MODEL, command, lay_out, outcome, predict, replay, said
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.usefixtures("empty_folder")

WRITER = f"""{MODEL}
import ctypes, os, shutil, numpy as np
from safetensors.torch import save_model
for _ in range(4):
    step()
save_model(model, "model.safetensors")
torch.save(model.state_dict(), "model.pt")
np.save("array.npy", np.ones(3))
open("../far.log", "a").write("more")
open("draft", "wb").write(b"new"), os.replace("draft", "replaced")
libc = ctypes.CDLL(None)
libc.write(libc.open(b"native", os.O_WRONLY | os.O_CREAT, 0o644), b"new", 3)
shutil.rmtree("old", ignore_errors=True)
os.makedirs("new/empty", exist_ok=True), open("new/file", "w").close()
"""
NAMES = ("model.safetensors", "model.pt", "array.npy", "../far.log", "replaced", "native", "old/checkpoint")
MEETING = f"""{MODEL}
import os
open("scratch", "x").close()
for _ in range(4):
    step()
"""


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path("..").rglob("*")}


def test_replay_changes_no_file_and_makes_none():
    predict(WRITER, "--save-every", 2)
    lay_out(dict.fromkeys(NAMES, "mine"))
    before = everything()
    for more in ((), ("--segments", 2)):
        assert (outcome(replay(*more)), everything()) == (("pass",), before)


def test_a_false_file_is_still_false_after_a_replay():
    predict(WRITER)
    save_file({name: -x for name, x in load_file("model.safetensors").items()}, "model.safetensors")
    assert replay()["verdict"] == "pass"
    assert command("verify", "said.gwr", "--weights", "model.safetensors")["verdict"] == "fail"


def test_predict_keeps_its_new_files_and_sets_aside_those_that_would_replace_one():
    lay_out(dict.fromkeys([*NAMES, "said.gwr.files/earlier"], "mine"))
    result = predict(WRITER)
    assert {Path(name).read_text() for name in NAMES} == {"mine"}
    assert (Path("new/empty").is_dir(), Path("new/file").is_file(), Path("draft").exists()) == (
        True,
        True,
        False,
    )
    assert "said.gwr.files-2" in said(result)
    assert (
        command("verify", "said.gwr", "--weights", "said.gwr.files-2/model.safetensors")["verdict"] == "pass"
    )
    assert Path(f"said.gwr.files-2/{os.path.realpath('../far.log')}").read_text() == "minemore"


def test_predict_sets_nothing_aside_that_is_the_same():
    predict(text := f"{MODEL}step()\nopen('same', 'w').write('again')")
    assert "Left as it was" not in said(predict(text, out="again.gwr"))
    assert not Path("again.gwr.files").exists()


def test_parallel_segments_do_not_meet():
    pytest.importorskip("distributed")
    predict(f"{MEETING}os.unlink('scratch')", "--save-every", 2)
    result = replay("--jobs", 2)
    assert (result["verdict"], len(result["segments"]), Path("scratch").exists()) == ("pass", 2, False)
