import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from evidence import toy
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from gpuwitness.cli.commands import app
from gpuwitness.core.errors import WitnessError
from gpuwitness.evidence import checkpoint, keys

KEY = (toy.SAMPLES / "signer.pub").read_text().strip()
PRIVATE = toy.SAMPLES / "test-only-signing-key.pem"


@pytest.fixture
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUWITNESS_HOME", str(tmp_path))


def test_the_stored_key_file_still_gives_its_public_key_and_its_signature(own_home):
    shutil.copy(PRIVATE, keys.key_path())
    assert CliRunner().invoke(app, ["key"]).stdout == KEY + "\n"
    assert json.loads(CliRunner().invoke(app, ["key", "--json"]).stdout)["signer"]["key"] == KEY
    note = toy.unpack(toy.SAMPLES / "format-1.gwr")["checkpoint"]
    assert checkpoint.sign(checkpoint.check(note)[0], keys.signing_key()) == note


def test_first_uses_at_once_agree_on_one_key_that_only_its_owner_can_read(own_home, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: keys.public_key(), range(8)))) == 1
    assert list(tmp_path.iterdir()) == [keys.key_path()]
    assert keys.key_path().stat().st_mode & 0o077 == 0


def test_a_damaged_key_is_reported_and_kept(own_home):
    keys.key_path().write_text("damaged")
    run = CliRunner().invoke(app, ["key"])
    assert (run.exit_code, run.stdout) == (2, "")
    assert "restore it" in run.stderr
    assert keys.key_path().read_text() == "damaged"


@pytest.mark.parametrize(
    "text",
    [
        "{}",
        "\ufeff{}\r\n",
        "\n\n  {}  \n\n",
        '"{}"',
        "# Our auditor\n{} # until May\n",
        "{0},{0}",
        "lab: {}\r",
    ],
)
def test_a_key_file_is_read_as_people_save_it(tmp_path, text):
    (tmp_path / "keys").write_bytes(text.format(KEY).encode())
    assert keys.trusted_keys(tmp_path / "keys") == {KEY}


def test_keys_and_files_may_be_mixed():
    assert keys.trusted_keys([f" {keys.public_key()}\n", toy.SAMPLES / "signer.pub"]) == {
        KEY,
        keys.public_key(),
    }


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no public key"),
        (f"# {KEY}".encode(), "no public key"),
        (KEY.encode("utf-16"), "UTF-8"),
        (KEY[:-1].encode(), "cut short"),
        (PRIVATE.read_bytes(), "a private key"),
        (bytes(300_000), "too large"),
    ],
    ids=["empty", "withdrawn", "utf-16", "short", "private", "large"],
)
def test_a_bad_key_file_names_the_cause(tmp_path, data, cause):
    (tmp_path / "keys").write_bytes(data)
    with pytest.raises(WitnessError, match=cause):
        keys.trusted_keys(tmp_path / "keys")


def test_a_pasted_private_key_is_not_echoed():
    with pytest.raises(WitnessError, match="private key") as caught:
        keys.trusted_keys(PRIVATE.read_text())
    assert PRIVATE.read_text().splitlines()[1] not in caught.value.message


@given(st.integers(0, len(KEY) - 1), st.sampled_from("aZ09+/ é"))
def test_any_slip_in_a_key_is_noticed(at, char):
    if KEY[at] != char:
        with pytest.raises(WitnessError):
            keys.trusted_keys(KEY[:at] + char + KEY[at + 1 :])
