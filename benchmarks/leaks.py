"""`leaks` on cards that cannot be reached at one time.

python benchmarks/leaks.py --out FOLDER           # with each card in turn
python benchmarks/leaks.py --out FOLDER --pool    # with none: judges the folder's records as one run
"""

import argparse
import tempfile
import time
from pathlib import Path

import msgspec

import gpuwitness
from gpuwitness.core.policy import Policy
from gpuwitness.evidence.journal import Journal
from gpuwitness.evidence.record import open_record
from gpuwitness.features.identity.leaks import LEAKS, Run
from gpuwitness.views.terminal import rendered


def pooled(paths, simulated):
    """Each record must be of other cards."""
    numbers = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        Journal(Path(folder, "pooled.gwr"), LEAKS, simulated=simulated) as journal,
    ):
        for path in paths:
            with open_record(path) as record:
                for entry in record.entries("run"):
                    run = entry.read(Run)
                    card = numbers.setdefault((path, run.card), len(numbers))
                    blobs = [*map(record.blob, entry.blobs)]
                    journal.observe("run", msgspec.structs.replace(run, card=card), blobs=blobs)
        return LEAKS.decide(journal, Policy())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--pool", action="store_true")
    parser.add_argument(
        "--rehearse", action="store_true", help="on a simulated host, with PyTorch on the CPU"
    )
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    if given.pool:
        result = pooled(sorted(given.out.glob("leaks-*.gwr")), given.rehearse)
    else:
        record = given.out / f"leaks-{time.time_ns()}.gwr"
        result = gpuwitness.leaks("sim:honest" if given.rehearse else "local", out=record)
    print(rendered(result)[1], end="")
