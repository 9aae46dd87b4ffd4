"""Records a long run on a card, audits it on this CPU, forges a state, and times Dask workers.

    python benchmarks/segments.py --out FOLDER [--rehearse] [--only LANE]... [--outside "SCRIPT ARGUMENTS"]...

The lanes are `long`, `dask`, which needs no card, and `outside-1` and so on. Each has a process and a log,
and they run at once where there are cores enough. An `--outside` script is recorded and predicted for 12
steps, each time in a copy of its folder. A rehearsal uses the tests' software card and a short run: it tries
this script, and shows nothing of a real card.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

from msgspec.structs import replace

import gpuwitness
from gpuwitness.evidence.journal import Journal
from gpuwitness.features.receipts.events import NAME_OF, Saved
from gpuwitness.features.receipts.receipt import RECEIPT, read_receipt
from gpuwitness.features.receipts.segments.sampling import pick
from gpuwitness.features.receipts.segments.store import Store, block_digest
from gpuwitness.runtime import digests
from gpuwitness.runtime.process import caller

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = ROOT / "examples" / "training" / "gpt.py"

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--rehearse", action="store_true")
parser.add_argument("--outside", action="append", default=[])
parser.add_argument("--only", action="append", metavar="LANE")
parser.add_argument("--limit-s", type=int, default=360, help="For each lane.")
parser.add_argument("--lane", help=argparse.SUPPRESS)
options = parser.parse_args()
OUT = options.out.resolve()
STEPS, EVERY = (12, 3) if options.rehearse else (2000, 100)
MODEL = shlex.split("--layers=1 --heads=2 --width=32 --context=16 --batch=2")


def timed(job, *arguments, **settings):
    started = time.perf_counter()
    return job(*arguments, **settings), time.perf_counter() - started


def audit(name="long.gwr", **settings):
    return gpuwitness.replay(OUT / name, script=SCRIPT, **settings)


def seed_for(name, start):
    """One that picks the segment after this step."""
    receipt = read_receipt(OUT / name)
    starts = [0, *(saved.step for saved in receipt.each(Saved))][:-1]
    return next(
        seed for seed in map(str, itertools.count()) if pick(receipt.root, seed, starts, 1) == [start]
    )


def long_run():
    settings = {"out": OUT / "long.gwr", "save_every": EVERY, "simulated": options.rehearse}
    result, elapsed_s = timed(gpuwitness.record, SCRIPT, [*MODEL, f"--steps={STEPS}"], **settings)
    return {
        "ok": result.verdict == "pass",
        "steps": result.steps,
        "machine": read_receipt(OUT / "long.gwr").setup.machine,
        "elapsed_s": elapsed_s,
        "receipt_bytes": (OUT / "long.gwr").stat().st_size,
        "states_bytes": sum(path.stat().st_size for path in (OUT / "long.gwr.states").iterdir()),
    }


def sampled(**settings):
    result, elapsed_s = timed(audit, **settings)
    steps = [[each.first_step, each.last_step] for each in result.segments]
    said = [each.message for each in result.findings]
    return {"ok": result.verdict == "pass", "segments": steps, "said": said, "elapsed_s": elapsed_s}


def forged():
    """Flips one bit in the long run's second state, and signs a receipt that fixes the false state."""
    receipt, states = read_receipt(OUT / "long.gwr"), Store(OUT / "long.gwr.states")
    honest = [*receipt.each(Saved)][1]
    manifest = states.manifest(honest)
    blocks = list(manifest.blocks)
    data = [states.block(*each).copy() for each in zip(blocks, manifest.places, strict=True)]
    number = next(number for number, block in enumerate(blocks) if block.trained)
    data[number][0] ^= 1
    blocks[number] = replace(blocks[number], digest=block_digest(digests.pieces(data[number].data)))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(states.folder, Path(scratch) / "states"))
        false = Store(folder).save(
            honest.step, manifest.sent, [*states.tape(manifest)], blocks, data.__getitem__
        )
        with Journal(OUT / "forged.gwr", RECEIPT, simulated=options.rehearse) as journal:
            for event in receipt.events:
                journal.observe(NAME_OF[type(event)], false if event == honest else event)
        result = audit("forged.gwr", states=folder, segments=1, seed=seed_for("forged.gwr", EVERY))
    found = result.verdict, result.first_difference, result.tensors
    return {"ok": found == ("fail", honest.step, (blocks[number].name,)), "found": found}


def skipping():
    """Processor time between the ends of steps, in a replay of the second of four segments."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    arguments = shlex.split("--layers=2 --heads=4 --width=256 --context=128 --batch=4 --steps=12")
    out, ends = OUT / "wide.gwr", []
    gpuwitness.predict(SCRIPT, arguments, card="hopper", out=out, save_every=3)
    with (
        mock.patch.object(caller, "stays_here", return_value=True),  # Or the hook would not reach the script.
        register_optimizer_step_pre_hook(lambda *_: ends.append(time.process_time())),
    ):
        result = audit("wide.gwr", segments=1, seed=seed_for("wide.gwr", 3))
    skipped_s, computed_s = (ends[2] - ends[0]) / 2, (ends[5] - ends[3]) / 2
    return {"ok": result.verdict == "pass", "skipped_s": skipped_s, "ratio": skipped_s / computed_s}


@contextlib.contextmanager
def workers(count):
    from distributed import Client, LocalCluster

    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    settings = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": quiet}
    with (
        LocalCluster(n_workers=count, threads_per_worker=1, **settings) as cluster,
        Client(cluster) as client,
    ):
        yield cluster.scheduler_address, client


def scaling():
    """On the wide run, whose segments cost alike. It needs two idle cores."""
    elapsed_s, verdicts = {}, set()
    for count in (1, 2):
        with workers(count) as (address, _):
            result, elapsed_s[count] = timed(audit, "wide.gwr", cluster=address)
        verdicts.add(result.verdict)
    ratio = elapsed_s[2] / elapsed_s[1]
    return {"ok": verdicts == {"pass"} and ratio <= 0.6, "ratio": ratio, "elapsed_s": elapsed_s}


def killed():
    with workers(2) as (address, client), ThreadPoolExecutor(1) as pool:
        pids = client.run(os.getpid)
        job = pool.submit(audit, "wide.gwr", segments=2, cluster=address)
        while (
            not (busy := [worker for worker, tasks in client.processing().items() if tasks])
            and not job.done()
        ):
            time.sleep(0.1)
        time.sleep(2)
        os.kill(pids[busy[0]], signal.SIGKILL)
        result = job.result()
    return {"ok": result.verdict == "pass" and len(result.segments) == 2}


def in_a_copy(line, out, profile):
    script, *arguments = shlex.split(line)
    script = Path(script).resolve()
    job = functools.partial(gpuwitness.record, simulated=options.rehearse)
    job = functools.partial(gpuwitness.predict, card=profile) if profile else job
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(shutil.copytree(script.parent, Path(scratch) / "copy"))
        try:
            job(script.name, arguments, out=Path(scratch) / out.name, steps=12, save_every=4)
        finally:
            with contextlib.suppress(FileNotFoundError):
                shutil.copy(Path(scratch) / out.name, out)


def outside(lane, line):
    """The card runs first, and unbound, so that its receipt is kept whatever the CPU then makes."""
    said, did = (OUT / f"{lane}-{name}.gwr" for name in ("said", "did"))
    # A process to each, since a framework keeps settings from one run to the next.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        pool.submit(in_a_copy, line, did, None).result()
        pool.submit(in_a_copy, line, said, read_receipt(did).setup.profile).result()
    result = gpuwitness.compare(said, did)
    same_states = [*read_receipt(said).each(Saved)] == [*read_receipt(did).each(Saved)]
    return {
        "ok": result.verdict == "pass" and result.agreed_steps >= 10 and same_states,
        "agreed_steps": result.agreed_steps,
        "same_states": same_states,
        "said": [each.message for each in result.findings],
    }


LANES = {
    "long": {
        "long run": long_run,
        "forged state": forged,
        "audit on the card": lambda: sampled(segments=1, seed=seed_for("long.gwr", EVERY), gpu=True),
        "audit on the CPU": lambda: sampled(segments=2),
    },
    "dask": {
        "a skipped step against a computed one": skipping,
        "two workers against one": scaling,
        "killed worker": killed,
    },
} | {
    f"outside-{number}": {line: functools.partial(outside, f"outside-{number}", line)}
    for number, line in enumerate(options.outside, 1)
}


def follow(lane):
    results = {}
    for name, part in LANES[lane].items():
        try:
            results[name] = part()
        except Exception as error:
            traceback.print_exc()
            results[name] = {"ok": False, "error": repr(error)}
        (OUT / f"{lane}.json").write_text(json.dumps(results))


def apart(lane):
    again = [sys.executable, __file__, *sys.argv[1:]]
    command = ["timeout", "-k5", str(options.limit_s), *again, "--lane", lane]
    with (OUT / f"{lane}.log").open("w") as log:
        # The models are tiny, and idle threads that spin would spoil the workers' times.
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        status = subprocess.run(command, stdout=log, stderr=log, env=environment, check=False).returncode
    results = {name: {"ok": False, "error": f"status {status}; see {lane}.log"} for name in LANES[lane]}
    with contextlib.suppress(FileNotFoundError):
        results |= json.loads((OUT / f"{lane}.json").read_text())
    for name, result in results.items():
        print(f"{name}{' (simulated)' * options.rehearse}: {result}", flush=True)
    return results


def main():
    lanes = options.only or list(LANES)
    if unknown := {*lanes} - LANES.keys():
        parser.error(f"there is no lane {unknown.pop()}")
    if done := [lane for lane in lanes if (OUT / f"{lane}.log").exists()]:
        parser.error(f"{OUT} has the lane {done[0]} already")
    OUT.mkdir(parents=True, exist_ok=True)
    if options.rehearse:
        sys.path.insert(0, str(ROOT / "tests"))
        from softcard import SoftCard

        os.environ.update(SoftCard().environment())
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2 - 1)) as pool:
        results = {name: result for each in pool.map(apart, lanes) for name, result in each.items()}
    (OUT / "segments.json").write_text(json.dumps({"simulated": options.rehearse} | results, indent=1))
    sys.exit(not all(result["ok"] for result in results.values()))


if __name__ == "__main__":
    follow(options.lane) if options.lane else main()
