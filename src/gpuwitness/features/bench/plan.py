"""What a benchmark measures, what each measurement is called, and what it is held to."""

import hashlib
import secrets

import msgspec

from gpuwitness import catalog
from gpuwitness.arithmetic import designs
from gpuwitness.hosts.inventory import Card
from gpuwitness.workloads.bench.spec import Atomics, Attention, Copy, Format, Product, Workload

COMMON_SEED = hashlib.sha256(b"gpuwitness/bench/1").hexdigest()
"""Every benchmark has these inputs, so that any two can be compared. One product has fresh ones."""
_FORMATS: tuple[Format, ...] = ("fp16", "bf16", "tf32", "e4m3")
# A card whose arithmetic is unknown is compared with this one's, and a near miss is not held against it.
_NEAREST_PROFILE = "hopper"


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    products: tuple[tuple[int, int], ...]
    """Each one's side and depth. The second is also that of the fresh product and of the soak."""
    attention: tuple[int, int]
    atomics: tuple[int, int]
    memory_side: int
    link_side: int
    batches: int
    batch_s: float
    draws: int


# Stored records are held to these two plans, so another plan is added beside them.
# Under 2048 a product takes less time than Python does to launch it. A copy of 1 GiB outruns any cache.
REAL = Plan(
    products=((2048, 2048), (4096, 4096), (8192, 8192)),
    attention=(4096, 128),
    atomics=(128, 1024),
    memory_side=16384,
    link_side=8192,
    batches=5,
    batch_s=0.2,
    draws=32,
)
SMALL = Plan(
    products=((32, 256), (128, 256)),
    attention=(64, 32),
    atomics=(32, 16),
    memory_side=64,
    link_side=32,
    batches=3,
    batch_s=0,
    draws=4,
)


def workloads(plan: Plan) -> tuple[Workload, ...]:
    seed = COMMON_SEED
    return (
        *(
            Product(seed=seed, format=format, side=side, depth=depth)
            for format in _FORMATS
            for side, depth in plan.products
        ),
        fresh_product(plan),
        Attention(seed=seed, side=plan.attention[0], depth=plan.attention[1]),
        Atomics(seed=seed, values="floats", side=plan.atomics[0], depth=plan.atomics[1]),
        Atomics(seed=seed, values="whole", side=plan.atomics[0], depth=plan.atomics[1]),
        Copy(seed=seed, route="memory", side=plan.memory_side),
        Copy(seed=seed, route="upload", side=plan.link_side),
        Copy(seed=seed, route="download", side=plan.link_side),
    )


def fresh_product(plan: Plan) -> Product:
    """In fp16, which every tensor core has."""
    side, depth = plan.products[1]
    return Product(seed=secrets.token_hex(32), format="fp16", side=side, depth=depth)


def repair_of(workload: Workload) -> Product | None:
    if isinstance(workload, Product) and workload.core_format == "e4m3":
        return msgspec.structs.replace(workload, widened=True)
    return None


def name_of(workload: Workload) -> str:
    if isinstance(workload, Product):
        marks = " fresh" * (workload.seed != COMMON_SEED) + " repaired" * workload.widened
        return f"{workload.format} product {workload.side}{marks}"
    if isinstance(workload, Attention):
        return f"attention {workload.side}"
    if isinstance(workload, Atomics):
        return "atomics of whole numbers" if workload.is_exact else "atomics of floats"
    return "memory copy" if workload.route == "memory" else workload.route


def unit_of(workload: Workload) -> tuple[str, int]:
    if isinstance(workload, Copy):
        return "GB/s", 10**9
    return ("Gadd/s", 10**9) if isinstance(workload, Atomics) else ("TFLOP/s", 10**12)


def profile_of(card: Card) -> str | None:
    model = catalog.identify(card.name, card.memory_mib)
    return model.profile if model else catalog.profile_for(card.capability)


def is_measured(card: Card, workload: Workload) -> bool:
    """Whether its bits rest on recordings from such a card, and not on published figures alone."""
    return workload.core_format is None or profile_of(card) in designs.MEASURED


def can_run(card: Card, workload: Workload) -> bool:
    return workload.core_format in (None, *designs.formats(profile_of(card) or _NEAREST_PROFILE))


def design_for(card: Card, workload: Workload) -> designs.Design | None:
    format = workload.core_format
    return designs.design(profile_of(card) or _NEAREST_PROFILE, format) if format else None
