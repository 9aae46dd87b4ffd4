"""An honest simulated card's vdf rounds."""

from gpuwitness.workloads.simulation import Answer, Timed, Tree
from gpuwitness.workloads.size import SMALL
from gpuwitness.workloads.vdf import layout
from gpuwitness.workloads.vdf import spec as vdf

_SQUARINGS_A_S = 1.1e9  # Modelled.


class Vdf(Timed):
    def prepare(self) -> Answer:
        return {"modelled_s": 8}, b""

    def commit(self, nonce: str, chains: int, steps: int) -> Answer:
        drawn = (vdf.Vdf(nonce=nonce, delay=delay, chains=chains) for delay in range(steps, 0, -1))
        self._workload = next(each for each in drawn if each.steps == steps)
        self._tree = Tree(self.ends(self._workload))
        return self.times(self._workload.work(SMALL) / _SQUARINGS_A_S), self._tree.root

    def ends(self, workload: vdf.Vdf) -> list[bytes]:
        return list(workload.leaves(range(workload.chains)))

    def open(self, leaves: list[int], prime: str, coefficients: list[str]) -> Answer:
        bases, steps = self._workload.bases(leaves), self._workload.steps
        proof = layout.prove(bases, [*map(int, coefficients)], steps, int(prime))
        return {"modelled_s": 0.4}, b"".join(map(self._tree.open, leaves)) + proof


FEATURE = Vdf
