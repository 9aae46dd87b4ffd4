"""Go's note and tlog packages accept our checkpoints and proofs."""

import os
import shutil
import subprocess
from pathlib import Path

import msgspec
import pytest
from evidence import toy

from gpuwitness.evidence import keys, merkle

DEBIAN_GOPATH = Path("/usr/share/gocode")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not shutil.which("go") or not (DEBIAN_GOPATH / "src/golang.org/x/mod/sumdb").is_dir():
        pytest.skip("needs Debian's golang-go and golang-golang-x-mod-dev")
    folder = tmp_path_factory.mktemp("go")
    settings = {"GO111MODULE": "off", "GOPATH": str(DEBIAN_GOPATH), "CGO_ENABLED": "0"}
    source = Path(__file__).with_name("second_verifier.go")
    subprocess.run(["go", "build", "-o", folder / "verifier", source], env=os.environ | settings, check=True)
    return folder / "verifier"


def ask_go(program, path, key, spoil=False):
    leaves = [merkle.leaf_hash(line) for line in toy.unpack(path)["log.jsonl"].splitlines()]
    proofs = [merkle.prove_inclusion(leaves, n) for n in range(len(leaves))]
    if spoil:
        proofs[2].reverse()
    run = subprocess.run([program, path, key], input=msgspec.json.encode(proofs), capture_output=True)
    return (run.stderr if run.returncode else run.stdout).decode()


def test_go_accepts_the_sample_and_a_fresh_record(program, tmp_path):
    signer = (toy.SAMPLES / "signer.pub").read_text().strip()
    assert ask_go(program, toy.SAMPLES / "format-1.gwr", signer) == "10 entries\n"
    assert ask_go(program, toy.write(tmp_path / "run.gwr"), keys.public_key()) == "10 entries\n"


def test_go_refuses_another_signer_a_changed_entry_and_wrong_proofs(program, tmp_path):
    key = keys.public_key()
    assert "no verifiable signatures" in ask_go(program, toy.SAMPLES / "format-1.gwr", key)
    path = toy.write(tmp_path / "run.gwr")
    assert "wrong inclusion proof" in ask_go(program, path, key, spoil=True)
    members = toy.unpack(path)
    members["log.jsonl"] = members["log.jsonl"].replace(b'"complete":true', b'"complete":false')
    assert "wrong checkpoint" in ask_go(program, toy.pack(path, members), key)
