import os
import threading
from pathlib import Path

import pytest
from hosts.support import eventually
from sshd import sshd  # noqa: F401

from gpuwitness.core import limits


def held():
    """This process's threads, descriptors and, on Linux, children."""
    try:
        listings = [each.read_text() for each in Path("/proc/self/task").glob("*/children")]
    except (FileNotFoundError, ProcessLookupError):
        return held()  # A thread has just ended, and its children have passed to another.
    children = [pid for listing in listings for pid in listing.split()]
    return {*threading.enumerate(), *map(int, os.listdir("/dev/fd")), *children}  # noqa: PTH208


@pytest.fixture(autouse=True)
def nothing_left_behind():
    before = held()
    yield
    assert eventually(lambda: held() <= before), held() - before


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(limits, "HANG_UP_S", 0.2)
