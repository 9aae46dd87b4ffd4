"""An honest simulated card's gemm and memory rounds."""

from collections.abc import Sequence

from gpuwitness.arithmetic import designs
from gpuwitness.core.refusal import Refusal
from gpuwitness.evidence import merkle
from gpuwitness.hosts.sim.card import Answer, Card
from gpuwitness.worker.shapes import CHUNK_BYTES
from gpuwitness.workloads import _leaves
from gpuwitness.workloads.gemm import spec as gemm
from gpuwitness.workloads.memory import spec as memory
from gpuwitness.workloads.size import SMALL


class Tree:
    def __init__(self, leaves: Sequence[bytes]) -> None:
        self._leaves = leaves
        self._levels = [[merkle.leaf_hash(leaf) for leaf in leaves]]
        while len(level := self._levels[-1]) > 1:
            self._levels.append([merkle.root(level[at : at + 2]) for at in range(0, len(level), 2)])
        self.root = level[0]

    def open(self, index: int) -> bytes:
        places = ((level, (index >> height) ^ 1) for height, level in enumerate(self._levels))
        return self._leaves[index] + b"".join(level[at] for level, at in places if at < len(level))


class Timed:
    def __init__(self, card: Card) -> None:
        self.card = card

    def release(self) -> Answer:
        return {}, b""

    def times(self, full_speed_s: float) -> dict[str, float]:
        """What the host says that a round took, and when its answer really comes."""
        return dict.fromkeys(("elapsed_s", "modelled_s"), full_speed_s / self.card.speed)


class Gemm(Timed):
    def prepare(
        self, inputs: gemm.InputsName, side: int, depth: int, panels: int, **engine: object
    ) -> Answer:
        if inputs != "integers" and inputs not in designs.formats(self.card.profile):
            raise Refusal("no-engine", f"The card has no {inputs} products.")
        design = None if inputs == "integers" else designs.design(self.card.profile, inputs)
        self._shape = {"inputs": inputs, "design": design, "side": side, "depth": depth, "panels": panels}
        return {"modelled_s": 0.5}, b""

    def workload(self, nonce: str, bands: int) -> gemm.Gemm:
        return gemm.Gemm(nonce=nonce, bands=bands, **self._shape)  # type: ignore[arg-type]

    def commit(self, nonce: str, bands: int) -> Answer:
        workload = self.workload(nonce, bands)
        self._tree = Tree(self.tiles(workload))
        tflops = self.card.fp8_tflops if workload.inputs == "e4m3" else self.card.tflops
        return self.times(workload.work(SMALL) / 1e12 / tflops), self._tree.root

    def tiles(self, workload: gemm.Gemm) -> list[bytes]:
        return list(workload.leaves(range(workload.tree_leaves)))

    def open(self, leaves: list[int]) -> Answer:
        return {"modelled_s": 0.5}, b"".join(map(self._tree.open, leaves))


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
