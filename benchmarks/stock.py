"""What `--stock` costs on GPT-2 124M, beside the same script without it.

python benchmarks/stock.py record      # on a card, at 16 x 1024
python benchmarks/stock.py predict     # on a CPU, at the same size; give it 24 GB and 20 minutes

A step's time is the median gap between the lines that the script prints, past its first steps.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples" / "training"
GPT = str(EXAMPLES / "gpt.py")
GPT2 = "--layers 12 --heads 12 --width 768 --context 1024 --vocabulary 50304 --dropout 0"
MOST = {"the settings": 1.05, "PyTorch's defaults": 1.2, "float32 PyTorch": 4}


def step_s(command, options, skipped):
    arguments = [sys.executable, "-u", *command, *f"{GPT2} {options}".split()]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        lines = [(time.perf_counter(), line) for line in run.stdout]
    if run.returncode:
        sys.exit("".join(line for _, line in lines))
    times = [at for at, line in lines if line.startswith("step ")][skipped:]
    return statistics.median(after - before for before, after in itertools.pairwise(times))


def ours(folder, *command):
    return ["-m", "gpuwitness", *command, GPT, "--stock", "--out", f"{folder}/run.gwr", "--"]


def hashing_ms():
    """Of the weights and AdamW's two moments, by the card's own clock."""
    import torch

    from gpuwitness.cuda import driver
    from gpuwitness.runtime.stock.hashing import CardHasher

    hasher, state = CardHasher(driver.devices()[0]), [torch.rand(3 * 124_475_904, device="cuda")]
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    for mark in marks:
        hasher.of_tensors(state)
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(before.elapsed_time(after) for before, after in itertools.pairwise(marks))


def record(folder):
    options = "--batch 16 --steps 100"
    peers = {"the settings": [str(EXAMPLES / "plain.py"), "", GPT], "PyTorch's defaults": [GPT]}
    theirs = {name: step_s(command, options, 10) for name, command in peers.items()}
    own_s = step_s(ours(folder, "record"), options, 10)
    print(f"Hashing the state alone takes {hashing_ms():.2f} ms.")
    return own_s, theirs


def predict(folder):
    options = "--batch 16 --steps 2"
    theirs = {"float32 PyTorch": step_s([GPT], f"{options} --device cpu --precision float32", 0)}
    return step_s(ours(folder, "predict", "--for", "h100"), options, 0), theirs


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        own_s, peers_s = {"record": record, "predict": predict}[sys.argv[1]](scratch)
    ratios = (f"{own_s / s:.3f} times {name} ({1000 * s:,.1f} ms)" for name, s in peers_s.items())
    print(f"{1000 * own_s:,.1f} ms a step: {', '.join(ratios)}")
    sys.exit(any(own_s / s > MOST[name] for name, s in peers_s.items()))
