"""Adds what dies.py wrote to the shipped population, and scores its `index_add_` variants. Needs no card."""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

from gpuwitness.features.identity import leaks, matching, population


def add(folders, destination):
    present = {each.reading.id for each in population.read_file(destination)}
    for each in (each for folder in folders for each in population.read_file(folder / "readings.jsonl")):
        simulated = each.reading.simulated and destination.samefile(population.SHIPPED)
        if reason := "It is simulated." if simulated else matching.flaw(each.reading):
            print(f"Left out a reading of {each.card}. {reason}")
        elif each.reading.id not in present:
            present.add(each.reading.id)
            with destination.open("ab") as file:
                file.write(each.line())
    print(f"{destination} holds {len(present)} readings; `gpuwitness cards evaluate` scores them.")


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
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--to", type=Path, default=population.SHIPPED, help="another population file")
    given = parser.parse_args()
    given.to.touch()
    add(given.folders, given.to)
    score_passive(given.folders)
