"""Honest hosts on poor links, second tries, and cards that must keep in step."""

import itertools

import pytest
from msgspec.structs import replace

import gpuwitness
from gpuwitness import catalog
from gpuwitness.core.policy import Policy
from gpuwitness.core.refusal import Refusal
from gpuwitness.evidence.record import open_record
from gpuwitness.features.check.rounds import Commit
from gpuwitness.features.check.run import run_check
from gpuwitness.features.fleet.joint import Together
from gpuwitness.hosts.inventory import take_inventory
from gpuwitness.hosts.session import connect
from gpuwitness.hosts.sim import cases, cheats, networks
from gpuwitness.workloads.gemm.simulated import Gemm
from gpuwitness.workloads.memory.simulated import Memory
from gpuwitness.workloads.simulation import Card

# The least that a real card of each measured model has given, before sampling.
SLOWEST = {
    "H100 SXM": Card(tflops=648, fp8_tflops=1260, bandwidth_gbs=3030),
    "H200 SXM": Card(name="NVIDIA H200", memory_mib=143771, tflops=610, fp8_tflops=1170, bandwidth_gbs=4350),
}


@pytest.fixture
def check(monkeypatch, tmp_path):
    def check(*cards, quick=False, **how):
        monkeypatch.setitem(cases.CASES, "made", cases._host(*cards, **how))
        return gpuwitness.check("sim:made", quick=quick, out=tmp_path / "r.gwr")

    return check


def codes(result):
    return {each.code for each in result.findings}


@pytest.mark.parametrize("model", [model.name for model in catalog.models() if model.measured])
def test_honest_cards_a_twentieth_apart_pass_from_far_away_at_the_first_try(check, model):
    result = check(SLOWEST[model], replace(SLOWEST[model], speed=0.95), kind=networks.Far, quick=True)
    assert (result.verdict, "second-try" in codes(result)) == ("pass", False)
    with open_record(result.record) as record:
        assert {len(record.blob(entry.blobs[0])) for entry in record.entries("commit")} == {32}


@pytest.mark.parametrize("late_round", [1, 2, 3])
def test_one_late_reply_in_any_round_is_forgiven_and_both_tries_are_kept(check, monkeypatch, late_round):
    monkeypatch.setattr(networks.Hiccup, "late_round", late_round)
    result = check(Card(), kind=networks.Hiccup, quick=True)
    with open_record(result.record) as record:
        assert (result.verdict, record.count("timing")) == ("pass", 4)


def test_a_card_a_tenth_slow_shows_as_a_tenth_slow(check):
    cards = check(Card(), Card(speed=0.9), Card()).cards
    for figure in ("tflops", "fp8_tflops", "bandwidth_gbs"):
        fast, slow, _ = (getattr(card.proven, figure) for card in cards)
        assert slow / fast == pytest.approx(0.9, abs=0.02)


def in_turn(*speeds):
    """A card whose speed changes from one round of products to the next."""

    class Turns(Gemm):
        turns = itertools.cycle(speeds)

        def commit(self, **order):
            self.card = replace(self.card, speed=next(self.turns))
            return super().commit(**order)

    return Card(features={"gemm": Turns})


def test_one_card_cannot_be_quick_for_one_listing_in_each_try(check):
    result = check(in_turn(0.95, 0.05), in_turn(0.05, 0.95), quick=True)
    assert result.verdict == "degraded"
    assert sum(card.proven.tflops for card in result.cards) < Card().tflops


def test_a_wrong_answer_in_the_try_that_does_not_count_still_fails(check):
    class WrongAtFirst(cheats.SkipsWork):
        def commit(self, **order):
            value, root = super().commit(**order)
            self.__class__ = Gemm
            return value | {"modelled_s": 9}, root

    assert check(Card(features={"gemm": WrongAtFirst}), quick=True).verdict == "fail"


class StopsMidway(Memory):
    def finish(self, leg):
        if leg == 9:
            raise Refusal("cuda-error", "The card fell off the bus.")
        return super().finish(leg)


@pytest.mark.parametrize("fault", [StopsMidway, cheats.NeverOpensLanes])
def test_the_other_cards_are_tied_anew_without_one_that_fails(check, fault):
    result = check(Card(), Card(features={"memory": fault}), Card(), quick=True)
    assert [card.verdict for card in result.cards] == ["pass", "inconclusive", "pass"]


def test_a_tie_follows_from_earlier_roots_even_where_a_leg_has_no_wave(check):
    """Otherwise a host that says that it is slow could walk each listing in turn."""

    class SaysItIsSlow(Memory):
        def pace(self, trial_s):
            return {"wave_s": 0.03}, b""

    with open_record(check(*[Card(features={"memory": SaysItIsSlow})] * 2, quick=True).record) as record:
        opening = [*record.entries("opening")][-1]
        walk, story = record.entry(opening.parents[0]).read(Commit).workload, record.blob(opening.blobs[0])
    assert walk.stride == 21
    assert len({walk.tie(leg, story) for leg in range(2, walk.legs)}) == walk.legs - 2


def test_a_card_that_slows_as_it_warms_is_named_and_does_not_take_the_others_with_it(check):
    class Warms(Memory):
        def pace(self, trial_s):
            self.card = Card(speed=1 if trial_s < 1 else 2 / 3)
            answer, self.card = super().pace(trial_s), Card(speed=2 / 3)
            return answer

    result = check(Card(), Card(features={"memory": Warms}), Card(), quick=True)
    assert [card.verdict for card in result.cards] == ["pass", "degraded", "pass"]


class SwapsWithAnotherHost(Memory):
    def commit(self, **order):
        """Over a long round the swap would be lost, were it not for the glimpse."""
        value, body = super().commit(**order)
        return value | {"modelled_s": value["modelled_s"] + 0.5}, body


@pytest.mark.parametrize(("memory", "verdict"), [(Memory, "pass"), (SwapsWithAnotherHost, "inconclusive")])
def test_hosts_that_are_checked_together_must_show_their_tables_at_one_instant(
    monkeypatch, tmp_path, memory, verdict
):
    monkeypatch.setitem(
        cases.CASES, "made", cases._host(Card(bandwidth_gbs=3200, features={"memory": memory}))
    )
    with connect("sim:honest") as one, connect("sim:made") as other:
        both = Together([(each, take_inventory(each)) for each in (one, other)], [None, None])
        result = run_check(both, None, Policy(), out=tmp_path / "r.gwr", listings=["a", "b"])
    assert [card.verdict for card in result.cards] == ["pass", verdict]
    assert gpuwitness.verify(result.record, allow_simulated=True).verdict == verdict
