"""The one table of the kinds of record. Each is imported only when a record of that kind is read."""

import pkgutil

from gpuwitness.core.errors import WitnessError
from gpuwitness.core.text import printable
from gpuwitness.evidence.kinds import Kind

# One line a kind: its name, and "module:attribute" of its Kind.
KINDS: dict[str, str] = {
    "bench": "gpuwitness.features.bench.kind:BENCH",
    "check": "gpuwitness.features.check.kind:CHECK",
    "identify": "gpuwitness.features.identity.identify:IDENTIFY",
    "leaks": "gpuwitness.features.identity.leaks:LEAKS",
    "probe": "gpuwitness.features.probe.kind:PROBE",
    "products": "gpuwitness.features.bench.own:PRODUCTS",
    "receipt": "gpuwitness.features.receipts.receipt:RECEIPT",
    "watch": "gpuwitness.features.watch.decide:WATCH",
}


def kind_named(name: str) -> Kind:
    if name not in KINDS:
        raise WitnessError(
            "unknown-kind",
            f"This gpuwitness cannot read a record of the kind '{printable(name)}'; upgrade it.",
        )
    kind: Kind = pkgutil.resolve_name(KINDS[name])
    return kind
