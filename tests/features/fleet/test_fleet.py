"""Whole runs. Checks are forks, so what a test patches holds in them too."""

import csv
import fcntl
import functools
import json
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from command import gpuwitness as run
from hosts.support import eventually
from sshd import sshd  # noqa: F401

import gpuwitness
from gpuwitness.core import limits
from gpuwitness.core.verdict import Finding, Verdict
from gpuwitness.features.check import stall
from gpuwitness.features.check.run import _Check
from gpuwitness.features.fleet import jobs, suspects, visit
from gpuwitness.features.fleet.joint import Together
from gpuwitness.features.fleet.run import Run
from gpuwitness.features.fleet.visit import Visitor
from gpuwitness.features.identity.store import Store
from gpuwitness.hosts.session import Exchange, Refused, Session
from gpuwitness.hosts.sim.machines import Listed


@pytest.fixture
def fleet(tmp_path):
    def fleet(*rows, options=()):
        (tmp_path / "hosts.csv").write_text("\n".join(["name,target,expect", *rows]))
        return run("fleet", tmp_path / "hosts.csv", "--out", tmp_path / "run", "--quick", "--json", *options)

    return fleet


def lines(tmp_path):
    return [json.loads(line) for line in (tmp_path / "run/results.jsonl").read_text().splitlines()]


def verdicts(tmp_path):
    return {line["name"]: line["verdict"] for line in lines(tmp_path)}


def listed(tmp_path):
    with (tmp_path / "run/verdicts.csv").open() as file:
        return {row["name"]: row for row in csv.DictReader(file)}


def codes(result):
    return [finding["code"] for finding in result["findings"]]


def test_the_bad_hosts_are_named_and_each_host_has_one_last_row(fleet, tmp_path, monkeypatch):
    ran = fleet("a,sim:honest@one", "b,sim:honest@one", "good,sim:honest", '"=1;@2",sim:renamed')
    rows = listed(tmp_path)
    due = {"a": "degraded", "b": "degraded", "good": "pass", "'=1;'@2": "fail"}
    assert {name: row["verdict"] for name, row in rows.items()} == due
    assert (rows["good"]["reason"], rows["b"]["id"] in rows["a"]["reason"]) == ("", True)
    assert [each["name"] for each in ran.json["worst"]] == ["=1;@2", "a", "b"]
    joint = run("verify", tmp_path / "run" / rows["a"]["record"], "--allow-simulated").out
    top = " ".join(joint.partition("Card 0:")[0].split())
    assert "a at sim:honest@one (card 0) with b at sim:honest@one (card 1)" in top
    assert "Cards 0 and 1 read as one die" in top

    monkeypatch.setattr(limits, "NAMED_HOSTS", 1)
    shown = run("fleet", tmp_path / "hosts.csv", "--out", tmp_path / "run", "--quick").out
    assert "=1;@2: fail\n  In the gemm round the arithmetic is Ampere's" in shown
    assert "2 more did not pass." in shown


def test_a_rows_record_shows_its_reason_and_names_its_listing(fleet, tmp_path):
    names = [letter * 100 for letter in "abc"]
    fleet(*(f"{name},sim:power-capped@one" for name in names))
    row = listed(tmp_path)[names[-1]]
    result = gpuwitness.verify(tmp_path / "run" / row["record"], allow_simulated=True)
    assert any(each.message in row["reason"] for each in result.findings if each.code == "slow-products")
    assert result.target.endswith(f"{names[-1]} at sim:power-capped@one (card 2)")


def test_a_run_that_is_cut_short_leaves_no_old_list(fleet, tmp_path, monkeypatch):
    fleet("a,sim:honest")
    path = tmp_path / "run/verdicts.csv"
    path.write_text(path.read_text().replace(",", ";"), "utf-8-sig")
    monkeypatch.setattr(Run, "_settle", lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        gpuwitness.fleet(tmp_path / "hosts.csv", out=tmp_path / "run", quick=True)
    assert not path.exists()


def test_a_list_of_the_users_own_is_not_written_over(fleet, tmp_path):
    fleet("a,sim:honest")
    (tmp_path / "run/verdicts.csv").write_text("mine")
    assert codes(fleet("a,sim:honest").json) == ["file-exists"]
    assert (tmp_path / "run/verdicts.csv").read_text() == "mine"


def test_each_host_gets_its_verdict_a_record_and_a_place_in_the_overview(fleet, tmp_path):
    ran = fleet(
        "a,sim:honest,H100",
        "b,sim:honest,2xH100",
        "c,sim:renamed",
        "d,sim:hangs",
        "<script>\\,exec:env false",
    )
    assert verdicts(tmp_path) == {
        "a": "pass",
        "b": "degraded",
        "c": "fail",
        "d": "error",
        "<script>\\": "error",
    }
    assert (ran.code, ran.json["hosts"]["error"], ran.json["simulated"]) == (1, 2, True)
    assert not any(line["joint"] for line in lines(tmp_path))
    for line in (line for line in lines(tmp_path) if line["name"] in "abcd"):
        assert (
            gpuwitness.verify(tmp_path / "run" / line["record"], allow_simulated=True).verdict
            == line["verdict"]
        )
    metrics = (tmp_path / "run/fleet.prom").read_text()
    assert 'host_verdict{host="<script>\\\\",simulated="false",verdict="error"} 1\n' in metrics
    assert 'gpuwitness_fleet_hosts{verdict="error"} 2\n' in metrics
    page = (tmp_path / "run/index.html").read_text()
    assert "1 of 5 hosts passed" in page
    assert "<script" not in page
    assert "&lt;script&gt;" in page


def test_a_killed_run_resumes_and_keeps_every_attempt(fleet, tmp_path):
    rows = [*(f"{number},sim:honest" for number in range(5)), "5,sim:replays"]
    (tmp_path / "hosts.csv").write_text("\n".join(["name,target", *rows]))
    results = tmp_path / "run/results.jsonl"
    command = ["fleet", tmp_path / "hosts.csv", "--out", tmp_path / "run", "--quick", "--jobs", "1"]
    with subprocess.Popen([sys.executable, "-m", "gpuwitness", *command]) as first:
        assert eventually(lambda: list(tmp_path.glob("run/records/2-*")), patience_s=60)
        first.send_signal(signal.SIGSTOP)
        assert codes(fleet(*rows).json) == ["folder-in-use"]
        first.kill()
    with results.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Its checks end by themselves.
        before = results.read_bytes()
        file.write(b'{"id":"torn')
    assert codes(fleet(*rows, options=["--simulate", "honest"]).json) == ["other-settings"]
    assert "resumed" in codes(fleet(*reversed(rows)).json)
    assert results.read_bytes().startswith(before)
    assert verdicts(tmp_path) == {**dict.fromkeys("01234", "pass"), "5": "fail"}
    assert len(lines(tmp_path)) == len(list(tmp_path.glob("run/records/*"))) == 6
    assert list(tmp_path.glob("run/earlier/*"))


def test_ctrl_c_before_any_verdict_says_how_to_go_on_and_keeps_the_attempt(fleet, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        interrupt = lambda *_, **__: os.kill(os.getppid(), signal.SIGINT) or time.sleep(60)  # noqa: E731
        patch.setattr("gpuwitness.features.check.run._Check.challenge", interrupt)
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        ran = fleet("a,sim:garbage")
        signal.signal(signal.SIGINT, before)
    assert (ran.code, f"--out {tmp_path / 'run'}" in ran.err) == (130, True)
    fleet("a,sim:garbage")
    assert [path.suffix for part in ("records", "earlier") for path in tmp_path.glob(f"run/{part}/*")] == [
        ".gwr"
    ] * 2


def test_a_changed_listing_is_checked_again_and_its_old_line_is_pointed_out(fleet, tmp_path):
    fleet("a,sim:garbage,H100")
    ran = fleet("a,sim:garbage,2xH100")
    old, new = lines(tmp_path)
    assert (new["expect"], sum(ran.json["hosts"].values())) == ("2xH100", 1)
    assert old["id"] in ran.json["findings"][codes(ran.json).index("unlisted-hosts")]["message"]


def test_a_disk_that_fills_in_the_middle_of_a_line_loses_no_verdict(fleet, tmp_path):
    rows = [f"{number},exec:{tmp_path}/missing" for number in range(6)]
    fleet(*rows[:3])
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, ((tmp_path / "run/results.jsonl").stat().st_size + 20, before[1])
    )
    try:
        ran = fleet(*rows)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (codes(ran.json), f"--out {tmp_path / 'run'}" in ran.out) == (["unwritable"], True)
    assert fleet(*rows).json["hosts"]["error"] == len(lines(tmp_path)) == 6


def test_no_room_to_compare_the_dies_is_named(fleet, monkeypatch):
    monkeypatch.setattr(suspects, "_SCHEMA", suspects._SCHEMA + "PRAGMA max_page_count = 1;")
    assert codes(fleet("a,sim:honest").json) == ["no-room"]


def test_a_large_fleet_looks_among_few_cards_and_still_knows_a_listings_own(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUWITNESS_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(limits, "FLEET_LOOKUP_CARDS", 1)
    others = [gpuwitness.identify(f"sim:honest@{n}", out=tmp_path / f"{n}.gwr") for n in range(3)]
    traits = Store.traits

    def few(*given):
        found = traits(*given)
        assert others[-1].cards[0].identity.id not in found[0]
        return found

    def day(name, machine):
        def behind_a_transport(*_):
            session = visit.connect(f"sim:honest@{machine}")
            session.target = "exec:attach"
            return session

        monkeypatch.setattr(Visitor, "connect", behind_a_transport)
        gpuwitness.fleet(tmp_path / "hosts.txt", quick=True, out=tmp_path / name)
        line = json.loads((tmp_path / name / "results.jsonl").read_text())
        card = gpuwitness.verify(tmp_path / name / line["record"]).cards[0].identity
        return card.summary.split(" as ")[0], "swapped" in codes(line)

    monkeypatch.setattr(Store, "traits", few)
    (tmp_path / "hosts.txt").write_text("exec:./attach hunter2")
    assert day("monday", "mine") == ("new to this listing, enrolled", False)
    assert day("tuesday", "mine") == ("same card", False)
    assert day("wednesday", "another") == ("new to this listing, enrolled", True)
    assert b"hunter2" not in (tmp_path / "home/simulated-cards.sqlite").read_bytes()


def test_the_overview_shows_a_hosts_worst_finding_however_many_it_has(fleet, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PAGE_FINDINGS_A_HOST", 1)
    fleet("a,sim:renamed,8xH100")
    assert "wrong-arithmetic" in (tmp_path / "run/index.html").read_text().partition('id="hosts"')[2]


def test_a_host_that_hangs_holds_up_no_other(fleet, tmp_path):
    gate = tmp_path / "gate.sh"
    gate.write_text(f'until [ "$(wc -l < {tmp_path}/run/results.jsonl)" -ge 3 ]; do sleep 0.05; done')
    fleet(f"stuck,exec:env sh {gate}", *(f"{name},sim:garbage" for name in "abc"), options=["--jobs", "2"])
    assert [line["name"] for line in lines(tmp_path)] == ["a", "b", "c", "stuck"]


def test_one_die_behind_two_listings_is_found_and_settled(fleet, tmp_path):
    rows = ["a,sim:honest@one", "other,sim:honest", "b,sim:honest@one"]
    ran = fleet(*rows)
    assert [line["verdict"] for line in lines(tmp_path)[:3]] == ["pass"] * 3
    assert verdicts(tmp_path) == {"a": "degraded", "b": "degraded", "other": "pass"}
    assert "same-die" in codes(ran.json)
    joint = lines(tmp_path)[-1]["joint"]
    assert joint["cards_listed"] == 2
    assert 0.8 < joint["cards_proven"] <= 1
    verified = gpuwitness.verify(tmp_path / "run" / joint["record"], allow_simulated=True)
    assert verified.verdict == "degraded"
    assert [line["record"] for line in lines(tmp_path)[3:]] == [joint["record"]] * 2
    assert {line["record_alone"] for line in lines(tmp_path)[3:]} < {e["record"] for e in lines(tmp_path)[:3]}
    assert any("about one card's worth" in finding.message for finding in verified.findings)
    assert fleet(*rows).json["hosts"] == ran.json["hosts"]
    assert len(lines(tmp_path)) == 5


@pytest.fixture
def one_uuid(monkeypatch):
    inventory = Listed.inventory
    monkeypatch.setattr(
        Listed, "inventory", lambda host: {"cards": [c | {"uuid": "GPU-0"} for c in inventory(host)["cards"]]}
    )


@pytest.mark.usefixtures("one_uuid")
def test_hosts_that_copy_an_honest_hosts_id_hurt_only_themselves(fleet, tmp_path):
    fleet("a,sim:honest", "b,sim:far-away", "slow,sim:power-capped", "mute,sim:hangs")
    assert all(len(line["joint"]["hosts"]) == 4 for line in lines(tmp_path)[4:])
    assert len(lines(tmp_path)) == 8
    assert verdicts(tmp_path) == {"a": "pass", "b": "pass", "slow": "degraded", "mute": "error"}


@pytest.mark.usefixtures("one_uuid")
def test_a_listing_that_shows_other_cards_for_the_joint_check_does_not_pass(fleet, tmp_path, monkeypatch):
    connect = Visitor.connect

    def two_faced(visitor, host, listing):
        if listing.name == "b" and (visitor.folder / visit.record_of(host)).exists():
            return visit.connect("sim:unknown-card")
        return connect(visitor, host, listing)

    monkeypatch.setattr(Visitor, "connect", two_faced)
    fleet("a,sim:honest", "b,sim:honest")
    assert verdicts(tmp_path) == {"a": "pass", "b": "error"}
    assert "changed-cards" in codes(lines(tmp_path)[-1])
    assert lines(tmp_path)[-1]["record"] is None


def test_listings_that_all_refuse_their_joint_check_do_not_end_the_run(fleet, tmp_path, monkeypatch):
    ask = Together.ask

    def refused(together, op, cards, *given, **named):
        if op == "card.load":
            return Exchange(0, dict.fromkeys(cards, Refused("no-room", "A code that is the verifier's.", 0)))
        return ask(together, op, cards, *given, **named)

    monkeypatch.setattr(Together, "ask", refused)
    assert fleet("a,sim:honest@one", "b,sim:honest@one").json["hosts"]["error"] == 2
    assert (tmp_path / "run/index.html").exists()


def test_a_stalled_verifier_blames_itself_and_tries_again(fleet, tmp_path, monkeypatch):
    """A modelled clock cannot stall, so here the slow host passes for real and its verifier is stopped."""
    connect = Visitor.connect

    def stopped(*arguments):
        wake = f"kill -STOP {os.getpid()}; sleep 0.2; kill -CONT {os.getpid()}"
        subprocess.run(["sh", "-c", wake], check=True)
        return connect(*arguments)

    monkeypatch.setattr(visit, "stall_of", lambda _, pulse: pulse.stall_s)
    monkeypatch.setattr(Visitor, "connect", stopped)
    fleet("slow,sim:shared", "liar,sim:replays", "fine,sim:honest")
    assert verdicts(tmp_path) == {"slow": "inconclusive", "liar": "fail", "fine": "pass"}
    last = lines(tmp_path)[3]
    assert (last["name"], codes(last)[0], last["cards"][0]["verdict"]) == (
        "slow",
        "verifier-busy",
        "inconclusive",
    )
    assert last["stall_s"] > 0.15
    (earlier,) = tmp_path.glob("run/earlier/slow-*.gwr")
    for record in (earlier, tmp_path / "run" / last["record"]):
        assert gpuwitness.verify(record, allow_simulated=True).verdict == "inconclusive"


def test_a_wrong_answer_under_load_is_not_tried_again(fleet, tmp_path, monkeypatch):
    busy = Finding(stall.BUSY, "", Verdict.INCONCLUSIVE)
    monkeypatch.setattr(stall, "excused", lambda findings, _: [busy, *findings])
    fleet("liar,sim:replays", "fine,sim:honest")
    assert sorted(line["name"] for line in lines(tmp_path)) == ["fine", "fine", "liar"]


def test_only_a_stall_excuses_and_only_what_rests_on_the_clock():
    slow, fewer = (Finding(code, "", Verdict.DEGRADED) for code in ("slow-products", "missing-cards"))
    assert stall.excused([slow], stall.STALL_S) == [slow]
    assert fewer in stall.excused([slow, fewer], 1)


def test_recomputation_yields_to_timing_and_no_host_is_asked_after_that(fleet, tmp_path, monkeypatch):
    ask, relax, check_leaves = Session.ask, jobs.Pulse.relax, _Check._check_leaves
    log = tmp_path / "log"

    def note(text):
        with log.open("a") as file:
            print(text, file=file)

    monkeypatch.setattr(Session, "ask", lambda *given, **named: note("ask") or ask(*given, **named))
    monkeypatch.setattr(jobs.Pulse, "relax", lambda pulse: relax(pulse) or note(f"nice {os.nice(0)}"))
    monkeypatch.setattr(_Check, "_check_leaves", lambda *given: note(os.nice(0)) or check_leaves(*given))
    fleet("a,sim:honest")
    *earlier, last = log.read_text().splitlines()[:-3]
    assert set(earlier) == {"ask"}
    assert last in ("nice 19", "nice 20")
    assert log.read_text().split()[-4:] == [last[-2:]] * 4


def test_a_crash_costs_one_host_and_a_full_disk_ends_the_run(fleet, tmp_path, monkeypatch):
    connect = Visitor.connect
    monkeypatch.setattr(
        Visitor, "connect", lambda *given: os._exit(9) if given[2].name == "a" else connect(*given)
    )
    fleet("a,sim:garbage", "b,sim:garbage")
    assert {line["name"]: codes(line)[0] for line in lines(tmp_path)} == {"a": "crashed", "b": "bad-frame"}

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("gpuwitness.evidence.journal.Journal._put", full)
    assert codes(fleet("c,sim:honest").json) == ["unwritable"]
    assert "c" not in verdicts(tmp_path)


def test_bad_arguments_are_refused_before_anything_is_written(fleet, tmp_path):
    for options in (["--jobs", "0"], ["--simulate", "nobody"], ["--expect", "a toaster"]):
        assert fleet("a,sim:honest", options=options).code == 2
    assert not (tmp_path / "run").exists()
    (tmp_path / "run").mkdir()
    (tmp_path / "run/index.html").write_text("mine")
    assert codes(fleet("a,sim:honest").json) == ["bad-folder"]
    (tmp_path / "run/results.jsonl").touch()
    assert codes(fleet("a,sim:honest").json) == ["bad-folder"]
    assert (tmp_path / "run/index.html").read_text() == "mine"


def test_a_folder_of_format_1_resumes(fleet, tmp_path):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "run")
    assert fleet("a,sim:honest,H100").json["hosts"]["pass"] == len(lines(tmp_path)) == 1
    assert not list(tmp_path.glob("run/records/*"))


def test_a_real_card_listed_twice_keeps_its_verdicts_when_resumed(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format-1-joint"), tmp_path / "run")
    (tmp_path / "hosts.csv").write_text("name,target\nfirst,local\nsecond,exec:env\n")
    monkeypatch.delattr(Visitor, "connect")
    result = gpuwitness.fleet(tmp_path / "hosts.csv", out=tmp_path / "run")
    assert (result.verdict, result.simulated, result.hosts["degraded"]) == ("degraded", False, 2)
    assert [line["joint"] and line["joint"]["cards_proven"] for line in lines(tmp_path)] == [
        *[None] * 2,
        *[0.76] * 2,
    ]


def test_twenty_workers_behind_sshd_killed_halfway(fleet, tmp_path, sshd, monkeypatch):  # noqa: F811
    url, connect = sshd("MaxStartups 30").url, visit.connect
    cheats = {"7": "skips-work", "17": "memory-held"}

    def far_end(visitor, host, listing):
        case = cheats.get(listing.name, "honest")
        return connect(listing.target, python=sys.executable, simulate=f"{case}@{listing.name}")

    monkeypatch.setattr(Visitor, "connect", far_end)
    rows, results = [f"{number},{url},H100" for number in range(20)], tmp_path / "run/results.jsonl"
    whole = functools.partial(fleet, *rows, options=["--simulate", "honest"])
    first = multiprocessing.get_context("fork").Process(target=whole)
    first.start()
    assert eventually(lambda: results.exists() and results.read_bytes().count(b"\n") >= 10, patience_s=60)
    first.kill()
    first.join()
    with results.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
    assert results.read_bytes().count(b"\n") < 20
    assert "resumed" in codes(whole().json)
    assert verdicts(tmp_path) == {str(number): "pass" for number in range(20)} | {
        "7": "fail",
        "17": "degraded",
    }


def test_a_secret_in_a_target_reaches_no_file(fleet, tmp_path):
    assert fleet(",exec:env TOKEN=hunter2 false", ",exec:env hunter2").json["hosts"]["error"] == 2
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not any("hunter2" in path.name or b"hunter2" in path.read_bytes() for path in files)
