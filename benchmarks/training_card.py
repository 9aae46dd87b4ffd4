"""Gathers the evidence for receipts that only a real card can give, into a folder.

python benchmarks/training_card.py FOLDER                  # on the card
python benchmarks/training_card.py FOLDER --predict        # on a CPU: makes the predictions, in hours
python benchmarks/training_card.py FOLDER --against PREDICTIONS

The small runs come first: they are held to the predictions in tests/training/samples, and one that differs
names the operator. `--only NAME` picks runs. `pytest tests/training -m gpu` tries each operator alone.
"""

import argparse
import collections
import contextlib
import json
import os
import statistics
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import msgspec
import torch
from training import EXAMPLES, GPT, SEEDS, losses_in, step_s, stock, stretches

import gpuwitness
from gpuwitness.training.machines.card import Card

SAMPLES = Path(__file__).parents[1] / "tests" / "training" / "samples"
RUNS = {
    "gpt": ("gpt.py", ""),
    "llama": ("llama.py", ""),
    "resnet": ("resnet.py", ""),
    # 369 M parameters, which with AdamW's two moments fill 4.4 GB.
    "large": ("gpt.py", "--steps 3 --layers 13 --width 1536 --heads 12 --context 64 --batch 1"),
}
GPT2 = "--layers 12 --heads 12 --width 768 --context 1024 --batch 16 --vocabulary 50304 --dropout 0"
TIMED_STEPS, PROFILED_STEPS = 24, 3


def speed(out):
    """After the timed steps come a few that wait for the card at each operator, to time those."""
    arguments = [*GPT2.split(), f"--steps={TIMED_STEPS + PROFILED_STEPS}"]
    _, theirs = stock(arguments)
    times, spent_ms, perform = [], collections.Counter(), Card.perform
    waits_s, read = [0.0], Card.read

    def timed_read(card, *arguments):
        started_s = time.perf_counter()
        card._device.synchronize()
        waits_s[-1] += time.perf_counter() - started_s
        read(card, *arguments)

    def waited_for(card, name, function, args, kwargs):
        card._device.synchronize()
        started_s = time.perf_counter()
        result = perform(card, name, function, args, kwargs)
        card._device.synchronize()
        shapes = [list(x.shape) for x in args if hasattr(x, "shape")]
        spent_ms[f"{name} {shapes}"] += 1000 * (time.perf_counter() - started_s) / PROFILED_STEPS
        return result

    def progress(task, done, total):
        times.append(time.perf_counter())
        waits_s.append(0.0)
        Card.perform = waited_for if done >= TIMED_STEPS else perform

    with mock.patch.multiple(Card, perform=perform, read=timed_read):
        result = gpuwitness.record(GPT, arguments, out=out, progress=progress)
    record_s, stock_s = step_s(times[:TIMED_STEPS]), step_s(theirs)
    figures = {"record_s": record_s, "stock_s": stock_s, "ratio": record_s / stock_s}
    figures |= {"waiting_for_the_card_s": statistics.median(waits_s[2:TIMED_STEPS]), "result": result}
    return figures | {"operators_ms": {name: round(ms, 2) for name, ms in spent_ms.most_common()}}


def kernels(out):
    """The card's own time in a step, by kernel: what `record` would take if the host cost nothing."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        gpuwitness.record(GPT, [*GPT2.split(), f"--steps={TIMED_STEPS}"], out=out)
    ran = [each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    ran.sort(key=lambda each: each.time_range.start)
    # A step ends with the digest of its state. One more, of the weights, ends the run.
    ends = [at for at, each in enumerate(ran) if each.name == "digest"]
    spent_ms = collections.Counter()
    for each in ran[ends[-2 - PROFILED_STEPS] : ends[-2]]:
        spent_ms[each.name] += each.time_range.elapsed_us() / 1000 / PROFILED_STEPS
    by_kernel = {name: round(ms, 2) for name, ms in spent_ms.most_common()}
    return {"card_ms": spent_ms.total(), "kernels_ms": by_kernel}


def curve(out):
    """Stock PyTorch on the card, beside the losses that the GPT's run printed."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        others = [*pool.map(lambda seed: next(stock(["--seed", str(seed)])), SEEDS)]
    return stretches(losses_in(out.with_name("gpt.log").read_text()), others)


def jobs(options):
    for name, (script, arguments) in RUNS.items() if options.predict else ():
        yield name, gpuwitness.predict, (EXAMPLES / script, arguments.split()), {"card": "h100"}
    if options.predict:
        return
    for sample in sorted(SAMPLES.glob("*.gwr")):
        yield (
            f"small-{sample.stem}",
            gpuwitness.record,
            (EXAMPLES / f"{sample.stem}.py",),
            {"against": sample},
        )
    yield "speed", speed, (), {}
    yield "kernels", kernels, (), {}
    for name, (script, arguments) in RUNS.items():
        against = options.against and options.against / f"{name}.gwr"
        yield name, gpuwitness.record, (EXAMPLES / script, arguments.split()), {"against": against}
    yield "curve", curve, (), {}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--predict", action="store_true")
    parser.add_argument("--against", type=Path, metavar="PREDICTIONS")
    parser.add_argument("--only", action="append", metavar="NAME")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    # One process, so that each kernel is compiled once. A run that fails does not cost the others.
    for name, job, arguments, more in jobs(options):
        if options.only and name not in options.only:
            continue
        started = time.perf_counter()
        with (options.folder / f"{name}.log").open("w") as log, contextlib.redirect_stderr(log):
            try:
                outcome = msgspec.to_builtins(job(*arguments, out=options.folder / f"{name}.gwr", **more))
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                outcome = {"error": str(error)}
        (options.folder / f"{name}.json").write_text(json.dumps(outcome, indent=1))
        print(f"{name}, {time.perf_counter() - started:.0f} s: {json.dumps(outcome)[:400]}", flush=True)


if __name__ == "__main__":
    main()
