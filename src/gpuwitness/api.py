"""The public functions that reach a host."""

from os import PathLike

from gpuwitness import catalog
from gpuwitness.arithmetic.profile_file import load_profile
from gpuwitness.core import limits
from gpuwitness.core.duration import parse_duration
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.policy import load_policy
from gpuwitness.core.progress import Progress, silent
from gpuwitness.features.bench import run as benching
from gpuwitness.features.bench.decide import CPU
from gpuwitness.features.bench.results import BenchResult
from gpuwitness.features.check.results import CheckResult
from gpuwitness.features.check.run import STEPS, run_check
from gpuwitness.features.probe import run as probing
from gpuwitness.features.probe.kind import ProbeResult
from gpuwitness.features.verify.benchmarks import load_source
from gpuwitness.hosts.session import connect


def check(
    target: str = "local",
    *,
    expect: str | None = None,
    quick: bool = False,
    profile: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    policy: str | PathLike[str] | None = None,
    python: str | None = None,
    simulate: str | None = None,
    progress: Progress = silent,
) -> CheckResult:
    """Challenges every card of a host at once, and writes a signed record.

    Raises `WitnessError` for bad arguments, and for a host that cannot be reached or has no card.
    """
    expected = None if expect is None else catalog.parse_expect(expect)
    thresholds = load_policy(policy)
    own = None if profile is None else load_profile(profile)
    progress("Reaching the host", 0, STEPS)
    with connect(target, python=python, simulate=simulate) as session:
        return run_check(session, expected, thresholds, quick=quick, profile=own, out=out, progress=progress)


def probe(
    target: str = "local",
    *,
    out: str | PathLike[str] | None = None,
    python: str | None = None,
    simulate: str | None = None,
    progress: Progress = silent,
) -> ProbeResult:
    """Recovers how a host's first card adds, and writes a signed record with a profile file beside it."""
    progress("Reaching the host", 0, probing.STEPS)
    with connect(target, python=python, simulate=simulate) as session:
        return probing.run_probe(session, out=out, progress=progress)


def bench(
    target: str = "local",
    *,
    soak: str | float | None = None,
    source: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    policy: str | PathLike[str] | None = None,
    python: str | None = None,
    simulate: str | None = None,
    progress: Progress = silent,
) -> BenchResult:
    """Measures every card of a host, with a witness for each output, and writes a signed record.

    `soak`, in seconds or as in "10m", checks a steady load instead. `source` is an earlier benchmark's
    record, whose outputs are made again; the target may then be "cpu".
    """
    thresholds, on_cpu = load_policy(policy), target.strip().lower() == CPU
    soak_s = 0 if soak is None else parse_duration(soak, "--soak", limits.SOAK_S)
    if soak_s and source is not None:
        raise WitnessError("bad-usage", "A soak rebuilds nothing; give --soak or --from, not both.")
    if on_cpu and source is None:
        raise WitnessError("bad-usage", "A CPU can only rebuild a card's benchmark; name one with --from.")
    earlier = None if source is None else load_source(source, progress)
    if on_cpu and earlier:
        return benching.rebuild_on_cpu(earlier, thresholds, out, progress)
    progress("Reaching the host", 0, 1)
    with connect(target, python=python, simulate=simulate) as session:
        return benching.run_bench(
            session, thresholds, soak_s=soak_s, source=earlier, out=out, progress=progress
        )
