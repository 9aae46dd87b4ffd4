"""Each witness catches a fault that another misses."""

import contextlib
import random

import msgspec
import pytest

import gpuwitness
from gpuwitness.arithmetic import designs
from gpuwitness.core.policy import Policy
from gpuwitness.core.refusal import Refusal
from gpuwitness.features.bench import exact, freivalds, plan
from gpuwitness.features.bench.observations import Output
from gpuwitness.hosts.sim import bench_faults
from gpuwitness.hosts.sim.card import Card
from gpuwitness.workloads.bench.feature import Bench
from gpuwitness.workloads.bench.machine import Engine
from gpuwitness.workloads.bench.simulated import SimulatedMachine, feature
from gpuwitness.workloads.bench.spec import Atomics, Attention, Copy, Product

SEED = plan.COMMON_SEED
TINY = Product(seed=SEED, format="fp16", side=32, depth=64)
PRODUCT = Product(seed=SEED, format="fp16", side=128, depth=256)
FP8 = Product(seed=SEED, format="e4m3", side=32, depth=256)
ATTENTION = Attention(seed=SEED, side=64, depth=32)
FLOATS, WHOLE = (Atomics(seed=SEED, side=32, depth=16, values=each) for each in ("floats", "whole"))
HOPPER = designs.design("hopper", "fp16")
A100 = {"name": "NVIDIA A100-SXM4-80GB", "capability": (8, 0), "memory_mib": 81920, "profile": "ampere"}


def codes(result):
    return {finding.code for finding in result.findings}


def over(measurement):
    return {guard.name for guard in measurement.guards if guard.residual > guard.tolerance}


def acquire(bench, workload):
    order = msgspec.to_builtins(workload) | {"design": list(msgspec.structs.astuple(HOPPER))}
    return bench.acquire(**order, room=4)[1]


def lying(step, change):
    """An H100 that passes its answer to one step through `change`."""

    class Liar:
        def __init__(self, card):
            self.honest = feature()(card)

        def __getattr__(self, name):
            call = getattr(self.honest, name)
            return (lambda **arguments: change(*call(**arguments))) if name == step else call

    return Card(features={"bench": Liar})


def test_an_honest_card_passes_live_and_offline_with_exact_labels(honest):
    measurements = {each.name: each for each in honest.cards[0].measurements}
    assert honest.verdict == "pass"
    assert {each.format for each in measurements.values()} == {"fp16", "bf16", "tf32", "e4m3", None}
    assert [name for name, each in measurements.items() if each.stability != "bit-stable"] == [
        "atomics of floats"
    ]
    assert 0 < measurements["atomics of floats"].divergence < 1e-3
    assert measurements["bf16 product 128"].rate == pytest.approx(Card().tflops)
    assert measurements["memory copy"].rate == pytest.approx(Card().bandwidth_gbs)
    for guard in (guard for each in measurements.values() for guard in each.guards if guard.floor):
        assert guard.floor / 2 < guard.residual < 2 * guard.floor
    again = gpuwitness.verify(honest.record, allow_simulated=True)
    assert (again.verdict, again.cards) == ("pass", honest.cards)
    recomputed = {claim.source for claim in again.claims if claim.label == "recomputed"}
    assert recomputed == {"tiles/1/wrong", "checksums/1/checksums/residual"}


def test_every_one_of_a_thousand_flips_is_caught_and_placed():
    machine = bench_faults.FlipsBits(SimulatedMachine(Card()), every=2, chance=random.Random(1))
    bench, output, by_freivalds = Bench(machine), Output(0, TINY, HOPPER), []
    for trial in range(1000):
        # The flip falls in the committed output and in its repeat by turns.
        machine.runs = trial % 2
        bands = acquire(bench, TINY)
        if trial % 20 == 0:
            seed = freivalds.probe_seed(TINY, bands)
            residuals = freivalds.residuals(TINY, HOPPER, seed, bench.sketch(seed.hex())[1])
            by_freivalds.append(freivalds.decision(residuals, 1) == "wrong")
        repeated = bench.repeat(1, 0)[1]
        assert repeated[: len(bands)] != bands
        (fault,) = exact.listed_differences(output, repeated[len(bands) :]).faults
        assert (fault.run, fault.row, fault.column, *fault.bits) == (trial % 2, *machine.flipped[trial])
    assert 0 < sum(by_freivalds) < len(by_freivalds)


def test_a_soak_names_every_wrong_element_and_bit(run):
    machines = []

    def fault(machine):
        machines.append(bench_faults.FlipsBits(machine, every=9))
        machines[0].runs = 3
        return machines[0]

    result = run(fault, soak_s=10)
    soak = result.cards[0].soak
    assert (result.verdict, soak.errors) == ("fail", len(machines[0].flipped))
    assert [(each.row, each.column, *each.bits) for each in soak.faults] == machines[0].flipped
    assert "bit {2} at row {0}, column {1}".format(*machines[0].flipped[0]) in result.findings[0].message
    assert gpuwitness.verify(result.record, allow_simulated=True).cards == result.cards


def test_a_run_that_writes_nothing_cannot_pass_on_the_last_one_s_output(run):
    class Idles(bench_faults.Faulty):
        @contextlib.contextmanager
        def product(self, *arguments):
            with self.machine.product(*arguments) as engine:
                turns = iter([engine.run] * 3)
                yield Engine(lambda: next(turns, lambda: self._spend(1, 1))(), True)

    (measurement,) = run(Idles, workloads=[TINY]).cards[0].measurements
    assert (measurement.verdict, measurement.faults[0].run) == ("fail", 3)


def test_a_bit_that_is_always_wrong_is_placed_by_a_second_card(run):
    result = run("wrong-last-bit", workloads=[PRODUCT])
    assert [card.verdict for card in result.cards] == ["pass", "fail"]
    (bad,) = result.cards[1].measurements
    assert (bad.stability, over(bad)) == ("bit-stable", set())
    assert [(each.row, each.column, each.bits) for each in bad.faults] == [(21, 13, (0,))]


def test_the_null_space_beats_a_fixed_probe_and_four_witnesses_but_not_ours(run):
    cheat = Bench(bench_faults.HidesInNullSpace(SimulatedMachine(Card())))
    acquire(cheat, PRODUCT)
    fixed = freivalds.residuals(PRODUCT, HOPPER, bytes.fromhex(SEED), cheat.sketch(SEED)[1])
    assert freivalds.decision(fixed, Policy().residual) == "accept"

    result = run("null-space", workloads=[PRODUCT])
    measurements = [card.measurements[0] for card in result.cards]
    assert (len(measurements), len({each.digest for each in measurements})) == (4, 1)
    assert all(each.verdict == "fail" and 0.3 < each.guards[0].residual < 0.7 for each in measurements)


class SpoilsOneStep(bench_faults.WrongLastBit):
    """Adds 100 to one score, or else to one output."""

    columns = ATTENTION.side

    def spoil(self, c):
        if c.columns == self.columns:
            c.buffer.data.view("f4")[70] += 100


class SpoilsMixing(SpoilsOneStep):
    columns = ATTENTION.depth


@pytest.mark.parametrize(
    ("host", "guard"), [("bad-attention", "row sums"), (SpoilsOneStep, "scores"), (SpoilsMixing, "mixing")]
)
def test_a_consistent_fault_in_attention_is_caught_by_its_own_guard(run, host, guard):
    (measurement,) = run(host, workloads=[ATTENTION]).cards[0].measurements
    assert (measurement.verdict, measurement.stability, over(measurement)) == ("fail", "bit-stable", {guard})


def test_a_consistent_fault_in_atomics_is_caught_though_the_total_is_right(run):
    every_tile = msgspec.structs.replace(plan.SMALL, draws=256)
    floats, whole = run("bad-atomics", workloads=[FLOATS, WHOLE], size=every_tile).cards[0].measurements
    assert (floats.verdict, over(floats)) == ("fail", {"checksums"})
    assert floats.divergence < 1e-3
    assert (whole.stability, [(each.row, each.column) for each in whole.faults]) == (
        "bit-stable",
        [(3, 4), (3, 5)],
    )


def test_a_link_that_drops_a_byte_fails(run):
    class Lossy(bench_faults.Faulty):
        @contextlib.contextmanager
        def link(self, size):
            with self.machine.link(size) as link:
                yield link._replace(upload=lambda target: (link.upload(target), target.data[::32].fill(0)))

    copies = [Copy(seed=SEED, side=32, route=route) for route in ("memory", "upload")]
    assert [each.verdict for each in run(Lossy, workloads=copies).cards[0].measurements] == ["pass", "fail"]


def test_fp8_is_rejected_repaired_and_witnessed_again(run):
    result = run(Card(), workloads=[FP8])
    coarse, repaired = result.cards[0].measurements
    assert (result.verdict, codes(result)) == ("pass", {"repaired"})
    assert (over(coarse), over(repaired)) == ({"product"}, set())
    stages = "acquire witness witness decide repair witness witness decide"
    assert " ".join(step.stage for step in coarse.transcript) == stages
    decisions = [step.outcome for step in coarse.transcript if step.stage == "decide"]
    assert decisions == ["reject: too-coarse", "accept"]


def test_the_reader_s_policy_caps_the_tolerance_and_cannot_widen_it(run):
    lenient = run(Card(), workloads=[FP8], policy=Policy(residual=1))
    assert (lenient.verdict, len(lenient.cards[0].measurements)) == ("pass", 1)
    strict = gpuwitness.verify(lenient.record, allow_simulated=True)
    assert (strict.verdict, strict.findings[0].code) == ("inconclusive", "too-coarse")
    assert run("bad-atomics", workloads=[FLOATS], policy=Policy(residual=1)).verdict == "fail"


def refuse(value, body):
    raise Refusal("out-of-memory", "No room.")


@pytest.mark.parametrize(
    ("card", "verdict", "code"),
    [
        (Card(profile="ampere"), "inconclusive", "near-miss"),
        (Card(name="NVIDIA Z1", capability=(15, 0), profile="ampere"), "inconclusive", "near-miss"),
        (lying("acquire", lambda value, body: (value, body[::-1])), "fail", "bad-proof"),
        (lying("acquire", lambda value, body: (value, b"")), "fail", "bad-proof"),
        (lying("open", lambda value, body: (value, bytes(len(body)))), "fail", "bad-proof"),
        (lying("sketch", lambda value, body: (value, body[:-3])), "fail", "large-residual"),
        (lying("repeat", lambda value, body: (value, body[::-1])), "inconclusive", "not-repeatable"),
        (
            lying("repeat", lambda v, body: (v | {"differences": 2}, body + b"\xff" * 21)),
            "inconclusive",
            "not-repeatable",
        ),
        (lying("repeat", lambda value, body: (value | {"durations_s": [0]}, body)), "error", "bad-frame"),
        (lying("open", refuse), "inconclusive", "unproven"),
        (lying("sketch", refuse), "inconclusive", "unproven"),
        (lying("acquire", refuse), "inconclusive", "out-of-memory"),
    ],
)
def test_only_proof_accuses_and_nothing_unproven_passes(run, card, verdict, code):
    result = run(card, workloads=[TINY])
    assert result.verdict == verdict
    assert code in codes(result)
    assert gpuwitness.verify(result.record, allow_simulated=True).verdict == verdict


def test_an_older_card_is_held_to_its_own_design_and_formats(run):
    result = run(Card(), Card(**A100), workloads=[TINY, FP8, WHOLE])
    assert result.verdict == "pass"
    assert [len(card.measurements) for card in result.cards] == [4, 2]
    assert len({card.measurements[0].digest for card in result.cards}) == 2


def test_a_published_design_accuses_only_a_card_that_disagrees_with_itself(run):
    def a100(fault):
        return Card(**A100, features={"bench": feature(fault)})

    steady = run(a100(bench_faults.WrongLastBit), Card(**A100), workloads=[PRODUCT])
    assert (steady.verdict, codes(steady)) == ("inconclusive", {"near-miss", "outputs-differ"})
    rebuilt = gpuwitness.bench("cpu", source=steady.record, out=f"{steady.record}.cpu")
    assert (rebuilt.verdict, codes(rebuilt)) == ("inconclusive", {"outputs-differ"})
    flips = a100(lambda machine: bench_faults.FlipsBits(machine, every=2, chance=random.Random(1)))
    assert run(flips, workloads=[PRODUCT]).verdict == "fail"


def test_attention_with_its_weights_tipped_by_a_last_place_is_only_near(run):
    class Tipped(bench_faults.Faulty):
        def softmax(self, scores, weights):
            self.machine.softmax(scores, weights)
            weights.buffer.data.view("u2")[:] += 1

    found = codes(run(Tipped, workloads=[ATTENTION]))
    assert ("near-miss" in found, "wrong-answer" in found) == (True, False)


def test_a_soak_that_ends_early_does_not_pass(run):
    card = lying("soak", lambda value, body: (value | {"samples": value["samples"][:1]}, body))
    assert codes(run(card, soak_s=3)) == {"unproven"}


def test_a_slow_batch_counts_in_the_rate(run):
    def dips(value, body):
        first, *rest = value["durations_s"]
        return value | {"durations_s": [first * (len(rest) + 2), *rest]}, body

    steady, dipping = (run(card, workloads=[TINY]) for card in (Card(), lying("repeat", dips)))
    assert dipping.cards[0].measurements[0].rate == pytest.approx(steady.cards[0].measurements[0].rate / 2)
