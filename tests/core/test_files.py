import os

import pytest

from gpuwitness.core.errors import WitnessError
from gpuwitness.core.files import read_bounded, write_whole


def test_a_file_is_read_up_to_its_limit_and_no_further(tmp_path):
    (tmp_path / "four").write_bytes(b"1234")
    assert read_bounded(tmp_path / "four", 4) == b"1234"
    with pytest.raises(OSError, match="over 3 bytes"):
        read_bounded(tmp_path / "four", 3)


def test_a_full_disk_leaves_the_old_file_and_no_draft(tmp_path):
    def parts():
        yield b"half"
        raise OSError(28, "No space left on device")

    (tmp_path / "page").write_bytes(b"old")
    with pytest.raises(WitnessError, match="No space left"):
        write_whole(tmp_path / "page", parts())
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_link_and_a_pipe_are_written_through(tmp_path):
    (tmp_path / "link").symlink_to("page")
    write_whole(tmp_path / "link", [b"new"])
    assert (tmp_path / "page").read_bytes() == b"new"
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        write_whole(tmp_path / "pipe", [b"piped"])
        assert pipe.read() == b"piped"


def test_a_new_file_takes_the_place_of_none(tmp_path):
    (tmp_path / "page").write_bytes(b"old")
    with pytest.raises(WitnessError, match="exists already"):
        write_whole(tmp_path / "page", [b"new"], replace=False)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
