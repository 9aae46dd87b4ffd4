from evidence import toy

from gpuwitness.core.verdict import Label, Result, Verdict
from gpuwitness.evidence.journal import Journal
from gpuwitness.evidence.kinds import Kind, only


class Tossed(Result, frozen=True, kw_only=True):
    side: str


def decide(log, policy=None):
    return Tossed(verdict=Verdict.PASS, side=only(log, "side").value)


def toss(side, out):
    with Journal(out, COIN, simulated=False) as journal:
        journal.observe("side", side)
        return decide(journal)


def compare(first, second, trust):
    return Result(verdict=Verdict.PASS if decide(first) == decide(second) else Verdict.FAIL)


COIN = Kind("coin", {"side": Label.REPORTED}, {}, decide)
TOY = toy.KIND
