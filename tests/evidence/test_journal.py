import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from evidence import toy
from typer.testing import CliRunner

from gpuwitness.cli.commands import app
from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.evidence.journal import Journal
from gpuwitness.evidence.record import open_record
from gpuwitness.evidence.sealing import seal_leftover

WRITER = """
import itertools, sys
from evidence import toy
journal = toy.Journal(sys.argv[1], toy.KIND, simulated=True)
for round in itertools.count():
    journal.observe("answer", round, blobs=[str(round).encode()])
    if round == 2:
        journal.checkpoint()
    if round == 9:
        print("ten", flush=True)
"""


@contextlib.contextmanager
def refused(code):
    with pytest.raises(WitnessError) as caught:
        yield
    assert caught.value.code == code


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """The journal of a writer that was killed in mid-flow, with a checkpoint over its first four lines."""
    out = tmp_path_factory.mktemp("killed") / "run.gwr"
    search_path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, out],
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": search_path},
    ) as writer:
        try:
            assert writer.stdout.readline() == b"ten\n"
        finally:
            writer.kill()
    assert writer.returncode == -signal.SIGKILL
    return Path(f"{out}.journal")


@pytest.fixture
def folder(killed, tmp_path):
    return shutil.copytree(killed, tmp_path / killed.name)


def answers(path):
    with open_record(path) as record:
        assert not record.complete
        found = [(entry.value, record.blob(entry.blobs[0])) for entry in record.entries("answer")]
    assert found == [(round, str(round).encode()) for round in range(len(found))]
    return len(found)


def edit_log(folder, edit):
    log = folder / "log.jsonl"
    log.write_bytes(b"".join(edit(log.read_bytes().splitlines(keepends=True))))


def test_a_killed_writer_leaves_a_journal_that_seal_makes_a_record_of(folder):
    out = folder.with_suffix("")
    for path in (out, folder):
        with refused("unsealed"):
            open_record(path)
    with refused("journal-exists"):
        Journal(out, toy.KIND, simulated=True)
    run = CliRunner().invoke(app, ["seal", f"{folder}/", "--json"])
    result = json.loads(run.stdout)
    assert (run.exit_code, result["record"], result["simulated"]) == (0, str(out), True)
    assert answers(out) >= 10
    assert list(out.parent.iterdir()) == [out]


def test_a_torn_last_line_is_dropped(folder):
    edit_log(folder, lambda lines: [*lines[:7], lines[7][:50]])
    assert answers(seal_leftover(folder.with_suffix("")).record) == 6
    assert not folder.exists()


def test_damage_past_the_checkpoint_ends_the_record_and_keeps_the_journal(folder):
    edit_log(folder, lambda lines: [*lines[:6], bytes(100) + b"\n", *lines[7:]])
    result = seal_leftover(folder)
    assert answers(result.record) == 5
    assert result.findings[-1].code == "damaged-journal"
    assert folder.exists()


def test_a_change_under_the_checkpoint_is_not_signed(folder):
    edit_log(folder, lambda lines: [*lines[:3], lines[3].replace(b'"value":2', b'"value":7')])
    with refused("altered-journal"):
        seal_leftover(folder)
    assert list(folder.parent.iterdir()) == [folder]


def test_a_closing_that_was_never_signed_does_not_make_the_run_complete(folder):
    def close(lines):
        closing = {"role": "closing", "name": "closing", "blobs": [], "value": {"complete": True}}
        return [*lines[:5], toy.canonical({**json.loads(lines[5]), **closing}) + b"\n"]

    edit_log(folder, close)
    assert answers(seal_leftover(folder).record) == 4


def test_anothers_journal_is_not_signed(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUWITNESS_HOME", str(tmp_path / "other"))
    with refused("foreign-journal"):
        seal_leftover(folder)


def test_sealing_destroys_nothing(folder, tmp_path):
    with refused("no-journal"):
        seal_leftover(tmp_path)
    with refused("cannot-seal"):
        seal_leftover(folder, folder / "inside.gwr")
    with refused("cannot-seal"):
        seal_leftover(folder, tmp_path / "absent" / "run.gwr")
    folder.with_suffix("").write_text("precious")
    with refused("record-exists"):
        seal_leftover(folder)
    assert answers(seal_leftover(folder, tmp_path / "other.gwr").record) >= 10
    assert folder.with_suffix("").read_text() == "precious"


def test_a_live_journal_is_not_sealed_under_its_writer(tmp_path):
    with Journal(tmp_path / "run.gwr", toy.KIND, simulated=True), refused("journal-in-use"):
        seal_leftover(tmp_path / "run.gwr")


def test_an_interrupted_run_is_sealed_as_incomplete_unless_it_saw_nothing(tmp_path):
    out = tmp_path / "run.gwr"
    with contextlib.suppress(KeyboardInterrupt), Journal(out, toy.KIND, simulated=True):
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []
    with contextlib.suppress(KeyboardInterrupt), Journal(out, toy.KIND, simulated=True) as journal:
        journal.observe("answer", 0, blobs=[b"0"])
        raise KeyboardInterrupt
    assert answers(out) == 1


def test_no_record_is_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = {Journal(None, toy.KIND, simulated=True).seal() for _ in range(3)}
    assert len(paths) == 3
    with refused("record-exists"):
        Journal(paths.pop(), toy.KIND, simulated=True)
    with refused("unwritable"):
        Journal(tmp_path / "absent" / "run.gwr", toy.KIND, simulated=True)


def test_threads_write_one_log_which_reads_the_same_live_sealed_and_opened(tmp_path):
    def view(log):
        return [(entry, [log.blob(hash) for hash in entry.blobs]) for entry in log.entries("answer")]

    with Journal(tmp_path / "run.gwr", toy.KIND, simulated=True) as journal:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: journal.observe("answer", n, blobs=[bytes([n % 3])]), range(40)))
        live = view(journal)
    assert sorted(entry.value for entry, _ in live) == list(range(40))
    with open_record(journal.path) as record:
        assert live == view(journal) == view(record)
    with refused("journal-closed"):
        journal.observe("said", 1)


def test_what_a_reader_would_refuse_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RECORD_ENTRIES", 3)
    with Journal(tmp_path / "run.gwr", toy.KIND, simulated=True) as journal:
        for value in (json.loads("[" * 40 + "]" * 40), "\ud800"):
            with refused("unrecordable"):
                journal.observe("said", value)
        with pytest.raises(KeyError):
            journal.observe("unlisted", 1)
        journal.observe("said", 1)
        with refused("record-full"):
            journal.observe("said", 2)
    with open_record(journal.path) as record:
        assert (record.size, record.complete) == (3, True)


def test_an_honest_blob_of_zeros_is_not_taken_for_a_bomb(tmp_path):
    zeros = bytes(18 * limits.MIB)
    with Journal(tmp_path / "run.gwr", toy.KIND, simulated=True) as journal:
        entry = journal.observe("answer", None, blobs=[zeros])
    with open_record(journal.path) as record:
        assert record.blob(entry.blobs[0]) == zeros
