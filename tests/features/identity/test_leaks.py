import sys
from pathlib import Path

import numpy as np
import pytest
from command import gpuwitness as run
from stored import verify_stored

import gpuwitness
from gpuwitness.evidence.journal import Journal
from gpuwitness.features.identity.leaks import LEAKS
from gpuwitness.worker import leaks
from gpuwitness.workloads.simulation import Card

NOISE = np.random.default_rng(0)


@pytest.fixture
def torch():
    """On one thread, in the simulated host's thread too: on a busy machine more would only spin."""
    torch = pytest.importorskip("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch
    torch.set_num_threads(before)


def test_every_operator_runs_on_cpu_torch_in_both_modes(torch):
    ran = run("leaks", "sim:honest", "--json")
    assert (ran.code, ran.json["simulated"]) == (0, True)
    assert [each["name"] for each in ran.json["operators"]] == list(leaks.OPERATORS)
    assert all(
        each["deterministic"]["shown"] == "repeatable" and each["cost"] for each in ran.json["operators"]
    )
    assert not torch.are_deterministic_algorithms_enabled()


def test_deterministic_mode_is_on_just_when_asked_for(torch, monkeypatch):
    seen = []

    def watched(operators, *inputs):
        seen.append(torch.are_deterministic_algorithms_enabled())
        return operators.index_add(*inputs)

    monkeypatch.setitem(leaks.OPERATORS, "watched", (leaks.Operators.terms, watched))
    for deterministic in (True, False):
        leaks.Leaks("cpu", bins=64).measure("watched", deterministic, 1)
        assert seen[-1] is deterministic


def test_the_inputs_expose_another_order_of_addition(torch, monkeypatch):
    def shuffled(operators, places, terms):
        order = torch.randperm(len(places))
        return operators.index_add(places[order], terms[order])

    monkeypatch.setitem(leaks.OPERATORS, "shuffled", (leaks.Operators.terms, shuffled))
    worker = leaks.Leaks("cpu", bins=1024)
    assert worker.measure("index_add", False, 20, "nothing", 1)[0]["varied"] == 0
    value, body = worker.measure("shuffled", False, 20, "output")
    assert value["varied"] > 0.1
    assert len(set(body[:1024])) > 10


class Modelled:
    """index_add gives the die away, scatter_add is only noise, and the rest never change."""

    def __init__(self, card):
        self.own = np.random.default_rng(card.die).normal(0, 20, 400)

    def prepare(self):
        return {"torch": "modelled"}, b""

    def measure(self, operator, deterministic, **_):
        varies = not deterministic and operator in ("index_add", "scatter_add")
        signature = varies * (NOISE.normal(0, 10, 400) + self.own * (operator == "index_add"))
        return {"varied": varies / 2, "call_s": 1 + 2 * deterministic}, signature.astype(np.int8).tobytes()


@pytest.mark.parametrize(
    ("names", "shown"),
    [("A", ["varies"] * 2), ("ABC", ["varies"] * 2), ("AAA", ["identifies", "not-identified"])],
)
def test_only_several_cards_of_a_model_show_that_an_output_identifies(rent, names, shown):
    result = gpuwitness.leaks(rent(*(Card(name=name, features={"leaks": Modelled}) for name in names)))
    assert [each.stock.shown for each in result.operators[:3]] == [*shown, "repeatable"]
    assert (result.operators[0].deterministic.shown, result.operators[0].cost) == ("repeatable", 3)
    assert gpuwitness.verify(result.record, allow_simulated=True).operators == result.operators


def test_a_record_with_no_runs_does_not_pass():
    Journal("empty.gwr", LEAKS, simulated=True).seal()
    assert gpuwitness.verify("empty.gwr", allow_simulated=True).verdict == "inconclusive"


@pytest.mark.parametrize(("sample", "shown"), [("leaks-1", "identifies"), ("leaks-1-one-card", "repeatable")])
def test_version_1_of_the_record_still_verifies(sample, shown):
    result = verify_stored(Path(__file__).parent / "samples" / f"{sample}.gwr")
    assert (result.verdict, result.operators[0].stock.shown) == ("pass", shown)


def test_a_host_without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    ran = run("leaks", "sim:honest", "--json")
    assert (ran.code, ran.json["findings"][0]["code"]) == (2, "no-torch")


@pytest.mark.gpu
def test_index_add_varies_on_a_real_card_unless_deterministic(real_device):
    worker = leaks.Leaks.on_card(real_device)
    assert worker.measure("index_add", False, 50)[0]["varied"] > 0
    assert worker.measure("index_add", True, 50)[0]["varied"] == 0
