"""A week of watching: the costs are counted, not timed."""

import gc
import sqlite3
import sys

import pytest
from evidence import toy

from gpuwitness.evidence import index
from gpuwitness.features.verify.steps import verify


def live_blocks():
    gc.collect()
    return sys.getallocatedblocks()


def write(path, rounds):
    """Returns the objects that stayed alive over the last nine tenths of the run."""
    with toy.Journal(path, toy.KIND, simulated=False) as journal:
        work = journal.reduce("total", [journal.observe("answer", None, blobs=[bytes([90])])])
        for round in range(rounds):
            if round == rounds // 10:
                before = live_blocks()
            timing = journal.observe("timing", toy.Timing(100_000 + round))
            if round % 10 == 0:
                journal.reduce("rate", [work, timing], {"scale": 1000})
        return live_blocks() - before


def cost_of_verifying(path):
    """The entries that were parsed, and the index's steps in hundreds."""
    counts = {"parsed": 0, "steps": 0}
    connect, decode = sqlite3.connect, index.decode

    def step():
        counts["steps"] += 1

    def counting_connect(*arguments, **options):
        database = connect(*arguments, **options)
        database.set_progress_handler(step, 100)
        return database

    def counting_decode(*arguments):
        counts["parsed"] += 1
        return decode(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sqlite3, "connect", counting_connect)
        patch.setattr(index, "decode", counting_decode)
        assert verify(path).verdict == "pass"
    return counts


def test_ten_thousand_rounds_are_written_in_flat_memory_and_verified_in_linear_time(tmp_path):
    write(tmp_path / "short.gwr", 500)
    # Keeping even one object a round would leave 9,000.
    assert write(tmp_path / "week.gwr", 10_000) < 900
    short, week = cost_of_verifying(tmp_path / "short.gwr"), cost_of_verifying(tmp_path / "week.gwr")
    for what in short:
        assert 18 < week[what] / short[what] < 22
