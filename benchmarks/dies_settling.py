"""A candidate readout beside the probe's: the cycles that each SM's clock loses as a kernel starts.

    python benchmarks/dies_settling.py FOLDER --heat SECONDS   # with a card: adds it to FOLDER
    python benchmarks/dies_settling.py examples/settling       # without: scores those there

The race ranks the same loss, through tickets. This reads it from the SM's own cycle count.
Each pair of readings takes 2 s. Three are taken at rest, and five as the card cools from steady products.
"""

import argparse
import itertools
from ctypes import c_uint32, c_uint64
from pathlib import Path

import numpy as np
from check import multiplying, products
from dies import label_of
from scipy.stats import zscore

from gpuwitness.hosts.inventory import take_inventory
from gpuwitness.hosts.session import Refused, connect
from gpuwitness.identity.reading import split, take_readings
from gpuwitness.worker.nvidia import driver

# One warp watches the clocks, and 31 do the race's arithmetic.
SOURCE = """
typedef unsigned u32;
__device__ u32 now_ns() { u32 t; asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(t)); return t; }
__device__ u32 cycles() { u32 c; asm volatile("mov.u32 %0, %%clock;" : "=r"(c)); return c; }
extern "C" __global__ void settle(u32 steps, u32 sms, u32 points, u32 step_ns, uint2* out) {
  if (threadIdx.x >= 32) {
    float x = threadIdx.x;
    for (u32 step = 0; step < steps; step++) x = fmaf(x, 0.9999f, 0.5f);
    if (x == 0.25f) out->x = 0;  // Never, but it keeps the work.
  }
  u32 sm, start, time;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  if (threadIdx.x || sm >= sms) return;
  for (const u32 before = now_ns(); (start = now_ns()) == before;) {}
  out[sm * points] = make_uint2(start, cycles());
  for (u32 point = 1; point < points; point++) {
    while ((time = now_ns()) - start < point * step_ns) {}
    out[sm * points + point] = make_uint2(time, cycles());
  }
}
"""
STEPS, POINTS, STEP_NS = 70_000, 12, 8192
LAUNCHES = 2000
SCORED = slice(5, 8)  # 41 to 57 us, by when most clocks have locked again.
GHZ = 1.98  # What a Hopper's clock locks to.
RESTED, COOLING = 3, 5


def lost_cycles(device, sms):
    """By SM and point. Each launch is waited for, so that the clocks lock between them."""
    settle = device.load("settle.cu", {"settle.cu": SOURCE}).kernel("settle")
    shape, row_bytes = [*map(c_uint32, (STEPS, sms, POINTS, STEP_NS))], sms * POINTS * 8
    with device.alloc(LAUNCHES * row_bytes) as out:
        out.zero()
        for launch in range(LAUNCHES):
            settle(sms, 1024, *shape, c_uint64(out.address + launch * row_bytes))
            device.synchronize()
        marks = np.frombuffer(out.read(), np.uint32).reshape(LAUNCHES, sms, POINTS, 2)
    since = marks - marks[..., :1, :]
    return (GHZ * since[..., 0] - since[..., 1]).mean(0).astype(np.float32)


def record(out, heat_s):
    device, pairs = driver.devices()[0], []
    with connect("local") as session:
        inventory = take_inventory(session)
        card = label_of(inventory.cards[0])
        for number in range(RESTED + COOLING):
            if number == RESTED:
                with products("bf16") as (feature, _):
                    multiplying(feature, heat_s / 1.25)
            if isinstance(reading := take_readings(session, inventory, [0])[0], Refused):
                raise SystemExit(reading.message)
            pairs.append((split(reading.traits())[1], lost_cycles(device, reading.sms)))
    tickets, lost = zip(*pairs, strict=True)
    out.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(out / f"{card}.npz", tickets=tickets, lost=lost, heat_s=heat_s)


def apart(this, that):
    """As the matcher compares tickets: a root mean square, with each brought to a spread of 1."""
    return np.std(zscore(this) - zscore(that))


def score(folder):
    cards = {}
    for path in sorted(folder.glob("*.npz")):
        with np.load(path) as card:
            cards[path.stem] = {"tickets": card["tickets"], "lost cycles": card["lost"][..., SCORED].mean(-1)}
    if not cards:
        raise SystemExit(f"{folder} holds no card; `--heat` adds this machine's.")
    for readout in ("tickets", "lost cycles"):
        for name, card in cards.items():
            rested, cooling = np.split(card[readout], [RESTED])
            moved = max(apart(each, rested.mean(0)) for each in cooling)
            print(f"{readout}: heat moved {name} by up to {moved:.3f}")
        means = [card[readout][:RESTED].mean(0) for card in cards.values()]
        if distances := [apart(*pair) for pair in itertools.combinations(means, 2)]:
            print(f"{readout}: the nearest two of {len(cards)} cards are {min(distances):.3f} apart")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--heat", type=float, metavar="SECONDS")
    given = parser.parse_args()
    if given.heat is not None:
        record(given.folder, given.heat)
    score(given.folder)
