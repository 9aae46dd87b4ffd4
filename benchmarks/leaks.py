"""Runs `gpuwitness leaks` on this machine's cards, and keeps its record and its result."""

import argparse
import time
from pathlib import Path

import msgspec

import gpuwitness
from gpuwitness.report.terminal import rendered

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--rehearse", action="store_true", help="on a simulated host, with PyTorch on the CPU"
    )
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    record = given.out / f"leaks-{time.time_ns()}.gwr"
    result = gpuwitness.leaks("sim:honest" if given.rehearse else "local", out=record)
    record.with_suffix(".json").write_bytes(msgspec.json.encode(result))
    print(rendered(result)[1], end="")
