"""A card's links, as its host reports them. No CPU can check these, so they never change a verdict."""

from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec

from gpuwitness.core import limits
from gpuwitness.evidence.journal import Journal
from gpuwitness.evidence.kinds import Log
from gpuwitness.hosts.asking import CardIndex
from gpuwitness.hosts.session import Reply, Session

_Rate = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
_COPY_BYTES = 64 * limits.MIB


class Links(msgspec.Struct, frozen=True):
    to_card_gbs: _Rate
    to_host_gbs: _Rate
    peers: Annotated[tuple[CardIndex, ...], msgspec.Meta(max_length=limits.HOST_CARDS)] = ()
    """The cards whose memory it can address."""
    peer_gbs: _Rate | None = None
    """To the first of those."""
    label: Literal["reported"] = "reported"

    @property
    def summary(self) -> str:
        text = f"{self.to_card_gbs:,.1f} GB/s from the host and {self.to_host_gbs:,.1f} back"
        if self.peers and self.peer_gbs is not None:
            text += f"; {self.peer_gbs:,.1f} GB/s to card {self.peers[0]}, of {len(self.peers)} in reach"
        return text


def ask_links(session: Session, journal: Journal, cards: Iterable[int]) -> None:
    """All cards copy at once, as they would in a job."""
    orders = {card: {"size": _COPY_BYTES} for card in cards}
    replies = session.ask("links.measure", orders, Links, timeout_s=limits.ANSWER_S).replies
    links = {card: reply.value for card, reply in replies.items() if isinstance(reply, Reply)}
    entry = journal.observe("links", links)
    for card in entry.value:
        journal.claim(f"card {card} links", entry, card)


def reported_links(log: Log) -> dict[int, Links]:
    return {
        card: links for entry in log.entries("links") for card, links in entry.read(dict[int, Links]).items()
    }
