"""Finding the toolkit's libraries, in folders laid out as common images lay them out."""

import sys

import pytest

from gpuwitness.cuda import libraries


@pytest.fixture
def root(tmp_path, monkeypatch):
    """An empty machine, whose root is a temporary folder."""
    for name in ("_PREFIXES", "_SYSTEM_PREFIXES"):
        prefixes = [f"{tmp_path}{prefix.replace('~', '/home')}" for prefix in getattr(libraries, name)]
        monkeypatch.setattr(libraries, name, prefixes)
    for name in ("LD_LIBRARY_PATH", "CONDA_PREFIX", "CUDA_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "own")])
    return tmp_path


def found(root, files, stem="libnvrtc", major=13):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    paths = libraries.toolkit_paths(stem, major, ())
    return [path.removeprefix(f"{root}/") for path in paths if path.startswith(str(root))]


@pytest.mark.parametrize(
    "path",
    [
        "opt/conda/lib/libnvrtc.so.12",
        "opt/conda/lib/python3.11/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
        "usr/local/lib/python3.10/dist-packages/nvidia/cublas/lib/libcublasLt.so.12",
        "usr/local/lib/python3.12/dist-packages/nvidia/cu13/lib/libcublasLt.so.13",
        "usr/local/cuda-12.4/targets/x86_64-linux/lib/libnvrtc.so.12",
        "opt/work/.venv/lib/python3.12/site-packages/nvidia/cu13/lib/libnvrtc.so.13",
        "venv/main/lib/python3.12/site-packages/nvidia/cu13/lib/libnvrtc.so.13",
        "home/miniconda3/envs/work/lib/python3.9/site-packages/torch/lib/libcublasLt.so.12",
    ],
)
def test_a_library_is_found_with_no_environment_active(root, path):
    assert found(root, [path], path.rpartition("/")[2].partition(".")[0]) == [path]


def test_our_own_wheels_come_first_and_none_newer_than_the_driver(root):
    files = ["own/nvidia/cu13/lib/libnvrtc.so.13", "usr/local/cuda/lib64/libnvrtc.so.12"]
    assert found(root, files) == files
    assert found(root, files, major=12) == files[1:]


def test_named_folders_replace_the_search(root):
    found(root, ["named/libnvrtc.so.12", "usr/lib/libnvrtc.so.13"])
    assert list(libraries.toolkit_paths("libnvrtc", 13, (f"{root}/named",))) == [
        f"{root}/named/libnvrtc.so.12"
    ]
