"""What `predict` costs beside stock float32 PyTorch on this CPU, and whether it trains as well.

python benchmarks/training.py speed [GPT ARGUMENTS]
python benchmarks/training.py curve [GPT ARGUMENTS]
python benchmarks/training.py host [GPT ARGUMENTS]

`host` times `record` over a driver that does nothing. No card can make a step shorter than that.
"""

import contextlib
import ctypes
import io
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import gpuwitness
from gpuwitness.cuda.libraries import PATH_VARIABLE
from gpuwitness.features.receipts import job
from gpuwitness.runtime.process import caller

EXAMPLES = Path(__file__).parents[1] / "examples" / "training"
GPT = EXAMPLES / "gpt.py"
ON_CPU = ("--device", "cpu", "--precision", "float32")
# One more honest run falls outside n others with chance 2 / (n + 1), so a few seeds show little.
SEEDS = range(1, 33)
STRETCH_STEPS = 50


def stock(arguments):
    """Each step's loss, and when it was printed. The process is a fresh one, with no virtual device."""
    with subprocess.Popen(
        [sys.executable, "-u", GPT, *arguments], stdout=subprocess.PIPE, text=True
    ) as child:
        lines = [(float(line.split()[-1]), time.perf_counter()) for line in child.stdout]
    if child.returncode:
        sys.exit("The stock run failed.")
    return zip(*lines, strict=True)


def stepwise(command, arguments, after_step, **options):
    """Runs the GPT in this process, where a benchmark's clocks and patches reach it, and tells each step."""

    def progress(task, done, total):
        if task.startswith("Training"):
            after_step(done)

    with mock.patch.object(caller, "stays_here", return_value=True), mock.patch.object(job, "_PROGRESS_S", 0):
        return command(GPT, arguments, progress=progress, **options)


def ours(command, arguments, **options):
    """The same under `predict` or `record`, and the result."""
    times = []
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        result = stepwise(command, arguments, lambda _: times.append(time.perf_counter()), **options)
    return losses_in(printed.getvalue()), times, result


def losses_in(printed):
    return [float(loss) for loss in re.findall(r"loss (\S+)", printed)]


def step_s(times):
    """The first two steps compile, allocate and trace."""
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times[1:]))


def speed(arguments, out):
    arguments = ["--steps", "5", *arguments]
    _, theirs = stock([*arguments, *ON_CPU])
    _, times, _ = ours(gpuwitness.predict, arguments, card="h100", out=out)
    print(f"predict {step_s(times):.2f} s a step, stock float32 {step_s(theirs):.2f} s")
    print(f"ratio {step_s(times) / step_s(theirs):.2f} (at most 8 is wanted)")


def stretches(losses, others):
    """The mean loss of each stretch of steps, beside the least and greatest of the others'."""
    rows = []
    for first in range(0, len(losses), STRETCH_STEPS):
        mine, *theirs = (statistics.mean(each[first : first + STRETCH_STEPS]) for each in (losses, *others))
        place = "within" if min(theirs) <= mine <= max(theirs) else "OUTSIDE"
        spread = f"{min(theirs):.4f} to {max(theirs):.4f}"
        apart = statistics.NormalDist.from_samples(theirs).zscore(mine)
        rows.append(f"from step {first + 1}: {mine:.4f}, {place} {spread}; {apart:+.1f} deviations")
    return rows


def curve(arguments, out):
    others = [next(stock([*arguments, *ON_CPU, "--seed", str(seed)])) for seed in SEEDS]
    print(*stretches(ours(gpuwitness.predict, arguments, card="h100", out=out)[0], others), sep="\n")
    print(f"The receipt has {out.stat().st_size} bytes.")


def host(arguments, out):
    library = out.with_name("null_card.so")
    subprocess.run(
        ["cc", "-shared", "-fPIC", Path(__file__).with_name("null_card.c"), "-o", library], check=True
    )
    for name in ("libcuda.so.1", "libnvrtc.so.13", "libcublasLt.so.13"):
        out.with_name(name).symlink_to(library)
    os.environ[PATH_VARIABLE] = str(out.parent)
    launches, steps = ctypes.c_long.in_dll(ctypes.CDLL(library), "launches"), []

    def after_step(done):
        steps.append((time.process_time(), launches.value))

    with contextlib.redirect_stderr(io.StringIO()):
        stepwise(gpuwitness.record, ["--steps", "20", *arguments], after_step, out=out, simulated=True)
    times, counts = zip(*steps, strict=True)
    print(
        f"No card: {1000 * step_s(times):.0f} ms of processor time and {step_s(counts):.0f} launches a step"
    )


if __name__ == "__main__":
    parts = {"speed": speed, "curve": curve, "host": host}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        parts[sys.argv[1]](sys.argv[2:], Path(folder, "said.gwr"))
