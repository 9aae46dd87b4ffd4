"""A feature is one folder and one line."""

import ast
import subprocess
import sys
from pathlib import Path

from command import gpuwitness as command

import gpuwitness
from gpuwitness import features
from gpuwitness.cli import commands


def test_one_line_gives_a_folder_its_command_function_record_view_page_and_comparison(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(features, "FEATURES", [*features.FEATURES, "toy_feature"])
    monkeypatch.setattr(commands, "app", commands.program())
    assert "Toss a coin." in command("--help").out
    assert "It fell heads." in command("toss", "heads", "--out", "a.gwr").out
    assert gpuwitness.toss("tails", "b.gwr").side == "tails"
    assert "It fell tails." in command("verify", "b.gwr").out
    assert command("report", "a.gwr").code == 0
    assert "A coin that fell heads" in Path("a.html").read_text()
    assert [command("compare", "a.gwr", other).code for other in ("a.gwr", "b.gwr")] == [0, 1]


def test_every_folder_is_listed_and_all_that_it_names_is_there():
    folders = {f".{path.parent.name}" for path in Path(features.__file__).parent.glob("*/__init__.py")}
    assert folders == set(features.FEATURES)
    assert all(features.page_of(kind) for kind in features.kinds())
    assert all(features.comparison_of(kind) for kind in features.comparable_kinds())


def test_type_checkers_see_the_public_names_where_they_are():
    imports = ast.walk(ast.parse(Path(gpuwitness.__file__).read_text()))
    homes = {
        alias.asname: f"{node.module}:{alias.name}"
        for node in imports
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.asname
    }
    assert sorted(homes) == gpuwitness.__all__
    assert features.public().items() <= homes.items()


def test_help_keeps_its_order_and_imports_no_feature_s_work():
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import gpuwitness.__main__"
    said = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True).stdout
    *listed, modules = said.partition("Commands:\n")[2].splitlines()
    assert " ".join(line.split()[0] for line in listed) == (
        "demo check models identify leaks fleet bench probe inspect predict record compare replay watch "
        "verify report seal key cards"
    )
    assert [line for line in listed if line.endswith("...")] == []
    assert not {"numpy", "msgspec", "cryptography", "rich", "torch"} & set(modules.split())
