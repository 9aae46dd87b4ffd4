"""The public `fleet`: a run, and then its overview."""

import shlex
from datetime import datetime
from os import PathLike
from pathlib import Path

from gpuwitness import catalog
from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.policy import load_policy
from gpuwitness.core.progress import Progress, silent
from gpuwitness.features.fleet.folder import Settings, open_folder
from gpuwitness.features.fleet.listings import read_listings
from gpuwitness.features.fleet.results import FleetResult
from gpuwitness.features.fleet.run import Run
from gpuwitness.features.fleet.verdicts import withdraw_verdicts
from gpuwitness.features.fleet.view import write_overview
from gpuwitness.features.fleet.visit import Visitor
from gpuwitness.hosts import sim


def fleet(
    hosts: str | PathLike[str],
    *,
    jobs: int = 8,
    out: str | PathLike[str] | None = None,
    expect: str | None = None,
    quick: bool = False,
    policy: str | PathLike[str] | None = None,
    python: str | None = None,
    simulate: str | None = None,
    progress: Progress = silent,
) -> FleetResult:
    """Checks every host in a file, into the folder `out`. Given that folder again, it does what is left.

    It forks, so call it from a process whose other threads hold no locks.
    """
    if not 1 <= jobs <= limits.FLEET_JOBS:
        raise WitnessError("bad-usage", f"--jobs takes a number from 1 to {limits.FLEET_JOBS}.")
    catalog.models()  # A fault in the user's own rows must not be put down to each host.
    settings = Settings(quick=quick, policy=load_policy(policy), simulate=simulate)
    if simulate is not None:
        sim.open_host(simulate)  # A mistyped name is refused once, and not for each host.
    listings, notes = read_listings(Path(hosts), expect)
    path = Path(out or f"fleet-{datetime.now():%Y%m%d-%H%M%S}")
    with open_folder(path, settings) as folder:
        withdraw_verdicts(path)
        run = Run(folder, Visitor(path, settings, python), folder.identify(listings), jobs, progress)
        again = f"To go on, run the same with --out {shlex.quote(str(path))}"
        try:
            result = run.complete(notes)
            write_overview(result, run.outcomes)
        except WitnessError as error:
            raise WitnessError(error.code, f"{error.message} {again}") from None
        except KeyboardInterrupt as stop:
            stop.add_note(again)
            raise
    return result
