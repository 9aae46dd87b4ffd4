"""Adds what dies.py wrote to our readings, makes the shipped population of them, and scores `index_add_`."""

import argparse
import lzma
from collections import defaultdict
from pathlib import Path

import msgspec
import numpy as np

from gpuwitness.core.files import write_whole
from gpuwitness.features.identity import leaks, matching, population

READINGS = Path(__file__).with_name("readings") / "hoppers.jsonl.xz"


def whole_readings():
    lines = lzma.decompress(READINGS.read_bytes()).splitlines()
    return [msgspec.json.decode(line, type=population.Labelled) for line in lines]


def add(folders):
    kept = {each.reading.id: each for each in whole_readings()}
    for each in (each for folder in folders for each in population.read_file(folder / "readings.jsonl")):
        if reason := "It is simulated." if each.reading.simulated else matching.flaw(each.reading):
            print(f"Left out a reading of {each.card}. {reason}")
        else:
            kept.setdefault(each.reading.id, each)
    write_whole(READINGS, [lzma.compress(b"".join(each.line() for each in kept.values()))])
    write_whole(population.SHIPPED, [population.to_ship(kept.values())])
    print(f"{len(kept)} readings ship; `gpuwitness cards evaluate` scores them.")


def score_passive(folders):
    runs = defaultdict(list)
    for path in sorted(path for folder in folders for path in folder.glob("passive-*.npz")):
        with np.load(path) as run:
            model = f"{run['model']}{' (simulated, on a CPU)' * bool(run['simulated'])}"
            for variant in set(run.files) - {"model", "simulated"}:
                runs[model, variant].append((path.name.split("-")[1], run[variant]))
    for (model, variant), found in sorted(runs.items()):
        labels = np.array([card for card, _ in found])
        for plane, name in enumerate(("lean", "sign")):
            right, p = leaks.identification(labels, [planes[plane] for _, planes in found])
            shown = f"{right:.0%} of {len(labels)} right, p {p:.4f}" if len(set(labels)) > 1 else "one card"
            print(f"{model}, {variant}, {name}: {shown}")
        if variant == "shifted":
            pairs = zip(runs[model, "fixed"], found, strict=False)
            moved = np.mean([(a[1] != b[1]).mean() for (_, a), (_, b) in pairs])
            print(f"{model}: moving the allocation within a process changes {moved:.2%} of signs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="*")
    given = parser.parse_args()
    add(given.folders)
    score_passive(given.folders)
