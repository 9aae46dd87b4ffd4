"""What is said of a card beside its figures, in words: the same in a terminal and on a page."""

from collections.abc import Iterator

from gpuwitness.core.verdict import Verdict
from gpuwitness.features.check.health import Health, MemoryHealth, Slowdown, UnderLoad
from gpuwitness.features.check.links import Links
from gpuwitness.features.check.results import CardResult, CheckResult
from gpuwitness.features.identity.matching import SCORE_SCALE
from gpuwitness.features.identity.outcomes import cards_at

_SLOWDOWNS: dict[Slowdown, str] = {
    "power_cap": "at its power limit",
    "warm": "slowed to stay cool",
    "overheated": "overheated",
    "power_brake": "under a power brake",
    "hardware": "slowed by its hardware",
}
_MOST_LOOKALIKES = 4
_UNAVAILABLE = "not available"


def of_host(result: CheckResult) -> Iterator[tuple[str, str]]:
    yield "Sold as", result.sold or "not given, so the host's own word is tested"
    yield from (("Same die", each.message) for each in result.findings if each.code == "one-die")
    yield "Driver", ", ".join(dict.fromkeys(card.driver or _UNAVAILABLE for card in result.cards))
    passed = (card for card in result.cards if card.verdict is Verdict.PASS)
    # Cards of one model share a list, so it is said once.
    for model, names in {card.model: card.lookalikes for card in passed if card.lookalikes}.items():
        more = f" and {len(names) - _MOST_LOOKALIKES} more" * (len(names) > _MOST_LOOKALIKES)
        lesser = ", ".join(names[:_MOST_LOOKALIKES]) + more
        yield "Lookalikes", f"a lesser card could pass too, if renamed as the {model}: {lesser}"


def caveats(result: CheckResult) -> str:
    alone = " A card's rate alone is from its own replies, which the others could have helped with."
    return "The driver, UUIDs, health and links are the host's own word." + alone * (len(result.cards) > 1)


def of_card(card: CardResult) -> Iterator[tuple[str, str]]:
    if card.uuid:
        yield "UUID", card.uuid
    if identity := card.identity:
        matched = identity.outcome == "same-card" and identity.score is not None
        yield "Die", identity.summary + (f"; score {identity.score:.2f} ({SCORE_SCALE})" if matched else "")
    if card.health:
        yield "Health", "; ".join(_health(card.health))
    if card.links:
        yield "Links", "; ".join(_links(card.links))


def _health(health: Health) -> Iterator[str]:
    yield from _memory(health.memory)
    yield from _load(health.after or UnderLoad())
    if health.power_limit_w:
        default = f" of {health.default_power_limit_w:.0f}" if health.default_power_limit_w else ""
        yield f"power limit {health.power_limit_w:.0f}{default} W"


def _memory(memory: MemoryHealth) -> Iterator[str]:
    if memory.uncorrected is None:
        yield "ECC is off" if memory.ecc is False else f"ECC {_UNAVAILABLE}"
    elif memory.uncorrected or memory.corrected or memory.uncorrected_ever:
        ever = f" ({memory.uncorrected_ever:,} in its life)" if memory.uncorrected_ever else ""
        yield f"ECC errors: {memory.corrected or 0:,} corrected, {memory.uncorrected:,} not{ever}"
    else:
        yield "no ECC errors"
    if (rows := memory.remapped_rows) is not None:
        yield f"{rows:,} remapped row{'s' * (rows > 1)}" if rows else "no remapped rows"
    if memory.repair_failed or memory.repair_pending:
        yield "a repair failed" if memory.repair_failed else "a repair is waiting"


def _load(load: UnderLoad) -> Iterator[str]:
    slowed = [
        f"{words} {share:.0%} of the time" for key, words in _SLOWDOWNS.items() if (share := load.share(key))
    ]
    yield from slowed or ["never throttled" if load.samples else f"throttling {_UNAVAILABLE}"]
    if load.xids is None:
        yield f"Xid events {_UNAVAILABLE}"
    else:
        yield f"Xid {', '.join(map(str, sorted(set(load.xids))))}" if load.xids else "no Xid events"
    if load.hottest_c is not None:
        yield f"at most {load.hottest_c} \N{DEGREE SIGN}C"


def _links(links: Links) -> Iterator[str]:
    yield f"{links.to_card_gbs:,.1f} GB/s from the host and {links.to_host_gbs:,.1f} back"
    if links.pcie_generation and links.pcie_lanes:
        yield f"PCIe {links.pcie_generation} x{links.pcie_lanes}"
    if links.nvlinks_up is not None:
        yield f"{links.nvlinks_up or 'no'} NVLink{'s' * (links.nvlinks_up != 1)} up"
    for direct in (True, False):
        if pairs := [pair for pair in links.pairs if pair.direct == direct]:
            rates = sorted({round(pair.gbs) for pair in pairs})
            span = f"{rates[0]:,}" + f" to {rates[-1]:,}" * (len(rates) > 1)
            whom = cards_at([pairs[0].card]) if len(pairs) == 1 else f"{len(pairs)} cards"
            yield f"{span} GB/s to {whom}" + " through the host" * (not direct)
    if links.unsent:
        yield f"copies to {cards_at(sorted({*links.unsent}))} {_UNAVAILABLE}"
    if links.peer_gbs is not None and links.peers and not links.pairs:
        yield f"{links.peer_gbs:,.0f} GB/s to card {links.peers[0]}"
    if links.intact is not None:
        intact = links.intact and all(pair.intact for pair in links.pairs)
        yield "all bytes arrived intact" if intact else "some bytes arrived changed"
