"""A watch's error rates in simulation, and the cost of a week's record. It needs no card.

python benchmarks/watch_errors.py [rates] [week]
"""

import math
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import gpuwitness
from gpuwitness.features.watch import alarm
from gpuwitness.features.watch.pace import PACING_ROUNDS, Pace, Timed
from gpuwitness.workloads import lottery

WEEKS, ROUNDS = 1000, 10_000
STEPS = np.array([[alarm.STEPS[late, control] for control in (False, True)] for late in (False, True)])


def alarms(round_s: float, slowdown: float, rounds: int, runs: int) -> tuple[int, int]:
    """The runs in which our test alarms, and those in which the same sum with no control does.

    Delay is 30 ms plus a Pareto tail (index 1.2, scale 5 ms). Bursts last 10 rounds on average, cover 1% of
    them, and add an exponential 2 s. The two replies' delays are independent, which is the harder case.
    The card's time varies by 1.5%, and one round in a hundred takes half as long again.
    """
    chance = np.random.default_rng(0)

    def delay_s(burst: np.ndarray) -> np.ndarray:
        return 0.03 + 0.005 * chance.pareto(1.2, runs) + burst * chance.exponential(2, runs)

    def work_s() -> np.ndarray:
        return round_s * chance.normal(1, 0.015, runs) * np.where(chance.random(runs) < 0.01, 1.5, 1)

    burst = chance.random(runs) < 0.01
    pacing = np.array([(work_s() + delay_s(burst), delay_s(burst)) for _ in range(PACING_ROUNDS)])
    paces = (Pace.of([Timed(1, *each) for each in pacing[:, :, run]]) for run in range(runs))
    allowed_s, reply_s = np.array([(d.allowed_s, d.reply_s) for d in (p.sampled(1, 0.2) for p in paces)]).T
    scores, raised = np.zeros((2, runs)), np.zeros((2, runs), bool)
    for _ in range(rounds):
        burst = chance.random(runs) < np.where(burst, 0.9, 0.001)
        late = (work_s() * (1 + slowdown) + delay_s(burst) > reply_s).astype(int)
        control_late = (allowed_s + delay_s(burst) > reply_s).astype(int)
        scores = np.maximum(0, scores + np.stack([STEPS[late, control_late], STEPS[late, 0]]))
        raised |= scores >= alarm.THRESHOLD
    return int(raised[0].sum()), int(raised[1].sum())


def rates() -> None:
    for round_s in (60, 4):
        ours, plain = alarms(round_s, 0, ROUNDS, WEEKS)
        caught = alarms(round_s, 0.2, 35, 20_000)[0] / 20_000
        print(
            f"{round_s} s rounds: {ours} false alarms in {WEEKS} runs of {ROUNDS} ({plain} with no control)"
        )
        print(f"  a 20% slowdown is caught within 35 rounds in {caught:.2%} of 20,000 runs")
    chance = np.random.default_rng(0)
    winners = lottery.winners_needed(1.15 / 1.05, 0.01, 0.01)
    window = lottery.longest_wait(winners, 0.01)
    gamma = np.mean(chance.gamma(winners, size=10**6) > window)
    poisson = np.mean(chance.poisson(window, 10**6) < lottery.fewest_winners(math.ceil(window), 0.01))
    print(f"At a level of 1%, {winners} winners: the gamma test rejects {gamma:.3%}, Poisson's {poisson:.3%}")


def week() -> None:
    def note(result) -> None:
        if (rounds := result.cards[0].rounds) in (1000, ROUNDS):
            peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"After {rounds} rounds, peak memory is {peak_mib:.1f} MiB", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        records = {rounds: Path(folder, f"{rounds}.gwr") for rounds in (ROUNDS, 1000)}
        for rounds, out in records.items():
            on_round = note if rounds == ROUNDS else lambda result: None
            gpuwitness.watch(
                "sim:honest", probe="argon2", rounds=rounds, round_time=0.3, out=out, on_round=on_round
            )
        print(f"Once sealed, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.1f} MiB")
        for rounds, out in records.items():
            started_s = time.process_time()
            verdict = gpuwitness.verify(out, allow_simulated=True).verdict
            print(f"{rounds} rounds verify as {verdict} in {time.process_time() - started_s:.2f} CPU seconds")


if __name__ == "__main__":
    print("All of this is simulated.")
    for name in sys.argv[1:] or ("rates", "week"):
        {"rates": rates, "week": week}[name]()
