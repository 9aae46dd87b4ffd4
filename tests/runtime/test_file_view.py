"""A protected job sees what it would have seen, and changes nothing."""

# ruff: noqa: E501

import os
import random
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from runtime.process_jobs import execute, execute_with

from gpuwitness.core.errors import WitnessError
from gpuwitness.runtime import process
from gpuwitness.runtime.process import file_view

START = "import glob, mmap, os, shutil, sqlite3, subprocess, tempfile\nfrom pathlib import Path\n"
LOOK = """
result = [globals().get("result")] + sorted(
    (str(p), os.readlink(p) if p.is_symlink() else p.is_dir() or (p.read_bytes(), p.stat().st_mode))
    for top, folders, files in os.walk(".") for p in (Path(top, name) for name in folders + files)
)
"""
WRITERS = {
    "write": "open('a', 'w').write('new'); open('d/e/new', 'x').write('new')",
    "append": "open('d/b', 'a').write('more'); open('link', 'r+').write('N')",
    "truncate": "os.truncate('a', 1); os.truncate('d/b', 0); os.close(os.open('d/e/c', os.O_RDONLY | os.O_TRUNC))",
    "replace": "Path('t').write_text('new'); os.replace('t', 'a'); os.rename('d/b', 'moved')",
    "remove": "os.remove('a'); shutil.rmtree('d'); os.mkdir('d')",
    "remove after writing": "open('d/e/new', 'w'); shutil.rmtree('d')",
    "move a folder": "os.rename('d', 'z'); open('z/e/c', 'a').write('more'); os.makedirs('d/e')",
    "copy": "shutil.copytree('d', 'z'); shutil.copy2('a', 'd/b'); os.link('a', 'hard'); open('hard', 'a').write('x')",
    "modes": "os.chmod('a', 0o600); os.utime('d/b', (1, 1)); os.fchmod(os.open('d/e/c', 0), 0o400)",
    "mmap": "mmap.mmap(os.open('a', os.O_RDWR), 0)[0] = 33",
    "sqlite": "db = sqlite3.connect('log.db', isolation_level=None); db.execute('insert into t values (2)')\n"
    "result = db.execute('select * from t').fetchall(); db.close()",
    "a shell": "subprocess.run('echo x >> a; sed -i s/old/new/ d/b; mv d z; rm -r z/e; cp a y', shell=True, check=True)",
    "no environment": "subprocess.run(['/bin/sh', '-c', 'echo x > a'], env={}, check=True)",
    "a new program": "Path('p').write_text('#!/bin/sh\\necho x > a'); os.chmod('p', 0o700); subprocess.run('./p')",
    "inside a new folder": "os.mkdir('z'); os.chdir('z'); open('../a', 'w'); result = Path.cwd().name; os.chdir('..')",
    "a socket": "import socket; s = socket.socket(1); s.bind('s'); s.listen(); socket.socket(1).connect('s'); os.remove('s')",
    "temporary files": "t = tempfile.TemporaryFile(); t.write(b'x'); t.seek(0); result = t.read()",
    "devices": "open(os.devnull, 'w').write('x'); import multiprocessing; multiprocessing.Lock()",
    "torch.save": "import torch; torch.save(torch.ones(2), 'a'); result = torch.load('a').tolist(); open('a', 'w')",
    "safetensors": "import torch, safetensors.torch as s\nfor n in ('a', 'd/new'): s.save_file({'x': torch.ones(2)}, n)",
}


def plant(folder):
    (folder / "d" / "e").mkdir(parents=True)
    for name in ("a", "d/b", "d/e/c"):
        (folder / name).write_text(f"old {name}")
    (folder / "link").symlink_to("d/e/c")
    with closing(sqlite3.connect(folder / "log.db", isolation_level=None)) as database:
        database.executescript("pragma synchronous = off; create table t (x); insert into t values (1)")
    return folder


def snapshot(folder):
    return {
        p: (p.lstat().st_mode, p.lstat().st_ctime_ns, p.is_file() and p.read_bytes())
        for p in folder.rglob("*")
    }


def assert_same_and_harmless(code, top):
    real, viewed = plant(top / "real"), plant(top / "viewed")
    before = snapshot(viewed)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(real)
        expected = execute(START + code + LOOK)
        patch.chdir(viewed)
        assert process.run(execute, START + code + LOOK, protect=True) == expected
    assert snapshot(viewed) == before


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", WRITERS)
def test_every_writer_works_and_changes_nothing(name, tmp_path):
    assert_same_and_harmless(WRITERS[name], tmp_path)


PATHS = ["a", "d", "d/b", "d/e", "d/e/c", "link", "z", "z/b", "z/e", "z/e/c", "d/e/../b"]
CALLS = [
    *(f"os.{name}({{0!r}})" for name in ("mkdir", "rmdir", "remove")),
    *(f"os.{name}({{0!r}}, {{1!r}})" for name in ("rename", "symlink")),
    *(f"open({{0!r}}, {mode!r}).write({{1!r}})" for mode in ("w", "a", "x", "r+")),
    "sorted(os.listdir({0!r}))",
    "Path({0!r}).read_text()",
]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("VIEW_SEEDS", 20))))
def test_any_calls_end_as_they_would_on_the_real_files(tmp_path, seed):
    choose = random.Random(seed).choice
    calls = [choose(CALLS).format(choose(PATHS), choose(PATHS)) for _ in range(40)]
    code = "".join(
        f"try: result.append({call})\nexcept OSError: result.append('refused')\n" for call in calls
    )
    assert_same_and_harmless("result = []\n" + code, tmp_path)


def test_two_jobs_do_not_meet_and_a_writable_folder_is_real(tmp_path, monkeypatch):
    monkeypatch.chdir(plant(tmp_path))
    second = process.Callback(lambda: process.run(execute, "result = open('a').read()", protect=True))
    code = "open('a', 'w').write('first'); open('kept/t', 'w').write('x'); os.rename('kept/t', 'kept/state')"
    seen = process.run(
        execute_with, f"{START}{code}; result = call()", second, protect=True, writable=["kept"]
    )
    assert (seen, Path("kept/state").read_text()) == ("old a", "x")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("guard", ["landlock([os.environ['TMPDIR']])", "only_through_libc()"])
def test_the_kernel_refuses_what_goes_round_the_view(guard, tmp_path, monkeypatch, as_shipped):
    monkeypatch.chdir(plant(tmp_path / "files"))
    before = snapshot(tmp_path / "files")
    code = f"""{START}from gpuwitness.runtime.process import write_guard
if write_guard.{guard}:
    result = [subprocess.run(c, shell=True).returncode > 0 for c in ('rm a', 'echo > d/b', 'mv a link', 'cat a')]
    open(os.environ['TMPDIR'] + '/own', 'w').close()
"""
    (tmp_path / "own").mkdir()
    refused = process.run(execute, code, environment={"TMPDIR": str(tmp_path / "own")})
    if refused is None:
        pytest.skip(f"this kernel has no {guard}")
    assert (refused, snapshot(tmp_path / "files")) == ([True, True, True, False], before)


def test_a_child_that_drops_the_view_is_still_kept_from_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(plant(tmp_path))
    code = f"result = subprocess.run('echo > a', shell=True, env={{{file_view.PRELOAD!r}: ''}}).returncode"
    assert process.run(execute, START + code, protect=True) > 0
    assert Path("a").read_text() == "old a"


def test_nothing_runs_if_the_view_is_not_loaded(tmp_path, monkeypatch, as_shipped):
    monkeypatch.setattr(file_view, "preloading", lambda *_: {})
    with pytest.raises(WitnessError, match="was not run"):
        process.run(execute, f"open({str(tmp_path / 'a')!r}, 'w')", protect=True)
    assert not list(tmp_path.iterdir())


def test_only_a_protected_job_says_that_it_is(apart):
    assert [process.run(process.protected, protect=each) for each in (False, True)] == [False, True]
