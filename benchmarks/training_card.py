"""Gathers the evidence for receipts that only a real card can give, into a folder.

python benchmarks/training_card.py FOLDER                  # on the card
python benchmarks/training_card.py FOLDER --predict        # on a CPU: makes the predictions, in hours
python benchmarks/training_card.py FOLDER --against PREDICTIONS

The small runs come first: they are held to the predictions in tests/features/receipts/samples, and one
that differs names the operator. `--only NAME` picks runs. `pytest tests/runtime -m gpu` tries each alone.
"""

import argparse
import collections
import contextlib
import functools
import json
import os
import statistics
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_float, c_uint64, c_void_p
from pathlib import Path
from unittest import mock

import msgspec
from training import EXAMPLES, SEEDS, ours, step_s, stepwise, stock, stretches

import gpuwitness
from gpuwitness.runtime.backends.cuda import Card

SAMPLES = Path(__file__).parents[1] / "tests" / "features" / "receipts" / "samples"
RUNS = {
    "gpt": ("gpt.py", ""),
    "llama": ("llama.py", ""),
    "resnet": ("resnet.py", ""),
    # 369 M parameters, which with AdamW's two moments fill 4.4 GB.
    "large": ("gpt.py", "--steps 3 --layers 13 --width 1536 --heads 12 --context 64 --batch 1"),
}
GPT2 = "--layers 12 --heads 12 --width 768 --context 1024 --batch 16 --vocabulary 50304 --dropout 0"
TIMED_STEPS, PROFILED_STEPS = 24, 3


@functools.cache
def stopwatch(device):
    """Times work on the card, which spins until all of it is queued, so that the host adds nothing."""
    spin, sink = device.load("die.cu").kernel("watch_clock"), device.alloc(16)
    start, end = (c_void_p(device.cuda.get(c_void_p, "cuEventCreate", 0)) for _ in range(2))

    def timed_ms(queue, host_ms):
        spin(1, 1, c_uint64(host_ms * 10**6), c_uint64(10**9), sink)
        device.cuda.call("cuEventRecord", start, None)
        result = queue()
        device.cuda.call("cuEventRecord", end, None)
        device.synchronize()
        return result, device.cuda.get(c_float, "cuEventElapsedTime", start, end)

    return timed_ms


def speed(out):
    """After the timed steps come a few that time each operator on the card, and take the least."""
    arguments = [*GPT2.split(), f"--steps={TIMED_STEPS + PROFILED_STEPS}"]
    _, theirs = stock(arguments)
    times, spent_ms, perform = [], collections.defaultdict(lambda: [0.0] * PROFILED_STEPS), Card.perform
    waits_s, read = [0.0], Card.read

    def timed_read(card, *arguments):
        started_s = time.perf_counter()
        card._device.synchronize()
        waits_s[-1] += time.perf_counter() - started_s
        read(card, *arguments)

    def waited_for(card, name, function, args, kwargs):
        shapes = [list(x.shape) for x in args if hasattr(x, "shape")]
        # One that takes only lists of tensors, such as Adam, needs longer to queue.
        queue = functools.partial(perform, card, name, function, args, kwargs)
        result, took_ms = stopwatch(card._device)(queue, 1 if shapes else 10)
        spent_ms[f"{name} {shapes}"][min(len(times) - TIMED_STEPS, PROFILED_STEPS - 1)] += took_ms
        return result

    def after_step(done):
        times.append(time.perf_counter())
        waits_s.append(0.0)
        Card.perform = waited_for if done >= TIMED_STEPS else perform

    with mock.patch.multiple(Card, perform=perform, read=timed_read):
        result = stepwise(gpuwitness.record, arguments, after_step, out=out)
    record_s, stock_s = step_s(times[:TIMED_STEPS]), step_s(theirs)
    figures = {"record_s": record_s, "stock_s": stock_s, "ratio": record_s / stock_s}
    least_ms = collections.Counter({name: round(min(each), 2) for name, each in spent_ms.items()})
    figures |= {"waiting_for_the_card_s": statistics.median(waits_s[2:TIMED_STEPS])}
    figures |= {"operators_on_the_card_s": least_ms.total() / 1000, "result": result}
    return figures | {"operators_ms": dict(least_ms.most_common())}


def curve(out):
    """Stock PyTorch on the card, beside the GPT's losses under `record`."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        others = [*pool.map(lambda seed: next(stock(["--seed", str(seed)])), SEEDS)]
    return stretches(ours(gpuwitness.record, [], out=out)[0], others)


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
