import runpy
from pathlib import Path

import numpy as np
import pytest
from command import gpuwitness
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy import stats

from gpuwitness.features.identity import matching, population, statistics
from gpuwitness.features.identity.evaluate import evaluate
from gpuwitness.features.identity.outcomes import Candidate, Known, sight
from gpuwitness.features.identity.population import label, modelled_reading
from gpuwitness.features.identity.reading import READOUTS, levelled, split
from gpuwitness.workloads.die.spec import body_bytes

NOISE = np.random.default_rng(1)
LATENCIES = slice(2 * (2 * 4096 + 4 * 132), body_bytes(132) - 2 * 2 * 10 * 132)
LOST = slice(LATENCIES.stop, None)


def of(die, **changes):
    return replace(modelled_reading(die, NOISE), **changes)


def grafted(die, part, donor):
    body = bytearray(of(die).body)
    body[part] = of(donor).body[part]
    return of(die, body=bytes(body))


def test_the_pairs_of_one_product_are_those_whose_fused_score_is_the_same_cards():
    scale, one, other = matching.scale_for([of(0)]), of(1).traits(), of(2).traits()
    traits = np.stack([one + share * (other - one) for share in np.linspace(0, 1, 30, dtype=np.float32)])
    points = scale.points(traits, of(3).traits())
    expected = np.argwhere(scale.fused(traits[5:], traits[:12]) >= matching.SAME).tolist()
    assert matching.same_pairs(points[5:], points[:12]) == expected
    assert 25 < len(expected) < 25 * 12 / 2


def test_many_readings_are_grouped_by_die():
    dies = matching.find_dies({("host", key): of(key % 590) for key in range(600)})
    assert not dies.untold
    assert [group for group in dies.groups if len(group) > 1] == [
        (("host", key), ("host", key + 590)) for key in range(10)
    ]


def test_an_unknown_model_sets_its_own_scale_only_from_enough_different_dies():
    def groups(*dies):
        return matching.find_dies({key: of(die, model="Z") for key, die in enumerate(dies)}).groups

    assert groups(0, 1, 2, 3, 1) == ((0,), (1, 4), (2,), (3,))
    assert groups(0, 1, 2, 0, 1, 2) == groups(*[0] * 8) == ()
    assert len(groups(0, 1, 2, *[3] * 30)) == 4


@pytest.mark.parametrize(
    ("changes", "reason"), [({"probe": 3}, "version 3"), ({"paused": 0.5}, "busy"), ({"model": "Z"}, "'Z'")]
)
def test_what_cannot_be_compared_says_why(changes, reason):
    dies = matching.find_dies({"a": of(1), "b": of(1, **changes)})
    assert dies.groups == (("a",),)
    assert reason in dies.untold["b"]


@pytest.mark.parametrize("half", [slice(16384, 16648), slice(-2640, None)], ids=["tickets", "lost cycles"])
def test_halves_that_disagree_are_not_matched(half):
    assert "halves" in matching.find_dies({0: grafted(1, half, donor=2)}).untold[0]


@pytest.mark.parametrize(
    "part", [slice(LATENCIES.start), LATENCIES, LOST], ids=["races", "plan", "lost cycles"]
)
def test_each_part_of_a_reading_parts_two_cards(part):
    assert matching.find_dies({0: of(1), 1: grafted(1, part, donor=2)}).groups == ((0,), (1,))


def test_a_doubtful_match_is_not_forced():
    reading = of(1)

    def reason(*traits):
        nearest = tuple(Candidate(id=str(at), traits=each.tobytes()) for at, each in enumerate(traits))
        known = Known(card=0, scale=matching.scale_for([reading]), nearest=nearest)
        return sight({0: reading}, {0: known})[0].reason

    assert reason(of(1).traits(), of(2).traits()) is None
    assert "both 0 and 1" in reason(of(1).traits(), of(1).traits()).replace("1 and 0", "0 and 1")
    assert "too like" in reason(0.85 * of(1).traits() + 0.15 * of(2).traits())


def test_the_shipped_cards_are_told_apart():
    result = gpuwitness("cards", "evaluate", "--json").json
    assert (result["verdict"], result["simulated"], result["false_matches"]) == ("pass", False, 0)
    assert result["cards"] == len({each.card for each in population.reference(False)}) >= 12
    assert result["accuracy"] >= 0.99
    assert result["auc"] >= 0.995
    assert result["new_card_rate"] >= 0.9


def test_what_ships_is_what_the_whole_readings_give():
    whole = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "dies_add.py"))["whole_readings"]()
    for each, ships in zip(whole, population.reference(False), strict=True):
        assert (each.card, each.reading.id) == (ships.card, ships.reading.id)
        # A singular value decomposition's last bits follow the machine.
        np.testing.assert_allclose(ships.reading.halves(), each.reading.halves(), rtol=1e-6, atol=1e-9)


def test_the_table_of_shared_floor_plans_serves_its_own_model():
    readings = [shipped(card)[0] for card in ("6f15c886e770", "eb5ec5bbd52f", "dc14dd24eba4", "71ea8c51c38a")]
    traits = np.stack([each.traits() for each in readings])

    def shared(like):
        return matching.scale_of(list(traits), like).shares_a_plan(traits).tolist()

    assert shared(readings[0]) == [True, False, False, False]
    assert shared(replace(readings[0], model="Z")) == [False] * 4


def test_lost_cycles_have_the_narrow_reach_only_on_a_shared_floor_plan():
    readings = shipped("6f15c886e770")[0], shipped("4158ae31ab66")[0]
    scale, traits = matching.scale_for(readings), np.stack([readings[0].traits()] * 2)
    # As near as the nearest two cards that were ever read.
    split(traits)[3][1] = 0.67 * levelled(traits[0])[3] + 0.33 * levelled(readings[1].traits())[3]
    assert 0.17 < np.std(np.subtract(*levelled(traits)[3])) < 0.21
    assert scale.fused(traits, traits).min() < matching.NEW
    assert replace(scale, shared_plans=()).fused(traits, traits).min() > matching.SAME
    # A fleet's suspicion has the wide reach.
    assert len(matching.same_pairs(*[scale.points(traits, traits[0])] * 2)) == 4


@pytest.mark.parametrize(("cards", "scored"), [(3, 0), (4, 4)])
def test_as_few_cards_are_scored_as_identify_can_match(cards, scored):
    readings = {(card, copy): of(card, model="Z") for card in range(cards) for copy in "ab"}
    result = evaluate([label(reading, f"{card:012x}") for (card, _), reading in readings.items()])
    assert result.cards == len(matching.find_dies(readings).groups) == scored


def test_one_reading_is_mostly_enough_to_enrol_a_real_card():
    readings = {(each.card, each.reading.id): each.reading for each in population.reference(False)}
    own, others = [], []
    for alike in matching.by_series(readings):
        traits = np.stack([reading.traits() for reading in alike.values()])
        cards = np.array([card for card, _ in alike])
        fused = matching.scale_for([*alike.values()]).fused(traits, traits)
        own += [*fused[np.triu(cards[:, None] == cards, 1)]]
        others += [*fused[np.triu(cards[:, None] != cards, 1)]]
    same = sum(score >= matching.SAME for score in own)
    print(f"{same} of {len(own)} pairs, the least at {min(own):.3f}; two cards at most {max(others):.3f}")
    # A hot card with a shared floor plan gets "cannot tell" against one of its rested readings.
    assert same == len(own) - 1
    assert max(others) < matching.NEW < min(own)


def shipped(card):
    return [each.reading for each in population.reference(False) if each.card == card]


def nearest_and_furthest(readout):
    """How near two cards with one floor plan lie, and how far heat moved any card.

    A card's first three readings are rested, and its fourth follows a minute of load.
    """
    plans, rested, moved = [], [], []
    for card in dict.fromkeys(each.card for each in population.reference(False)):
        readouts = levelled(np.stack([each.traits() for each in shipped(card)]))
        plans.append(readouts[2].mean(0))
        clocks = readouts[READOUTS.index(readout)]
        rested.append(clocks[:3].mean(0))
        moved += [(len(plans) - 1, np.std(hot - rested[-1])) for hot in clocks[3:4]]
    plans, rested = np.array(plans), np.array(rested)
    one_plan = (np.std(plans[:, None] - plans, -1) <= matching.PLAN_REACH) & ~np.eye(len(plans), dtype=bool)
    nearest = np.std(rested[:, None] - rested, -1)[one_plan].min()
    print(readout)
    print(f"Cards by how many others have their plan: {np.bincount(one_plan.sum(1))}; nearest {nearest:.2f}")
    print("Moved, and whether shared:", sorted(f"{far:.2f} {one_plan[at].any()}" for at, far in moved))
    return nearest, max(far for _, far in moved)


@pytest.mark.parametrize("readout", ["per_sm", "lost_cycles"])
def test_heat_moved_the_shipped_cards_less_than_the_narrow_reach(readout):
    nearest, furthest = nearest_and_furthest(readout)
    assert furthest < matching.NARROW_REACH < nearest


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"shared_plans": (bytes(4),)}, "wrong length"),
        ({"shared_plans": (np.full(132, np.nan, "<f4").tobytes(),)}, "not numbers"),
        ({"spreads": (1, 1, 1)}, "another version"),
    ],
)
def test_a_scale_that_does_not_fit_its_reading_is_refused(changes, reason):
    scale = replace(matching.scale_for([of(0)]), **changes)
    with pytest.raises(ValueError, match=reason):
        sight({0: of(0)}, {0: Known(card=0, scale=scale, nearest=())})


def test_a_floor_plan_is_shared_only_by_cards_that_differ():
    def shared(*more):
        return matching.scale_of([each.traits() for each in (*map(of, range(4)), *more)], of(0)).shared_plans

    twins = [grafted(die, LATENCIES, donor=1) for die in (7, 8)]
    assert (len(shared(of(1), of(1))), len(shared(*twins))) == (0, 1)


def test_cards_read_on_two_days_are_reported_apart():
    labelled = [label(of(card, taken="2026-01-01T23:00"), f"{card:012x}") for card in range(5) for _ in "ab"]
    assert evaluate(labelled).findings[-1].code == "one-day"
    # The last has changed, though its two later readings agree.
    later = [label(of(die, taken="2026-01-02"), f"{card:012x}") for card, die in ((0, 0), (1, 9), (1, 9))]
    message = evaluate(labelled + later).findings[-1].message
    assert ("or more: 2." in message, "1 of 3 later" in message) == (True, True)


def test_evaluation_sees_wrong_labels():
    labelled = [label(of(card), f"{card:012x}") for card in range(12) for _ in range(3)]
    good = evaluate(labelled)
    assert (good.verdict, good.accuracy, good.equal_error_rate, good.permutation_p) == ("pass", 1, 0, 0.0005)
    twice = evaluate(labelled + [label(of(0), "f" * 12) for _ in range(3)])
    assert (twice.verdict, twice.false_matches) == ("degraded", 6)
    mixed = evaluate([label(of(at // 3), f"{at % 12:012x}") for at in range(36)])
    assert (mixed.verdict, mixed.accuracy) == ("degraded", 0)
    assert mixed.auc < 0.6 < mixed.permutation_p


def test_a_card_that_reads_as_two_others_is_a_false_match():
    dies = [*range(5), 0, 0]
    result = evaluate([label(of(die), f"{card:012x}") for card, die in enumerate(dies) for _ in "ab"])
    assert result.false_matches == 6


def test_two_of_a_models_four_cards_that_read_as_one_are_not_left_out():
    dies = 20, 21, 22, 22
    result = evaluate(
        [label(of(die, model="Z"), f"{card:012x}") for card, die in enumerate(dies) for _ in "ab"]
    )
    assert (result.cards, result.false_matches) == (4, 4)


def test_an_empty_population_says_what_it_lacks(tmp_path):
    (tmp_path / "none").touch()
    ran = gpuwitness("cards", "evaluate", "none", "--json")
    assert [ran.code, *map(ran.json.get, ("cards", "accuracy", "auc", "false_matches"))] == [
        4,
        0,
        *[None] * 3,
    ]
    assert "needs 12 cards" in ran.json["findings"][0]["message"]


def test_nothing_simulated_ships():
    assert not any(each.reading.simulated for each in population.reference(False))


def test_the_picture(tmp_path):
    ran = gpuwitness("cards", "evaluate", "--simulated", "--picture", "p.png")
    assert "pass (simulated)" in ran.out
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "p.png").write_text("mine")
    assert gpuwitness("cards", "evaluate", "--simulated", "--picture", "p.png").code == 2
    assert (tmp_path / "p.png").read_text() == "mine"


@given(*[st.lists(st.integers(0, 9), min_size=1, max_size=9).map(np.array)] * 2)
def test_auc_and_equal_error_rate_follow_their_definitions(genuine, impostor):
    assert statistics.auc(genuine, impostor) == pytest.approx(
        (np.sign(genuine[:, None] - impostor).mean() + 1) / 2
    )
    least = min(max((genuine < at).mean(), (impostor >= at).mean()) for at in range(11))
    assert statistics.equal_error_rate(genuine, impostor) == pytest.approx(least)


@pytest.mark.parametrize("hits", [0, 5, 18])
def test_intervals_are_scipys(hits):
    assert statistics.interval(hits, 18) == pytest.approx(tuple(stats.binomtest(hits, 18).proportion_ci()))


def test_capacity_counts_independent_bits_not_copies():
    assert 45 < statistics.capacity_bits(np.repeat(NOISE.normal(size=(200, 50)), 6, axis=1)) < 55
