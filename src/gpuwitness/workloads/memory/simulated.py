"""An honest simulated card's memory rounds."""

from gpuwitness.workloads import _leaves
from gpuwitness.workloads.memory import spec as memory
from gpuwitness.workloads.memory.layout import CHUNK_BYTES
from gpuwitness.workloads.simulation import Answer, Timed, Tree
from gpuwitness.workloads.size import SMALL


class Memory(Timed):
    def prepare(self, key: str, chunks: int, lanes: int) -> Answer:
        self._key, self._chunks, self._lanes = key, chunks, lanes
        self.written = _leaves.build_chunks(bytes.fromhex(key), 0, chunks)
        return {"modelled_s": 3}, b""

    def read_table(self) -> bytes:
        return self.written

    def commit(self, nonce: str, waves: int) -> Answer:
        workload = memory.Memory(
            nonce=nonce, key=self._key, chunks=self._chunks, lanes=self._lanes, waves=waves
        )
        table, roots = self.read_table(), b""
        self._trees = []
        for wave in range(waves):
            seed = workload.seed(wave, roots)
            self._trees.append(Tree([_leaves.read_lane(table, seed, lane) for lane in range(self._lanes)]))
            roots += self._trees[-1].root
        return self.times(workload.work(SMALL) / 1e9 / self.card.bandwidth_gbs), roots

    def open(self, leaves: list[int]) -> Answer:
        opened = (self._trees[leaf // self._lanes].open(leaf % self._lanes) for leaf in leaves)
        return {"modelled_s": 0.5}, b"".join(opened)

    def scan(self, room: int) -> Answer:
        table = self.read_table()
        spans = [slice(at, at + CHUNK_BYTES) for at in range(0, len(table), CHUNK_BYTES)]
        bad = [number for number, span in enumerate(spans) if table[span] != self.written[span]]
        return {"bad": len(bad), "chunks": bad[:room]}, b"".join(
            table[spans[number]] for number in bad[:room]
        )


FEATURE = Memory
