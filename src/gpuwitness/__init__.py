"""Know what a GPU is and what it did, without trusting its owner and without owning one.

The names in `__all__` are the whole public surface. Each is imported at first use.
"""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # For editors and type checkers alone.
    from gpuwitness.arithmetic import matmul as matmul
    from gpuwitness.core.errors import WitnessError as WitnessError
    from gpuwitness.core.verdict import Verdict as Verdict
    from gpuwitness.features.bench.api import bench as bench
    from gpuwitness.features.bench.own import Witness as Witness
    from gpuwitness.features.check.api import check as check
    from gpuwitness.features.fleet.api import fleet as fleet
    from gpuwitness.features.identity.identify import identify as identify
    from gpuwitness.features.identity.leaks import leaks as leaks
    from gpuwitness.features.inspection.run import inspect as inspect
    from gpuwitness.features.probe.run import probe as probe
    from gpuwitness.features.receipts.commands import predict as predict
    from gpuwitness.features.receipts.commands import record as record
    from gpuwitness.features.receipts.commands import replay as replay
    from gpuwitness.features.report.run import report as report
    from gpuwitness.features.verify.compare import compare as compare
    from gpuwitness.features.verify.steps import verify as verify
    from gpuwitness.features.watch.api import watch as watch

_BELOW_FEATURES = {
    "Verdict": "gpuwitness.core.verdict:Verdict",
    "WitnessError": "gpuwitness.core.errors:WitnessError",
    "matmul": "gpuwitness.arithmetic:matmul",
}


def __getattr__(name: str) -> object:
    homes = _BELOW_FEATURES | pkgutil.resolve_name(f"{__name__}.features:public")()
    if name == "__all__":
        return sorted(homes)
    if name not in homes:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(homes[name])
