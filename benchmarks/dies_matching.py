"""Times matching among 20,000 enrolled cards, and grouping 5,000 readings. The dies are modelled."""

import os
import tempfile
import time

import numpy as np

from gpuwitness.features.identity.look_up import look_up
from gpuwitness.features.identity.matching import find_dies
from gpuwitness.features.identity.outcomes import sight
from gpuwitness.features.identity.population import modelled_reading
from gpuwitness.features.identity.store import open_store


def timed(title, job):
    wall_s, cpu_s = time.perf_counter(), time.process_time()
    result = job()
    print(f"{title}: {time.perf_counter() - wall_s:.2f} s, {time.process_time() - cpu_s:.2f} s of CPU")
    return result


def match(readings):
    with open_store(simulated=True) as store:
        return sight(readings, look_up(store, readings))


if __name__ == "__main__":
    noise = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as os.environ["GPUWITNESS_HOME"]:
        with open_store(simulated=True) as store:
            for die in range(20_000):
                store.add(f"{die:012x}", modelled_reading(die, noise))
        reading = modelled_reading(12_345, noise)
        found = timed("Opening the database and matching one among 20,000", lambda: match({0: reading}))
        assert found[0].id == f"{12_345:012x}"
    readings = {key: modelled_reading(key % 4900, noise) for key in range(5000)}
    assert len(timed("Grouping 5,000 readings", lambda: find_dies(readings)).groups) == 4900
