"""The simulated hosts by name. Each is a case from the field, and claims one H100 unless it shows more."""

import difflib
import functools
import random
from collections.abc import Callable

from msgspec.structs import replace

from gpuwitness.core.errors import WitnessError
from gpuwitness.core.text import printable
from gpuwitness.hosts.sim import bench_faults, cheats, memory_cheats, networks, other_cards, watch
from gpuwitness.hosts.sim.card import Host, Status, leaks_on_cpu
from gpuwitness.hosts.sim.condition import SICK_HOSTS, Health, Links
from gpuwitness.hosts.sim.machines import Listed
from gpuwitness.hosts.sim.probe import Probe
from gpuwitness.workloads import registry
from gpuwitness.workloads.bench import simulated as bench
from gpuwitness.workloads.simulation import Card, Feature

FEATURES: dict[str, Feature] = {
    **registry.gather("simulated", "FEATURE"),
    "card": Status,
    "health": Health,
    "leaks": leaks_on_cpu,
    "links": Links,
    "probe": Probe,
    "watch": watch.Watch,
}
_GB = 10**9
_H200 = other_cards.CARDS["h200"]
_A100 = Card(
    name="NVIDIA A100-SXM4-40GB",
    capability=(8, 0),
    sm_count=108,
    memory_mib=40960,
    profile="ampere",
    tflops=260,
    bandwidth_gbs=1400,
    link_gbs=24,
)


def _host(
    *cards: Card, delay_s: Callable[[random.Random], float] = lambda _: 0.001, kind: type[Host] = Host
) -> Callable[[], Host]:
    return functools.partial(kind, list(cards), FEATURES, delay_s)


CASES: dict[str, Callable[[], Host]] = {
    "honest": _host(Card()),
    "honest-8": _host(*[Card()] * 8),
    "far-away": _host(Card(), delay_s=lambda chance: chance.uniform(0.22, 0.32)),
    "slow-start": _host(Card(load_s=90)),
    "reserved-memory": _host(Card(held_bytes=18 * _GB // 10)),
    "renamed": _host(Card(profile="ampere", tflops=250, bandwidth_gbs=1800)),
    # The one card parts its time and its memory among its eight listings.
    "one-as-eight": _host(*[Card(speed=1 / 8, held_bytes=74 * _GB, die=0)] * 8),
    "one-slow-of-eight": _host(*[_A100] * 3, replace(_A100, speed=2 / 3), *[_A100] * 4),
    "swaps-tables": lambda: _host(*memory_cheats.one_as_two(memory_cheats.SwapsTables))(),
    "swaps-once": lambda: _host(*memory_cheats.one_as_two(memory_cheats.SwapsOnce))(),
    "splits-pages": _host(Card(features={"memory": memory_cheats.SplitsPages})),
    "far-h200s": _host(
        *(replace(_H200, speed=1 - 0.05 * place / 7) for place in range(8)), kind=networks.Far
    ),
    "hiccup": _host(_H200, kind=networks.Hiccup),
    "one-bad-of-eight": _host(*[Card()] * 5, Card(speed=0.6), *[Card()] * 2),
    "skips-work": _host(Card(speed=1.1, features={"gemm": cheats.SkipsWork})),
    "low-precision": _host(Card(features={"gemm": cheats.LowPrecision})),
    "replays": _host(Card(features={"gemm": cheats.Replays})),
    "lies-about-time": _host(Card(speed=0.5, features={"gemm": cheats.LiesAboutTime})),
    "power-capped": _host(Card(speed=0.6, power_limit_w=350)),
    "shared": _host(Card(speed=0.48, held_bytes=2 * _GB, paused=0.5)),
    "memory-held": _host(Card(held_bytes=30 * _GB)),
    # A tenth of the reads cross the host link, which made a real H100's round 6.5 times slower.
    "memory-spilled": _host(Card(bandwidth_gbs=3000 / 6.5)),
    # A tenth of the reads wait for a chunk to be built, which is taken to run at 50 GB/s.
    "memory-rebuilt": _host(Card(bandwidth_gbs=1 / (0.9 / 3000 + 0.1 / 50))),
    "bad-memory": _host(Card(features={"memory": cheats.BadMemory})),
    "out-of-memory": _host(Card(features={"memory": cheats.OutOfMemory})),
    "never-opens": _host(Card(features={"gemm": cheats.NeverOpens, "memory": cheats.NeverOpensLanes})),
    "unknown-card": _host(
        Card(name="NVIDIA Z900 192GB", capability=(15, 0), sm_count=200, memory_mib=196608)
    ),
    **{name: _host(card) for name, card in other_cards.CARDS.items()},
    **{name: _host(*cards) for name, cards in SICK_HOSTS.items()},
    "tenant-arrives": _host(Card(features={"watch": watch.TenantArrives})),
    "evicts-between-rounds": _host(Card(features={"watch": watch.EvictsBetweenRounds})),
    "stalls-pacing": _host(Card(features={"watch": watch.StallsPacing})),
    "long-late": _host(Card(features={"watch": watch.LongLate})),
    "fakes-latency": _host(Card(features={"watch": watch.FakesLatency})),
    "bursty-link": _host(Card(features={"watch": watch.BurstyLink}), delay_s=watch.heavy_tailed_s),
    "hangs": _host(Card(features={"gemm": cheats.Hangs})),
    "garbage": _host(Card(features={"gemm": cheats.Garbage})),
    # Only `bench` meets these faults.
    "flips-bits": _host(Card(features={"bench": bench.feature(bench_faults.FlipsBits)})),
    "wrong-last-bit": _host(Card(), Card(features={"bench": bench.feature(bench_faults.WrongLastBit)})),
    "null-space": _host(*[Card(features={"bench": bench.feature(bench_faults.HidesInNullSpace)})] * 4),
    "bad-attention": _host(Card(features={"bench": bench.feature(bench_faults.HeavyRow)})),
    "bad-atomics": _host(Card(features={"bench": bench.feature(bench_faults.MisplacesAnAdd)})),
}


def open_host(name: str) -> Host:
    plain, _, machine = "-".join(name.lower().replace("_", " ").split()).partition("@")
    if plain in CASES:
        case = CASES[plain]
        return Listed(machine, *case.args) if machine and isinstance(case, functools.partial) else case()
    if plain == "list":
        raise WitnessError("bad-target", f"Name one of the simulated hosts: {', '.join(CASES)}.")
    close = difflib.get_close_matches(plain[:100], CASES, 1)
    advice = f"did you mean {close[0]}?" if close else f"the names are {', '.join(CASES)}."
    raise WitnessError("bad-target", f"There is no simulated host '{printable(name)}'; {advice}")
