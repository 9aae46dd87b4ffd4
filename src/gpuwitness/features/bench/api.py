"""The public `bench`."""

from os import PathLike

from gpuwitness.core import limits
from gpuwitness.core.duration import parse_duration
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.policy import load_policy
from gpuwitness.core.progress import Progress, silent
from gpuwitness.evidence.trust import Keys, Trust
from gpuwitness.features.bench import run as benching
from gpuwitness.features.bench.decide import CPU
from gpuwitness.features.bench.results import BenchResult
from gpuwitness.features.bench.stored import load_source
from gpuwitness.hosts.session import connect


def bench(
    target: str = "local",
    *,
    soak: str | float | None = None,
    source: str | PathLike[str] | None = None,
    key: Keys = None,
    out: str | PathLike[str] | None = None,
    policy: str | PathLike[str] | None = None,
    python: str | None = None,
    simulate: str | None = None,
    progress: Progress = silent,
) -> BenchResult:
    """Measures every card of a host, with a witness for each output, and writes a signed record.

    `soak`, in seconds or as in "10m", checks a steady load instead. `source` is an earlier benchmark's
    record, whose outputs are made again; the target may then be "cpu". `key` names its signer, if that
    is not this user.
    """
    thresholds, on_cpu = load_policy(policy), target.strip().lower() == CPU
    soak_s = 0 if soak is None else parse_duration(soak, "--soak", limits.SOAK_S)
    if soak_s and source is not None:
        raise WitnessError("bad-usage", "Give --soak or --from, not both.")
    if on_cpu and source is None:
        raise WitnessError(
            "bad-usage", "The target cpu can only redo a card's benchmark; name that record with --from."
        )
    earlier = None if source is None else load_source(source, Trust.of(key), progress)
    if on_cpu and earlier:
        return benching.rebuild_on_cpu(earlier, thresholds, out, progress)
    progress("Reaching the host", 0, 1)
    with connect(target, python=python, simulate=simulate) as session:
        return benching.run_bench(
            session, thresholds, soak_s=soak_s, source=earlier, out=out, progress=progress
        )
