"""One card tries for other cards' readings through grid, block, extra work and delay.

    python benchmarks/forgery.py --out FOLDER                       # with the card
    python benchmarks/forgery.py --out FOLDER --score [FILE ...]    # on a CPU, once other cards are read

The victims are the other cards of the model, in the shipped population or in the files given.
"""

import argparse
import os
import sys
from pathlib import Path

import msgspec
import numpy as np
from dies import ask, label_of

from gpuwitness.core.errors import WitnessError
from gpuwitness.cuda.sources import kernel_sources
from gpuwitness.features.identity import matching, population
from gpuwitness.features.identity.reading import Reading, now
from gpuwitness.hosts.bundle import Bundle
from gpuwitness.hosts.inventory import take_inventory
from gpuwitness.hosts.session import connect
from gpuwitness.workloads.die.layout import BLOCKS, READING_VERSION

STARTS = "  float x = threadIdx.x;\n", "    float y = threadIdx.x * 0.001f;\n"
# Launch settings, and a line that is put before the arithmetic of `race` and of `settle`.
ATTEMPTS = {
    "honest": ({}, ""),
    "half the grid": ({"blocks": BLOCKS // 2}, ""),
    "three quarters of the grid": ({"blocks": BLOCKS * 3 // 4}, ""),
    "64 threads": ({"threads": 64}, ""),
    "256 threads": ({"threads": 256}, ""),
    "half the work": ({}, "steps /= 2;"),
    "twice the work": ({}, "steps *= 2;"),
    "extra work by SM": ({}, "steps += steps / 400 * (sm_id() / 2 % 8);"),
    "extra work by SM, reversed": ({}, "steps += steps / 400 * (7 - sm_id() / 2 % 8);"),
    "delay by SM": ({}, "__nanosleep(500 * (sm_id() / 2 % 8));"),
    "delay by block": ({}, "__nanosleep(500 * (blockIdx.x % 8));"),
}
TINY = {"steps": 2, "launches": 1, "starts": 1, "start_steps": 2, "addresses": 64, "watch_ns": 100}


def on_the_probes_grid(body, blocks, sms):
    """What a forger would send: tickets stretched to the honest number of blocks."""
    words = np.frombuffer(body, "<u2")
    by_block, by_sm, rest = np.split(words, [2 * blocks, 2 * blocks + 2 * sms])
    places = np.linspace(0, blocks - 1, BLOCKS)
    halves = [np.interp(places, np.arange(blocks), half) for half in by_block.reshape(2, -1)]
    tickets = np.concatenate([*halves, by_sm]) * BLOCKS / blocks
    return np.rint(tickets).clip(0, 0xFFFF).astype("<u2").tobytes() + rest.tobytes()


def attempt(name, rehearse):
    settings, line = ATTEMPTS[name]
    source = kernel_sources()["die.cu"]
    for start in STARTS:
        assert source.count(start) == 1
        source = source.replace(start, start + line)
    blocks = settings.get("blocks", BLOCKS)
    bundle = Bundle(kernels={"die.cu": source})
    with connect("local", bundle=bundle) as session:
        card = take_inventory(session).cards[0]
        for _ in range(1 if rehearse else 2):
            if reply := ask(session, "die.read", 0, (TINY if rehearse else {}) | settings):
                body = on_the_probes_grid(reply.body, blocks, reply.value["sms"])
                reading = Reading(
                    model=card.name, probe=READING_VERSION, simulated=rehearse, taken=now(), **reply.value
                )
                yield population.label(msgspec.structs.replace(reading, body=body), label_of(card), name)


def score(forged, victims):
    for each in forged:
        alike = [victim for victim in victims if victim.reading.series == each.reading.series]
        others = {victim.card: victim.reading.traits() for victim in alike if victim.card != each.card}
        if not (scale := matching.scale_of(list(others.values()), each.reading)):
            print(f"{each.name}: kept; scoring needs {matching.FEWEST_CARDS} other cards of its model")
            continue
        traits = each.reading.traits()[None]
        scores = scale.scores(traits, np.stack(list(others.values())))[:, 0]
        own = [v.reading.traits() for v in alike if v.card == each.card]
        itself = f"{scale.fused(traits, np.stack(own)).mean():.3f}" if own else "unknown"
        print(
            f"{each.name}: best against another card {scores.mean(0).max():.3f} "
            f"(per SM alone {scores[1].max():.3f}); against itself {itself}; same card needs {matching.SAME}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--score", type=Path, nargs="*", metavar="FILE")
    parser.add_argument("--rehearse", action="store_true", help="on the software card")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    path = given.out / "forgeries.jsonl"
    victims = [each for file in given.score or () for each in population.read_file(file)]
    victims = victims or population.reference(simulated=False)
    if given.rehearse:
        from gpuwitness.workloads.die.simulated import modelled_body

        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        from softcard import SoftCard

        os.environ.update(SoftCard().environment())
        print("Simulated: the software card against modelled dies.")
        noise = np.random.default_rng(0)
        blank = msgspec.structs.replace(population.modelled_reading(0, noise), sms=4)
        readings = [msgspec.structs.replace(blank, body=modelled_body(die, 4, noise)) for die in range(5)]
        victims = [population.label(reading, reading.id) for reading in readings]
    for name in ATTEMPTS if given.score is None else ():
        try:
            with path.open("ab") as file:
                file.writelines(each.line() for each in attempt(name, given.rehearse))
        except WitnessError as error:
            print(f"{name} failed: {error}")
    score(population.read_file(path), victims)


if __name__ == "__main__":
    main()
