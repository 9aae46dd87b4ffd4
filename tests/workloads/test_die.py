import numpy as np
import pytest

from gpuwitness.core.refusal import Refusal
from gpuwitness.features.identity.reading import Reading, split, take_readings
from gpuwitness.hosts.inventory import take_inventory
from gpuwitness.hosts.session import connect
from gpuwitness.workloads.die import simulated as dies
from gpuwitness.workloads.die.card import Die, lost_cycles
from gpuwitness.workloads.die.layout import BLOCKS, FRACTION, MARKS, READING_VERSION


def read(device, **settings):
    value, body = Die(device).read(**settings)
    return Reading(model=device.name, probe=READING_VERSION, simulated=True, taken="", body=body, **value)


def test_every_ticket_is_drawn_once_and_every_sm_is_timed(device):
    reading = read(
        device, threads=2, steps=3, launches=2, starts=2, start_steps=3, addresses=96, watch_ns=1000
    )
    assert reading.is_whole
    sms = reading.sms
    assert sms == device.sm_count
    means = np.frombuffer(reading.body, "<u2") / FRACTION
    by_block, by_sm, counts, cycles, ids, _ = np.split(
        means, np.cumsum([2 * BLOCKS, 2 * sms, 2 * sms, 96 * sms, sms])
    )
    tickets = BLOCKS * (BLOCKS - 1)
    assert (by_block.sum(), counts.sum()) == (tickets, 2 * BLOCKS)
    assert abs(by_sm @ counts - tickets) <= BLOCKS / FRACTION
    assert 0 < cycles.min() <= np.median(cycles) < 2000
    assert len(set(ids)) == sms


def test_every_sm_adds_up_its_time_and_cycles_at_each_mark(device):
    totals = np.reshape(Die(device)._starts(steps=3, launches=2), (-1, MARKS, 2))
    taken_ns, cycles = totals[totals.any((1, 2))].T / 2
    assert taken_ns.shape == (MARKS, device.sm_count)
    assert (taken_ns // 8192 == np.arange(1, MARKS + 1)[:, None]).all()
    assert 0.5 < (cycles / taken_ns).min() <= (cycles / taken_ns).max() < 4


def test_lost_cycles_allow_for_a_mark_that_is_seen_late():
    totals = np.zeros((6, MARKS, 2), np.uint64)
    due_ns = 8192 * np.arange(1, MARKS + 1)
    # SM 5 keeps up with SM 0 but looks late, and SM 2 ran two blocks.
    for sm, blocks, late_ns, lost in ((0, 1, 0, 0), (2, 2, 0, 300), (5, 1, 96, 0)):
        totals[sm] = blocks * np.stack([due_ns + late_ns, 2 * (due_ns + late_ns) - lost], 1)
    assert [*lost_cycles(totals.ravel().tolist(), [0, 2, 5])] == [0, 300, 0] * MARKS
    with pytest.raises(Refusal, match="could not be reached"):
        [*lost_cycles(totals.ravel().tolist(), [0, 1])]


def test_a_card_that_would_take_hours_is_refused_at_once(install_card):
    with pytest.raises(Refusal, match="too slow"):
        read(install_card()[0])


@pytest.mark.gpu
def test_a_real_card_reads_alike_twice(real_device):
    first = read(real_device)
    second = read(real_device)
    assert max(first.paused, second.paused) < 0.1
    for a, b in zip(split(first.traits()), split(second.traits()), strict=True):
        assert np.corrcoef(a, b)[0, 1] > 0.95


@pytest.mark.parametrize(("shaky", "reads", "steady"), [(0, 1, True), (1, 2, True), (9, 2, False)])
def test_a_reading_that_drifts_is_taken_again(monkeypatch, shaky, reads, steady):
    bodies, honest = [], dies.modelled_body

    def body(die, sms, noise):
        words = np.frombuffer(honest(die, sms, noise), "<u2").copy()
        words[-MARKS * sms :: 2] += 60 * FRACTION * (len(bodies) < shaky)
        bodies.append(words.tobytes())
        return bodies[-1]

    monkeypatch.setattr(dies, "modelled_body", body)
    with connect("sim:honest") as session:
        reading = take_readings(session, take_inventory(session))[0]
    assert (len(bodies), reading.body, reading.drift() < 0.1) == (reads, bodies[-1], steady)
