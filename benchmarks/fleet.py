"""`fleet` at scale, and a real card listed twice.

    python benchmarks/fleet.py --out FOLDER [many] [dies] [twice] [--hosts 2000] [--rehearse]

`many` and `dies` need Linux and no GPU. `twice` should take about two minutes on one card.
"""

import argparse
import fcntl
import itertools
import json
import os
import resource
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np

import gpuwitness
from gpuwitness.features.fleet.suspects import Comparison
from gpuwitness.features.identity.look_up import look_up
from gpuwitness.features.identity.population import modelled_reading
from gpuwitness.features.identity.store import open_store

HONEST = ("honest", "far-away", "slow-start", "reserved-memory")
CHEATS = {
    **dict.fromkeys(("renamed", "skips-work", "low-precision", "replays", "bad-memory"), "fail"),
    **dict.fromkeys(("one-as-eight", "lies-about-time", "power-capped", "shared", "memory-held"), "degraded"),
    **dict.fromkeys(("memory-spilled", "memory-rebuilt"), "degraded"),
    **dict.fromkeys(("out-of-memory", "never-opens", "unknown-card"), "inconclusive"),
    **dict.fromkeys(("hangs", "garbage"), "error"),
}
TWICE_S = 420


def command(hosts: Path, folder: Path, *options: str) -> list[str]:
    return [sys.executable, "-m", "gpuwitness", "fleet", str(hosts), "--out", str(folder), "--json", *options]


def last_lines(folder: Path) -> dict[str, dict]:
    lines = (folder / "results.jsonl").read_text().splitlines()
    return {outcome["name"]: outcome for outcome in map(json.loads, lines)}


def follow(hosts: Path, folder: Path, kill_at: float) -> dict:
    """Runs a fleet, and notes its own process's memory by the number of lines written."""
    lines, offset, rss_mib, peak_mib = 0, 0, {}, 0.0
    with subprocess.Popen(command(hosts, folder, "--quick", "--jobs", "4"), stdout=subprocess.DEVNULL) as run:
        while run.poll() is None and lines < kill_at:
            status = dict(
                row.split(":", 1) for row in Path(f"/proc/{run.pid}/status").read_text().splitlines()
            )
            if "VmRSS" in status and (folder / "results.jsonl").exists():
                with (folder / "results.jsonl").open("rb") as file:
                    file.seek(offset)
                    lines, offset = lines + file.read().count(b"\n"), file.tell()
                peak_mib = round(int(status["VmHWM"].split()[0]) / 1024, 1)
                rss_mib.setdefault(lines // 250 * 250, []).append(int(status["VmRSS"].split()[0]) / 1024)
            time.sleep(0.2)
        run.kill()
    with (folder / "results.jsonl").open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Until the last of its processes has gone.
    medians = {count: round(sorted(each)[len(each) // 2], 1) for count, each in rss_mib.items()}
    return {"lines": lines, "rss_mib_by_lines": medians, "peak_mib": peak_mib}


def many(out: Path, options: argparse.Namespace) -> dict:
    honest, cheats = itertools.cycle(HONEST), itertools.cycle(CHEATS)
    cases = [next(cheats if number % 10 == 9 else honest) for number in range(options.hosts)]
    rows = [(f"host {number}", f"sim:{case}", CHEATS.get(case, "pass")) for number, case in enumerate(cases)]
    # The first and the last are one card.
    rows[0], rows[-2] = ((name, "sim:honest@twice", "degraded") for name in (rows[0][0], rows[-2][0]))
    hosts, folder = out / "many.csv", out / "many"
    hosts.write_text("name,target\n" + "".join(f"{name},{target}\n" for name, target, _ in rows))
    killed = follow(hosts, folder, kill_at=len(rows) // 2)
    resumed = follow(hosts, folder, kill_at=float("inf"))
    found, used = last_lines(folder), resource.getrusage(resource.RUSAGE_CHILDREN)
    return {
        "simulated": True,
        "verdicts": Counter(outcome["verdict"] for outcome in found.values()),
        "wrong": [name for name, _, due in rows if found.get(name, {}).get("verdict") != due],
        "checked_jointly": [name for name, outcome in found.items() if outcome["joint"]],
        "records": sum(1 for _ in (folder / "records").glob("*.gwr")),
        "earlier_attempts": sum(1 for _ in (folder / "earlier").iterdir()),
        "killed": killed,
        "resumed": resumed,
        "largest_process_mib": round(used.ru_maxrss / 1024, 1),
    }


def dies(out: Path, options: argparse.Namespace) -> dict:
    """What one check's look-up costs as more are enrolled, and what comparing `--hosts` dies costs a run."""
    noise = np.random.default_rng(0)
    reading, found, enrolled = modelled_reading(0, noise), {}, 0

    def look_up_s(listings: list[str] | None) -> float:
        started_s = time.process_time()
        with open_store(simulated=True) as store:
            look_up(store, {0: reading}, listings)
        return time.process_time() - started_s

    look_up_s(None)
    (out / "one.txt").write_text("sim:honest\n")
    for count in (1000, 10_000, 100_000):
        # Only the traits, which are all that a look-up reads.
        with closing(sqlite3.connect(out / "home/simulated-cards.sqlite")) as cards, cards:
            rows = (
                (f"{die:012x}", *reading.series, modelled_reading(die, noise).traits().tobytes())
                for die in range(enrolled, count)
            )
            cards.executemany("INSERT INTO cards VALUES (?, NULL, NULL, ?, ?, ?, '', NULL, ?)", rows)
        enrolled = count
        subprocess.run(
            command(out / "one.txt", out / f"one-{count}", "--quick"), capture_output=True, check=True
        )
        found[count] = {
            "fleet_core_s": round(min(look_up_s(["listing"]) for _ in range(3)), 4),
            "check_core_s": round(min(look_up_s(None) for _ in range(3)), 4),
            "record_bytes": next((out / f"one-{count}/records").iterdir()).stat().st_size,
        }
    with closing(Comparison()) as comparison:
        for host in range(options.hosts):
            comparison.add(str(host), True, [], [modelled_reading(host % (options.hosts - 1), noise)])
        started_s = time.process_time()
        groups, _ = comparison.groups()
    compared = {"dies": options.hosts, "core_s": round(time.process_time() - started_s, 1)}
    return {"simulated": True, "by_enrolled": found, "compared": compared, "groups": [*map(list, groups)]}


def twice(out: Path, options: argparse.Namespace) -> dict:
    """One at a time, each listing is a whole card."""
    hosts, folder = out / "twice.csv", out / "twice"
    hosts.write_text("name,target\nfirst,local\nsecond,exec:env\n")
    flags = ["--jobs", "1", "--python", sys.executable]
    if options.rehearse:
        hosts.write_text("name,target\nfirst,sim:honest@one\nsecond,sim:honest@one\n")
    run = subprocess.run(command(hosts, folder, *flags), stdout=subprocess.PIPE, timeout=TWICE_S)
    found = last_lines(folder)
    joint = found["first"]["joint"]
    verified = joint and joint["record"] and gpuwitness.verify(folder / joint["record"], allow_simulated=True)
    return {
        "simulated": options.rehearse,
        "result": json.loads(run.stdout),
        "joint": joint,
        "joint_record_verifies_as": verified and verified.verdict,
        "findings": {name: outcome["findings"] for name, outcome in found.items()},
    }


def main() -> None:
    parts = {"many": many, "dies": dies, "twice": twice}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["twice"], metavar="|".join(parts))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--hosts", type=int, default=2000)
    parser.add_argument("--rehearse", action="store_true", help="list a simulated card twice")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ["GPUWITNESS_HOME"] = str(options.out.absolute() / "home")  # Keeps its dies out of your own.
    for name in options.parts:
        try:
            result = parts[name](options.out, options)
        except Exception as error:
            result = {"failed": repr(error)}
        text = json.dumps(result, indent=2)
        (options.out / f"{name}.json").write_text(text + "\n")
        print(name, text, flush=True)


if __name__ == "__main__":
    main()
