"""Whole watches, on simulated hosts and the software card."""

import gc
import itertools
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from command import gpuwitness as run
from stored import verify_stored

import gpuwitness
from gpuwitness.core import clock
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.refusal import Refusal
from gpuwitness.evidence.sealing import seal_leftover
from gpuwitness.features.watch import run as runner
from gpuwitness.features.watch.ask import Task, ask_round
from gpuwitness.features.watch.run import require_fair_length
from gpuwitness.hosts.inventory import take_inventory
from gpuwitness.hosts.session import Session, connect
from gpuwitness.hosts.sim import cases, watch
from gpuwitness.hosts.sim.card import Status
from gpuwitness.workloads import lottery
from gpuwitness.workloads.argon2.simulated import Argon2
from gpuwitness.workloads.gemm import card as gemm
from gpuwitness.workloads.gemm.simulated import Gemm as SimulatedGemm
from gpuwitness.workloads.gemm.spec import Gemm
from gpuwitness.workloads.memory.layout import CHUNK_BYTES
from gpuwitness.workloads.memory.simulated import Memory
from gpuwitness.workloads.simulation import Card
from gpuwitness.workloads.size import SMALL
from gpuwitness.workloads.vdf.simulated import Vdf as SimulatedVdf
from gpuwitness.workloads.vdf.spec import Vdf


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def watched(name, probe="argon2", rounds=35, **options):
    """Every watch here is also verified, and must come out the same."""
    options = {"round_time": None if probe == "memory" else 0.5, **options}
    result = gpuwitness.watch(f"sim:{name}", probe=probe, rounds=rounds, **options)
    again = gpuwitness.verify(result.record, allow_simulated=True)
    assert (again.verdict, again.cards, again.gap_s) == (result.verdict, result.cards, result.gap_s)
    return result


def codes(result):
    return {finding.code for finding in result.findings}


@pytest.fixture
def host(monkeypatch):
    def make(*cards, **features):
        monkeypatch.setitem(cases.CASES, "made", cases._host(*cards, Card(features=features)))
        return "made"

    return make


@pytest.mark.parametrize("probe", ["gemm", "argon2", "vdf", "memory"])
def test_each_probe_is_quiet_until_a_tenant_arrives(probe):
    seen = []
    result = watched("tenant-arrives", probe, on_round=seen.append)
    quiet = [each.verdict for each in seen if 0 < each.cards[0].rounds <= 6]
    assert (quiet, result.verdict) == (["pass"] * 6, "degraded")
    assert result.cards[0].first_alarm_round - result.cards[0].on_time == 26


def test_eviction_is_caught_beside_ones_own_job_and_the_report_says_what_could_hide():
    assert "alarm" in codes(watched("evicts-between-rounds", "memory", memory="2GiB"))
    card = watched("honest", "memory", rounds=1).cards[0]
    # An H100's link and its building bring back 147 GB/s, and the round reaches 86% of the pages.
    assert card.hidden_gib == pytest.approx(card.deadline_s * 147e9 / 0.86 / 2**30, rel=0.02)


@pytest.mark.parametrize(
    ("probe", "test"), [("argon2", "fixed-sample"), ("argon2", "fixed-time"), ("gemm", "fixed-time")]
)
def test_a_lottery_finds_a_slowed_card_late(host, probe, test):
    class Slowed(watch.Watch):
        def slowed(self, number, work_s):
            return work_s * (8 if number >= watch.CHANGE_ROUND else 1)

    rounds = 9 if probe == "gemm" else 33
    result = watched(
        host(watch=Slowed), probe, rounds, lottery=test, slowdown="400%", false_alarm=1e-4, miss=1e-4
    )
    assert result.cards[0].on_time == 7
    assert result.verdict == ("inconclusive" if probe == "gemm" else "degraded")


def test_a_bad_link_raises_no_alarm(host):
    class Congested(watch.Watch):
        def link_s(self, number):
            return 5.0 * (number >= 5)

    assert watched("bursty-link", rounds=60).cards[0].alarms == 0
    result = watched(host(watch=Congested))
    assert (result.verdict, result.cards[0].score) == ("inconclusive", 0)


def test_a_far_links_jitter_does_not_make_memory_slow(host):
    # Each pacing round meets the link at its worst, and each control at its best.
    class Jittery(watch.Watch):
        def round(self, number, step, order):
            value, body = super().round(number, step, order)
            return value | {"modelled_s": value["modelled_s"] + (0.22 if step == "control" else 0.32)}, body

    assert "slow-from-the-start" not in codes(watched(host(watch=Jittery), "memory", rounds=2))
    assert "slow-from-the-start" in codes(watched("shared", "memory", rounds=1))


def test_a_shared_card_cannot_pass_by_holding_back_its_first_controls(host):
    class Sly(watch.Watch):
        def round(self, number, step, order):
            value, body = super().round(number, step, order)
            extra_s = value["modelled_s"] if step == "commit" else 0.7 * (order["wait_s"] == 0)
            return value | {"modelled_s": value["modelled_s"] + extra_s}, body

    result = watched(host(watch=Sly), "gemm", rounds=2)
    assert (result.verdict, result.cards[0].on_time, "slow-link" in codes(result)) == (
        "inconclusive",
        2,
        True,
    )


@pytest.mark.parametrize(("held", "gaps"), [("opening", 6), ("control", 3)])
def test_time_spent_holding_back_an_untimed_reply_is_a_gap(host, held, gaps):
    """The openings of the three pacing rounds are held back too."""

    class Stalls(watch.Watch):
        def round(self, number, step, order):
            value, body = super().round(number, step, order)
            return value | {"modelled_s": value["modelled_s"] + 20 * (step == held and number > 2)}, body

        def open(self, **order):
            return {"modelled_s": 20 * (held == "opening")}, super().open(**order)[1]

    result = watched(host(watch=Stalls), rounds=3)
    assert (result.verdict, result.cards[0].on_time, result.gaps) == ("inconclusive", 3, gaps)


def test_a_table_smaller_than_was_asked_for_does_not_pass(monkeypatch):
    monkeypatch.setitem(cases.CASES, "made", cases._host(Card(held_bytes=77 << 30)))
    assert "short-memory" in codes(watched("made", "memory", rounds=1, memory="4GiB"))
    assert "short-memory" not in codes(watched("made", "memory", rounds=1, memory="1GiB"))


def test_the_table_leaves_room_for_what_the_binding_round_loaded(host):
    loaded = []

    class Library(SimulatedGemm):
        def prepare(self, **order):
            loaded.append(2 << 30)
            return super().prepare(**order)

    class State(Status):
        def state(self):
            return {"free_bytes": super().state()[0]["free_bytes"] - sum(loaded)}, b""

    class Table(Memory):
        def prepare(self, key, passes, chunks, lanes):
            if chunks * CHUNK_BYTES * SMALL.table_scale > State(self.card).state()[0]["free_bytes"]:
                raise Refusal("out-of-memory", "No room.")
            return super().prepare(key, passes, chunks, lanes)

    result = watched(host(gemm=Library, card=State, memory=Table), "memory", rounds=1)
    assert (result.verdict, result.gaps) == ("pass", 0)


def test_rare_hiccups_do_not_add_up(host):
    class Hiccups(watch.Watch):
        def slowed(self, number, work_s):
            return work_s * (1 + (number % 25 == 24))

    result = watched(host(watch=Hiccups), rounds=70)
    assert (result.verdict, result.cards[0].on_time, result.cards[0].score) == ("pass", 68, 0)


@pytest.mark.parametrize(
    ("name", "probe", "verdict", "code"),
    [
        ("skips-work", "gemm", "fail", "wrong-answer"),
        ("renamed", "memory", "fail", "wrong-answer"),
        ("shared", "gemm", "degraded", "slow-from-the-start"),
        ("memory-held", "memory", "degraded", "short-memory"),
        ("never-opens", "gemm", "inconclusive", "unproven"),
        ("hangs", "gemm", "inconclusive", "unproven"),
        ("garbage", "gemm", "inconclusive", "unproven"),
    ],
)
def test_cases_from_the_field(name, probe, verdict, code):
    result = watched(name, probe, rounds=2)
    assert (result.verdict, code in codes(result)) == (verdict, True)


def test_forged_answers_fail(host):
    class Swaps(SimulatedVdf):
        def ends(self, workload):
            return super().ends(workload)[::-1]

    class Repeats(watch.Watch):
        def search(self, *arguments, **order):
            value, winners = super().search(*arguments, **order)
            return value, winners[:8] + winners[:-8]

    assert watched(host(vdf=Swaps), "vdf").verdict == "fail"
    result = watched(host(watch=Repeats), lottery="fixed-sample", slowdown=4)
    assert (result.verdict, "bad-winner" in codes(result)) == ("fail", True)


def test_a_card_that_leaves_the_watch_does_not_pass(host):
    faults = []

    class Leaves(Argon2):
        def prepare(self, **order):
            if faults:
                raise Refusal("out-of-memory", "No room.")
            self.rounds = itertools.count()
            return super().prepare(**order)

        def open(self, leaves):
            if next(self.rounds) == 30:
                faults.append(1)
                raise Refusal("asleep", "Do not count this.")
            return super().open(leaves)

    assert [card.verdict for card in watched(host(Card(), argon2=Leaves), rounds=40).cards] == [
        "pass",
        "inconclusive",
    ]


@pytest.mark.parametrize(("refusals", "verdict"), [(1, "pass"), (8, "inconclusive")])
def test_a_dropped_link_is_a_gap_and_the_watch_goes_on(monkeypatch, refusals, verdict):
    sessions, ask = [], runner.ask_round

    def reach(*arguments, **options):
        sessions.append(None if 0 < len(sessions) <= refusals else connect(*arguments, **options))
        if sessions[-1] is None:
            raise WitnessError("unreachable", "No route.")
        return sessions[-1]

    def drop(session, number, *rest):
        if number == 9:
            session.close()
        return ask(session, number, *rest)

    monkeypatch.setattr("gpuwitness.features.watch.api.connect", reach)
    monkeypatch.setattr(runner, "ask_round", drop)
    result = watched("honest", round_time=10, rounds=25)
    assert (result.verdict, result.gaps, result.cards[0].on_time, result.cards[0].score) == (
        verdict,
        1,
        24,
        0,
    )


def test_a_round_across_a_sleep_is_a_gap_and_is_never_timed(monkeypatch):
    slept_ns, requests, trade = [0], itertools.count(), Session._trade

    def doze(session, data, deadline_ns):
        if b'"control"' in data and next(requests) == 6:
            slept_ns[0] += 3600 * 10**9
            session.clock.sleep(3600)
        return trade(session, data, deadline_ns)

    monkeypatch.setattr(Session, "_trade", doze)
    monkeypatch.setattr(clock, "asleep_ns", lambda: slept_ns[0])
    result = watched("honest", rounds=8)
    assert (result.gap_s, result.cards[0].rounds, result.cards[0].on_time) == (3600, 8, 8)
    assert result.verdict == "inconclusive"


def test_the_command_writes_metrics_and_runs_its_alarm_with_no_shell(host):
    name = '$(touch pwned) "[red]\n'
    target = host(Card(name=name, features={"watch": watch.TenantArrives}))
    alarm = "sh -c 'echo $GPUWITNESS_CARD $GPUWITNESS_VERDICT $0 >> rang' '; $HOME'"
    options = (
        "--probe",
        "argon2",
        "--round",
        "0.5s",
        "--for",
        "50s",
        "--prometheus",
        "w.prom",
        "--on-alarm",
        alarm,
    )
    ran = run("watch", f"sim:{target}", *options)
    rang = "0 inconclusive ; $HOME\n0 degraded ; $HOME\n"
    assert (ran.code, Path("rang").read_text(), Path("pwned").exists()) == (3, rang, False)
    assert 'card="0",name="$(touch pwned) \\"[red]"} 1\n' in Path("w.prom").read_text()
    assert run("watch", "--plan", "--json").json["rounds"] == 28
    for bad in (
        ["--for", "soon"],
        ["--on-alarm", "'"],
        ["--memory", "8GiB"],
        ["--probe", "x"],
        ["--rounds", 0],
    ):
        assert run("watch", "sim:honest", "--json", *bad).json["findings"][0]["code"] == "bad-usage"


def test_memory_stays_flat():
    blocks = []

    def count(result):
        if result.cards[0].rounds in (30, 230):
            gc.collect()
            sys._clear_type_cache()
            blocks.append(sys.getallocatedblocks())

    gpuwitness.watch("sim:honest", probe="argon2", rounds=230, round_time=0.1, on_round=count)
    assert blocks[1] - blocks[0] < 100  # One object a round would leave 200.


def test_a_killed_watch_keeps_its_rounds_and_its_alarm():
    script = (
        "import gpuwitness, os; gpuwitness.watch('sim:tenant-arrives', probe='argon2', round_time=0.5, "
        "out='w.gwr', on_round=lambda result: result.cards[0].rounds == 40 and os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=100).returncode == -9
    result = gpuwitness.verify(seal_leftover("w.gwr").record, allow_simulated=True)
    assert (result.verdict, result.cards[0].rounds, "incomplete" in codes(result)) == ("degraded", 40, True)


def test_a_record_of_the_first_version_still_verifies():
    samples = Path(__file__).with_name("samples")
    for name in ("argon2", "gemm", "lottery", "vdf"):
        assert verify_stored(samples / f"{name}-1.gwr").verdict == "pass"
    # All of its 2 GiB could have been fetched back within a round.
    result = verify_stored(samples / "memory-1.gwr")
    assert (result.verdict, codes(result) > {"intact", "old-memory-round", "too-far"}) == (
        "inconclusive",
        True,
    )


@pytest.mark.parametrize("name", ["gemm", "memory"])
def test_a_record_of_the_second_version_still_verifies(name):
    result = verify_stored(Path(__file__).with_name("samples") / f"{name}-2.gwr")
    assert (result.verdict, result.cards[0].on_time, "intact" in codes(result)) == ("pass", 3, True)


def test_on_the_real_worker_a_control_does_not_hold_up_its_round(install_card):
    install_card()
    with connect("local") as session:
        take_inventory(session)
        session.ask("watch.prepare", {0: {"workload": "vdf", "order": {}}}, object, timeout_s=200)
        for number in range(2):
            task = Task(Vdf(nonce="ab" * 32, delay=1, chains=2), None, 1.0)
            ((attempt, _),) = ask_round(session, number, {0: task}, 1)
            assert attempt.refusal is None
            assert attempt.elapsed_ns < attempt.control_ns
        assert session.ask("watch.release", {0: {}}, object, timeout_s=60).replies[0].value == {}


def test_a_cards_gemm_lottery_finds_every_winner(device):
    workload = Gemm(nonce="ab" * 32, inputs="integers", design=None, side=128, depth=64, panels=2, blocks=4)
    feature = gemm.Gemm(device)
    shape = {name: msgspec.structs.asdict(workload)[name] for name in ("inputs", "side", "depth", "panels")}
    feature.prepare(**shape, design=None, strict=False)
    found = feature.search(workload.nonce, 4, difficulty=4, winners=200, window_s=None)[1]
    feature.release()
    winners = [at for at, leaf in enumerate(workload.leaves(range(1024))) if lottery.wins(leaf, 4)]
    assert sorted(memoryview(found).cast("Q")) == winners != []


def test_a_lotterys_rounds_are_too_long_for_its_looks_to_make_them_late():
    card = watched("honest", rounds=1, lottery="fixed-time", slowdown="100%", round_time="10ms").cards[0]
    assert card.deadline_s > 0.8
    for usual_s, remedy in ((0.3, "raise it"), (900, "lower it")):
        with pytest.raises(gpuwitness.WitnessError, match=remedy):
            require_fair_length(9, usual_s, least_s=4)
    require_fair_length(9, 2.5, least_s=4)
