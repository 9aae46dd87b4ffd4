"""`gpuwitness.watch`."""

import functools
from os import PathLike

from gpuwitness import catalog
from gpuwitness.core.policy import load_policy
from gpuwitness.core.verdict import Finding, Verdict
from gpuwitness.features.watch import alarm
from gpuwitness.features.watch.results import WatchPlan, WatchResult
from gpuwitness.features.watch.run import Watcher, run_watch
from gpuwitness.features.watch.settings import read_settings
from gpuwitness.hosts.session import connect

Quantity = str | float | None


def watch(
    target: str = "local",
    *,
    probe: str = "gemm",
    expect: str | None = None,
    duration: Quantity = None,
    rounds: int | None = None,
    round_time: Quantity = None,
    pause: Quantity = None,
    memory: Quantity = None,
    slowdown: Quantity = None,
    lottery: str | None = None,
    difficulty: int | None = None,
    false_alarm: Quantity = None,
    miss: Quantity = None,
    out: str | PathLike[str] | None = None,
    policy: str | PathLike[str] | None = None,
    python: str | None = None,
    simulate: str | None = None,
    on_round: Watcher = lambda result: None,
) -> WatchResult:
    """Puts rounds of one probe to every card of a host over time, and writes a signed record.

    A quantity is text, such as "7d", "8GiB" or "20%", or a number of seconds, bytes or a share.
    `on_round` gets the result so far after each round and each gap, and at the end if that changes it.
    """
    settings = read_settings(
        probe=probe,
        rounds=rounds,
        span_s=duration,
        round_s=round_time,
        pause_s=pause,
        memory_bytes=memory,
        slowdown=slowdown,
        lottery=lottery,
        difficulty=difficulty,
        false_alarm=false_alarm,
        miss=miss,
    )
    reach = functools.partial(connect, target, python=python, simulate=simulate)
    expected = None if expect is None else catalog.parse_expect(expect)
    return run_watch(reach, settings, load_policy(policy), out, on_round, expected)


def plan(slowdown: Quantity, false_alarm: Quantity, miss: Quantity) -> WatchPlan:
    settings = read_settings(probe="argon2", slowdown=slowdown, false_alarm=false_alarm, miss=miss)
    rounds = alarm.rounds_to_alarm(1 - settings.miss, settings.miss)
    message = (
        f"A lottery round of {settings.winners:,} winners misses a slowdown of {settings.slowdown:.0%} with "
        f"chance {settings.miss:g}, and finds an honest card late with chance {settings.false_alarm:g}. "
        f"On a steady network, the alarm takes up to {rounds} such rounds. "
        f"Without --lottery it takes {alarm.FEWEST_ROUNDS} late rounds."
    )
    findings = (Finding("plan", message),)
    return WatchPlan(verdict=Verdict.PASS, findings=findings, winners=settings.winners, rounds=rounds)
