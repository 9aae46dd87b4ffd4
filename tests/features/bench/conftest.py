import functools
import itertools

import pytest

import gpuwitness
from gpuwitness.core.policy import Policy
from gpuwitness.features.bench import plausible
from gpuwitness.features.bench.run import run_bench
from gpuwitness.hosts.link import ThreadLink
from gpuwitness.hosts.session import Session
from gpuwitness.hosts.sim import cases
from gpuwitness.hosts.sim.card import Card, Host
from gpuwitness.workloads.bench import simulated as bench


@pytest.fixture(scope="session")
def honest(tmp_path_factory):
    return gpuwitness.bench("sim:honest", out=tmp_path_factory.mktemp("bench") / "honest.gwr")


@pytest.fixture
def any_workload(monkeypatch):
    """For tests of the witnesses, which need only one small output and not the whole plan."""
    monkeypatch.setattr(plausible, "unplanned", lambda *_: ())


@pytest.fixture
def run(tmp_path, any_workload):
    """Benchmarks a host by name, or one of these cards. A fault stands for an H100 that has it."""
    numbers = itertools.count()

    def run(*cards, policy=None, **options):
        if isinstance(cards[0], str):
            host = functools.partial(cases.open_host, cards[0])
        else:
            cards = [
                each if isinstance(each, Card) else Card(features={"bench": bench.feature(each)})
                for each in cards
            ]
            host = functools.partial(Host, cards, cases.FEATURES, lambda _: 0.001)
        with Session(ThreadLink(host), "sim:test", simulated=True) as session:
            return run_bench(session, policy or Policy(), out=tmp_path / f"{next(numbers)}.gwr", **options)

    return run
