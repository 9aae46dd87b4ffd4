"""Reads every card of a machine for the shipped population. Run it at each start of a card's machine.

    python benchmarks/dies.py --out FOLDER [--passive] [--loaded]   # with the card
    python benchmarks/dies_add.py FOLDER                            # afterwards, in a checkout

Three fresh processes, which allocate differently, each take a reading.
Files are only added to, so one folder can serve many machines.
"""

import argparse
import hashlib
import json
import sys
import time
from pathlib import Path

import numpy as np

from gpuwitness.core.errors import WitnessError
from gpuwitness.features.identity import matching, population
from gpuwitness.features.identity.reading import take_readings
from gpuwitness.hosts.bundle import Bundle, worker_sources
from gpuwitness.hosts.inventory import take_inventory
from gpuwitness.hosts.session import Refused, connect

PADS_MIB = (0, 333, 1500)
# The first is as published. The second shows what the allocation alone does, within one process. The rest
# average over L2 slices, and the last, which `leaks` uses, also over the SM that gets the first block.
VARIANTS = {
    "fixed": {"moving": "nothing", "stirred": False},
    "shifted": {"moving": "nothing", "stirred": False, "pad_mib": 37},
    "output": {"moving": "output", "stirred": False},
    "all": {"moving": "all", "stirred": False},
    "stirred": {"moving": "output", "stirred": True},
}
HOLD = """
class Hold:
    def __init__(self, device):
        self.device = device

    def take(self, mib):
        self.held = self.device.alloc(mib << 20)
        return {}, b""

FEATURES["hold"] = Hold
"""


def label_of(card):
    return hashlib.sha256(card.uuid.encode()).hexdigest()[:12]


def ask(session, op, card, order):
    reply = session.ask(op, {card: order}, dict, timeout_s=120, max_body_bytes=1 << 20).replies[card]
    if isinstance(reply, Refused):
        print(f"card {card}: {op} failed: {reply.message}")
        return None
    return reply


def visit(out, rehearse, run, pad_mib, passive):
    bundle = Bundle(files={"card.py": worker_sources()["worker/card.py"] + HOLD})
    with connect("sim:honest-8" if rehearse else "local", bundle=bundle) as session:
        inventory = take_inventory(session)
        for index, card in enumerate(inventory.cards):
            # A simulated card's id changes with each process.
            label = f"{index:012x}" if rehearse else label_of(card)
            if not rehearse:
                ask(session, "hold.take", index, {"mib": pad_mib})
            ask(session, "die.prepare", index, {})
            started_s = time.monotonic()
            reading = take_readings(session, inventory, [index])[index]
            took_s = time.monotonic() - started_s
            if isinstance(reading, Refused):
                print(f"{run}, card {index}: not read: {reading.message}")
            else:
                with (out / "readings.jsonl").open("ab") as file:
                    file.write(population.label(reading, label).line())
                facts = {"card": label, "reading": reading.id, "run": run, "pad_mib": pad_mib}
                facts |= {"took_s": round(took_s, 3), "paused": reading.paused, "simulated": rehearse}
                with (out / "runs.jsonl").open("a") as file:
                    print(json.dumps(facts), file=file)
                print(json.dumps(facts), matching.flaw(reading) or "")
            if passive:
                take_passive(session, index, out / f"passive-{label}-{time.time_ns()}.npz", card.name)


def take_passive(session, index, path, model):
    planes = {}
    for name, variant in VARIANTS.items():
        order = {"operator": "index_add", "deterministic": False, **variant}
        if reply := ask(
            session, "leaks.measure", index, order | {"repeats": 2 if session.simulated else 400}
        ):
            planes[name] = np.frombuffer(reply.body, np.int8).reshape(2, -1)
    np.savez_compressed(path, model=model, simulated=session.simulated, **planes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--passive", action="store_true", help="also run the `index_add_` variants")
    parser.add_argument("--loaded", action="store_true", help="one reading, just after a minute of load")
    parser.add_argument("--rehearse", action="store_true", help="on simulated cards")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    if given.rehearse:
        print("Simulated: none of this is from a card.")
    runs = [(f"process {number}", pad_mib, given.passive) for number, pad_mib in enumerate(PADS_MIB, 1)]
    for run, pad_mib, passive in [("after load", 77, False)] if given.loaded else runs:
        try:
            visit(given.out, given.rehearse, run, pad_mib, passive)
        except WitnessError as error:
            print(f"{run} failed: {error}")
    return not (given.out / "readings.jsonl").exists()


if __name__ == "__main__":
    sys.exit(main())
