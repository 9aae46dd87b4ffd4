"""The benchmark's witnesses on a real card: its figures, a soak, and faults that are put in to be caught.

    python benchmarks/witnesses.py --out FOLDER [--from RECORD] [--rehearse] [PART ...]

`--from` names another card's `table.gwr`, which this card then rebuilds; without it, it rebuilds its own.
`--rehearse` runs the same at a small size on the software card. Each part writes PART.json in the folder.
"""

import argparse
import json
import math
import multiprocessing
import os
import secrets
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import msgspec

from gpuwitness.arithmetic import designs
from gpuwitness.catalog import profile_for
from gpuwitness.core.policy import Policy
from gpuwitness.cuda import driver
from gpuwitness.evidence.record import open_record
from gpuwitness.evidence.trust import Trust
from gpuwitness.features.bench import exact, figures, freivalds, plan, plausible
from gpuwitness.features.bench.gather import traces_by_card
from gpuwitness.features.bench.observations import Opening, Output
from gpuwitness.features.bench.run import rebuild_on_cpu, run_bench
from gpuwitness.features.bench.stored import load_source
from gpuwitness.features.verify.compare import compare
from gpuwitness.hosts.bundle import Bundle, worker_sources
from gpuwitness.hosts.link import ThreadLink
from gpuwitness.hosts.session import Session, connect
from gpuwitness.hosts.sim import bench_faults
from gpuwitness.worker import card
from gpuwitness.worker.features import Features
from gpuwitness.workloads.bench.card import CudaMachine
from gpuwitness.workloads.bench.feature import Bench
from gpuwitness.workloads.bench.spec import Atomics, Attention

PROCESSES = multiprocessing.get_context("spawn")
PART_S = 240
SIGNERS = Path(__file__).parents[1] / "examples" / "signers.pub"
ALSO_BARE = """
import time
from ..workloads.bench.card import CudaMachine
from ..workloads.bench.feature import Bench

class AlsoBare(Bench):
    def repeat(self, batches, batch_s):
        answer = super().repeat(batches, batch_s)
        calls, started_s = batches * answer[0]["calls"], time.perf_counter()
        for _ in range(calls):
            self._job.run()
        self._machine.finish()
        with open({path!r}, "a") as file:
            print((time.perf_counter() - started_s) / calls, file=file)
        return answer

FEATURES["bench"] = lambda device: AlsoBare(CudaMachine(device))
"""


class Setting(msgspec.Struct, frozen=True):
    out: Path
    source: Path | None
    simulated: bool = False
    size: plan.Plan = plan.REAL
    flips: int = 1000
    soak_s: float = 42
    soak_checks: int = 140_000


class FaultyHost(card.Cards):
    """Lists the first card `listings` times, each with the fault."""

    def __init__(self, fault, listings):
        super().__init__(driver.devices()[:1] * listings)
        features = card.FEATURES | {"bench": lambda device: Bench(fault(CudaMachine(device)))}
        self._features = [Features(device, features) for device in self._devices]


def bench(setting, name, fault=None, listings=1, **options):
    if fault or setting.simulated:
        host = FaultyHost(fault or (lambda machine: machine), listings)
        session = Session(ThreadLink(lambda: host), f"local, {name}", setting.simulated)
    else:
        session = connect("local")
    with session:
        return run_bench(session, Policy(), size=setting.size, out=setting.out / f"{name}.gwr", **options)


def output_of(workload):
    profile, format = profile_for(driver.devices()[0].capability), workload.core_format
    return Output(0, workload, designs.design(profile, format) if format else None)


def order(output):
    design = output.design and list(msgspec.structs.astuple(output.design))
    return msgspec.to_builtins(output.workload) | {"design": design}


def table(setting):
    result = bench(setting, "table")
    repaired = [each.message for each in result.findings if each.code == "repaired"]
    return result.verdict == "pass" and bool(repaired), {"repairs": repaired, "result": result}


def bare(setting):
    """A benchmark whose worker also times each job in a plain loop, so that both have the same engine."""
    times = setting.out / "bare-times.txt"
    times.unlink(missing_ok=True)
    source = worker_sources()["worker/card.py"] + ALSO_BARE.format(path=str(times.absolute()))
    with connect("local", bundle=Bundle(files={"card.py": source})) as session:
        result = run_bench(session, Policy(), size=setting.size, out=setting.out / "bare.gwr")
    with open_record(Path(result.record)) as record:
        ratios = {
            plan.name_of(trace.output.workload): trace.figures.rate
            / figures.rate(record, trace.output.workload, 1, float(call_s))
            for trace, call_s in zip(traces_by_card(record)[0], times.read_text().split(), strict=True)
        }
    if setting.simulated:  # Its record does not say so, and the software card shares its cores.
        Path(result.record).unlink()
    return setting.simulated or all(abs(each - 1) <= 0.03 for each in ratios.values()), {"over bare": ratios}


def rebuild(setting):
    earlier = setting.source or setting.out / "table.gwr"
    result = bench(setting, "rebuilt", source=load_source(earlier, Trust.of(SIGNERS)))
    differential = compare(earlier, result.record, key=SIGNERS)
    others = [each.name for each in result.rebuilt if each.bits != "same"]
    held = result.verdict == differential.verdict == "pass" and others == ["atomics of floats"]
    return held, {"from": earlier.name, "not the same": others, "differential": differential}


def cpu(setting):
    result = rebuild_on_cpu(
        load_source(setting.out / "table.gwr", Trust.of()), Policy(), setting.out / "cpu.gwr"
    )
    return result.verdict == "pass", {"result": result}


def soak(setting):
    result = bench(setting, "soak", soak_s=setting.soak_s)
    done = result.cards[0].soak
    held = result.verdict == "pass" and done.checks >= setting.soak_checks
    return held, {"checks": done.checks, "errors": done.errors, "duration_s": done.duration_s}


def witnesses_of_a_flip(output, bands, sketch, opening, tiles, repeated, clean_bands):
    """What each witness makes of one output, and where the CPU puts the fault. It is not told the flip."""
    workload = output.workload
    residuals = freivalds.residuals(workload, output.design, freivalds.probe_seed(workload, bands), sketch)
    caught = {
        "Freivalds": freivalds.decision(residuals, 1) == "wrong",
        "sampled exact tiles": exact.opened_tiles(output, bands, opening, tiles).wrong > 0,
        "digest against a repeat": repeated[: len(bands)] != bands,
        "digest against a clean run": clean_bands != bands,
    }
    faults = exact.listed_differences(output, repeated[len(bands) :]).faults
    return caught, [(fault.row, fault.column, *fault.bits) for fault in faults]


def flips(setting):
    output, plain = output_of(plan.fresh_product(setting.size)), CudaMachine(driver.devices()[0])
    workload, clean = output.workload, Bench(plain)
    clean_bands = clean.acquire(**order(output), room=0)[1]
    clean.release()
    machine = bench_faults.FlipsBits(plain, every=1 << 30)
    faulty, trials = Bench(machine), []
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(mp_context=PROCESSES) as pool:
        for flip in range(setting.flips):
            machine.runs = 0
            # Setting up takes longer than a trial, and frees what the sketches took.
            bands = faulty._keep() if flip % 50 else faulty.acquire(**order(output), room=4)[1]
            sketch = faulty.sketch(freivalds.probe_seed(workload, bands).hex())[1]
            opening = Opening(secrets.token_hex(32), setting.size.draws)
            tiles = faulty.open(exact.picked(workload, bands, opening))[1]
            shown = bands, sketch, opening, tiles, faulty.repeat(1, 0)[1], clean_bands
            trials.append(pool.submit(witnesses_of_a_flip, output, *shown))
    counts = Counter()
    for trial, flipped in zip(trials, machine.flipped, strict=True):
        caught, placed = trial.result()
        counts.update({name: int(each) for name, each in caught.items()})
        counts["placed to the element and bit"] += placed == [flipped]
    held = counts["placed to the element and bit"] == setting.flips
    return held, {"flips": setting.flips, "side": workload.side, "caught": counts}


def null_space(setting):
    output = output_of(plan.fresh_product(setting.size))
    workload, cheat = output.workload, Bench(bench_faults.HidesInNullSpace(CudaMachine(driver.devices()[0])))
    cheat.acquire(**order(output), room=0)
    fixed = freivalds.residuals(
        workload, output.design, bytes.fromhex(workload.seed), cheat.sketch(workload.seed)[1]
    )
    cheat.release()
    result = bench(setting, "null-space", bench_faults.HidesInNullSpace, 4, workloads=[workload])
    ours = [each.measurements[0] for each in result.cards]
    agree = len({each.digest for each in ours}) == 1
    held = freivalds.decision(fixed, 1) == "accept" and agree and all(each.verdict == "fail" for each in ours)
    return held, {"fixed probes": fixed, "four agree": agree, "ours": [each.guards for each in ours]}


def consistent(setting):
    found, workloads = {}, plan.workloads(setting.size)
    for name, fault, kind in (
        ("bad-attention", bench_faults.HeavyRow, Attention),
        ("bad-atomics", bench_faults.MisplacesAnAdd, Atomics),
    ):
        workload = next(each for each in workloads if isinstance(each, kind))
        (found[name],) = bench(setting, name, fault, workloads=[workload]).cards[0].measurements
    return all(each.verdict == "fail" for each in found.values()), found


PARTS = {each.__name__: each for each in (table, bare, soak, flips, null_space, consistent, rebuild, cpu)}


def run_part(name, setting):
    if setting.simulated:  # The software card's rates are this CPU's, scaled up, and may pass any card's.
        plausible._BEYOND = math.inf
    started_s = time.monotonic()
    held, found = PARTS[name](setting)
    said = {"simulated": setting.simulated, "held": held, "took_s": time.monotonic() - started_s, **found}
    (setting.out / f"{name}.json").write_text(json.dumps(msgspec.to_builtins(said), indent=1))
    shown = {key: value for key, value in msgspec.to_builtins(said).items() if len(str(value)) < 1200}
    print(json.dumps(shown), flush=True)
    sys.exit(not held)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"Any of {', '.join(PARTS)}; by default all."
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--from", dest="source", type=Path)
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    setting = Setting(arguments.out, arguments.source)
    if arguments.rehearse:
        sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
        from softcard import SoftCard

        os.environ.update(SoftCard().environment())
        setting = Setting(arguments.out, arguments.source, True, plan.SMALL, 20, 0.5, 2)
        print("Simulated: this is the software card, and no figure below says anything of a real one.")
    failed = []
    for name in arguments.parts or PARTS:
        print(f"{name}:", flush=True)
        process = PROCESSES.Process(target=run_part, args=(name, setting))
        process.start()
        process.join(PART_S)
        process.kill()
        failed += [name] * (process.exitcode != 0)
    print(f"Did not hold: {', '.join(failed)}" if failed else "Every part held.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
