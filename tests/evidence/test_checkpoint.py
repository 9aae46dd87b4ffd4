"""A checkpoint's signature lines, as C2SP's signed-note has them."""

import base64

import pytest
from evidence import toy

from gpuwitness.evidence import checkpoint
from gpuwitness.evidence.entries import Altered
from gpuwitness.evidence.record import open_record

MEMBERS = toy.unpack(toy.SAMPLES / "format-1.gwr")
TEXT, _, OWN = MEMBERS["checkpoint"].rpartition(b"\n\n")
OWN_ID = base64.b64decode(OWN.split()[2])[:4]


def line(name, key_id=b"none", size=64):
    return f"\N{EM DASH} {name} ".encode() + base64.b64encode(key_id + bytes(size)) + b"\n"


def note(*lines):
    return TEXT + b"\n\n" + b"".join(lines)


@pytest.mark.parametrize(
    "lines",
    [
        (OWN, line("witness.example/w")),
        (line("t\N{LATIN SMALL LETTER E WITH ACUTE}moin", size=72), OWN),
        (line("gpuwitness"), OWN, line("witness", OWN_ID)),
        (OWN, *[line(f"w{number}", size=5000) for number in range(16)]),
    ],
    ids=["after", "before", "the same name or id", "sixteen large ones"],
)
def test_other_keys_signatures_are_passed_over(lines, tmp_path):
    with open_record(toy.pack(tmp_path / "r.gwr", MEMBERS | {"checkpoint": note(*lines)})) as record:
        assert record.signer == checkpoint.check(MEMBERS["checkpoint"])[1]


@pytest.mark.parametrize(
    "lines",
    [
        (line("witness"),),
        (OWN, line("gpuwitness", OWN_ID)),
        (OWN, b"a remark\n"),
        (OWN, line("a+b")),
        (OWN, line("name").replace(b"name", b"\xff")),
    ],
    ids=["none of the signer's", "a bad one of the signer's", "no signature", "a bad name", "not UTF-8"],
)
def test_anything_else_is_an_alteration(lines):
    with pytest.raises(Altered):
        checkpoint.check(note(*lines))
