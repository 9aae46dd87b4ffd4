"""The exports, read by a program that shares no code with them."""

import base64
import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from command import gpuwitness as run
from evidence import toy

from gpuwitness.evidence import export, keys

pytestmark = pytest.mark.usefixtures("toy_kind")
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def go(tmp_path_factory):
    if not shutil.which("go") or not Path("/usr/share/gocode/src/golang.org/x/mod/sumdb").is_dir():
        pytest.skip("needs Debian's golang-go and golang-golang-x-mod-dev")
    program = tmp_path_factory.mktemp("go") / "exports"
    settings = {"GO111MODULE": "off", "GOPATH": "/usr/share/gocode", "CGO_ENABLED": "0"}
    subprocess.run(["go", "build", "-o", program, HERE / "exports.go"], env=os.environ | settings, check=True)

    def ask(data, key=None):
        ran = subprocess.run([program, key or keys.public_key()], input=data, capture_output=True)
        return (ran.stderr if ran.returncode else ran.stdout).decode()

    return ask


def test_what_dsse_signs_is_its_specifications_test_vector():
    signed = export.pre_authentication("http://example.com/HelloWorld", b"hello world")
    assert signed == b"DSSEv1 29 http://example.com/HelloWorld 11 hello world"


def test_go_accepts_the_envelope_and_refuses_a_changed_one(go, tmp_path):
    path = toy.write(tmp_path / "run.gwr", simulated=True)
    run("report", path, "--in-toto", "--allow-simulated")
    envelope = (tmp_path / "run.intoto.jsonl").read_bytes()
    statement = json.loads(go(envelope))
    assert statement["_type"] == "https://in-toto.io/Statement/v1"
    digest = {"sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    assert statement["subject"] == [{"name": "run.gwr", "digest": digest}]
    told = statement["predicate"]
    assert (told["verdict"], told["simulated"], told["kind"]) == ("pass", True, "toy")
    assert told["claims"][1] == {"name": "sum", "value": 90, "label": "recomputed", "source": "total/sum"}
    changed = base64.b64encode(
        go(envelope).replace('"simulated":true', '"simulated":false').encode()
    ).decode()
    assert "wrong signature" in go(json.dumps(json.loads(envelope) | {"payload": changed}).encode())


def test_go_accepts_a_claims_proof_and_refuses_a_changed_claim_or_opening(go, tmp_path):
    run("report", toy.write(tmp_path / "run.gwr", simulated=True), "--claim", " SUM ")
    proof = (tmp_path / "run.tlog-proof").read_bytes()
    extra = go(proof).encode()
    opening, claim = map(json.loads, extra.splitlines())
    assert (opening["value"]["simulated"], claim["name"], claim["value"]) == (True, "sum", 90)
    for old, new, refusal in ((b":90}", b":99}", "wrong claim"), (b":true", b":false", "wrong opening")):
        assert refusal in go(
            proof.replace(base64.b64encode(extra), base64.b64encode(extra.replace(old, new)))
        )
    assert "no verifiable signatures" in go(proof, (toy.SAMPLES / "signer.pub").read_text().strip())


def test_the_proof_of_the_sample_record_stays_the_same(tmp_path):
    run("report", toy.SAMPLES / "format-1.gwr", "--claim", "8", "--out", tmp_path / "proof")
    assert (tmp_path / "proof").read_bytes() == (HERE / "sum.tlog-proof").read_bytes()


def test_an_unknown_claim_lists_the_known_ones(tmp_path):
    ran = run("report", toy.write(tmp_path / "run.gwr"), "--claim", "speed")
    assert ran.code == 2
    assert "'share' (line 9)" in ran.err
