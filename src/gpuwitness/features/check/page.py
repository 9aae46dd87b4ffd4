"""A check on a page: card by card, what was claimed beside what was proven."""

from collections.abc import Iterator

from gpuwitness.evidence.record import Record
from gpuwitness.features.check.results import CardResult, CheckResult
from gpuwitness.features.check.view import FIGURES, heading, rows
from gpuwitness.views.page_parts import Cell, Figure, Section, table

_NAMES = {title: name for name, (title, _) in FIGURES.items()}


def sections(result: CheckResult, record: Record) -> Iterator[Section]:
    yield Section(
        f"Host: {result.target}",
        "Each card was given fresh work, and a CPU redid a random sample of its answers to the bit. "
        "A proven figure is a lower bound. A claimed one is the catalog's for that model."
        if result.figures_are_proven
        else "The recorded figures are the word of an unknown signer, who needed no card to make them. "
        "A claimed one is the catalog's for that model.",
    )
    for card in result.cards:
        yield Section(
            f"Card {card.index}: {card.name}",
            " ".join(_caption(card)),
            card.verdict,
            table(("", "Claimed", heading(result), "Share"), _rows(card)),
        )


def _caption(card: CardResult) -> Iterator[str]:
    if card.model:
        yield f"Held to the {card.model}."
    if card.identity:
        yield f"Die: {card.identity.summary}."
    if card.links:
        yield f"Links, as the host reports: {card.links.summary}."


def _rows(card: CardResult) -> Iterator[list[Cell | str]]:
    for title, claimed, proven, share in rows(card):
        name = _NAMES.get(title, "")
        value = getattr(card.proven, name, None)
        claim = Figure(f"card {card.index} {name}", value, "capacity/" if name == "memory_gib" else "rates/")
        if name == "arithmetic":
            claim = Figure(
                f"card {card.index} gemm answers", "right" if proven == claimed else "near", "leaves/"
            )
        bar = value / getattr(card.claimed, name) if share and value is not None else None
        yield [title, claimed, Cell(proven, claim), Cell(share, share=bar)]
