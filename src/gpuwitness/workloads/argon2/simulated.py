"""An honest simulated card's argon2 rounds."""

from gpuwitness.workloads.argon2 import spec as argon2
from gpuwitness.workloads.simulation import Answer, Timed, Tree
from gpuwitness.workloads.size import SMALL


class Argon2(Timed):
    rate = 1.5e6
    """Hashes a second, modelled."""

    def prepare(self, memory_kib: int, batch: int) -> Answer:
        self.memory_kib = memory_kib
        return {"modelled_s": 2}, b""

    def workload(self, nonce: str, hashes: int) -> argon2.Argon2:
        return argon2.Argon2(nonce=nonce, memory_kib=self.memory_kib, hashes=hashes)

    def commit(self, nonce: str, hashes: int) -> Answer:
        workload = self.workload(nonce, hashes)
        self._tree = Tree(list(workload.leaves(range(hashes))))
        return self.times(workload.work(SMALL) / self.rate), self._tree.root

    def open(self, leaves: list[int]) -> Answer:
        return {"modelled_s": 0.05}, b"".join(map(self._tree.open, leaves))


FEATURE = Argon2
