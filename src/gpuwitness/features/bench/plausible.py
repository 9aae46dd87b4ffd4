"""What no run of `bench` on a real card gives: work that it does not plan, and rates beyond the hardware."""

from collections.abc import Iterable, Iterator

import msgspec

from gpuwitness import catalog
from gpuwitness.core.verdict import Finding, Verdict
from gpuwitness.evidence.kinds import Log
from gpuwitness.features.bench import plan
from gpuwitness.features.bench.observations import Opening, Output, Request
from gpuwitness.hosts.inventory import Card
from gpuwitness.workloads.bench.spec import Copy, Workload

# A catalog's rate is a datasheet's peak, or what a card sustained, which on an H100 is 68% of that peak.
_BEYOND = 2
# A card that the catalog lacks may be a generation faster than its fastest.
_NEWER = 2


def unplanned(log: Log, request: Request) -> Iterator[Finding]:
    """Smaller work, fewer draws or no fresh inputs would pass on a CPU, or copied from another record.

    A rebuild has the workloads that its source got through, so it may have fewer.
    """
    size = plan.SMALL if log.simulated else plan.REAL
    table = [plan.fresh_product(size)] if request.soak_s else plan.workloads(size)
    allowed = _shapes([*table, *filter(None, map(plan.repair_of, table))])
    made = [entry.read(Output) for name in ("output", "earlier") for entry in log.entries(name)]
    is_whole = request.soak_s or request.source_sha256 or _shapes(request.workloads) == _shapes(table)
    if (
        not is_whole
        or not _shapes(each.workload for each in made) <= allowed
        or (request.soak_s and len({(each.card, each.workload) for each in made}) < len(made))
        or any(entry.read(Opening).draws < size.draws for entry in log.entries("opening"))
    ):
        yield Finding(
            "unplanned",
            "The record holds other work than `bench` asks for; run `gpuwitness bench` again.",
            Verdict.INCONCLUSIVE,
        )


def _shapes(workloads: Iterable[Workload]) -> set[Workload]:
    """With every fresh seed made the same."""
    return {
        each if each.seed == plan.COMMON_SEED else msgspec.structs.replace(each, seed="0" * 64)
        for each in workloads
    }


def impossible_rate(name: str, card: Card, workload: Workload, rate: float) -> Iterator[Finding]:
    model = catalog.identify(card.name, card.memory_mib)
    most = _peak(model, workload) if model else _NEWER * max(_peak(m, workload) for m in catalog.models())
    if rate > _BEYOND * most:
        message = (
            f"The host reports {rate:,.0f} {plan.unit_of(workload)[0]} in the {name}; "
            "no such card is that fast."
        )
        yield Finding("impossible-rate", message, Verdict.INCONCLUSIVE)


def _peak(model: catalog.Model, workload: Workload) -> float:
    """In the workload's unit. Copies go through the card's memory, and each atomic add reads a word of it."""
    if isinstance(workload, Copy) or workload.core_format is None:
        return model.bandwidth_gbs
    # A short run on a board with little power can be far above its sustained rate.
    tflops = model.tflops if model.measured else model.peak_tflops
    fp8_tflops = model.fp8_tflops if model.measured else None
    return (fp8_tflops or 2 * tflops) if workload.core_format == "e4m3" else tflops
