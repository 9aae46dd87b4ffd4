"""A workload is one folder and one line."""

import subprocess
import sys
from pathlib import Path

import gpuwitness
from gpuwitness.cuda.sources import kernel_sources
from gpuwitness.hosts.bundle import worker_sources
from gpuwitness.workloads import registry

PACKAGE = Path(gpuwitness.__file__).parent
TOY = {
    "__init__.py": "",
    "card.py": "class FEATURE: ...",
    "spec.py": """
import hashlib
from gpuwitness.workloads.sampled import Sampled, fresh_nonce

class Toy(Sampled, frozen=True, kw_only=True, tag="toy/1"):
    count: int
    name, unit, work_a_unit, leaf_s = "toy", "toys/s", 1, 1e-5

    @classmethod
    def sized(cls, card, size, wanted):
        return cls(nonce=fresh_nonce(), count=int(100 * wanted.duration_s))

    @classmethod
    def likely_rate(cls, card):
        return 100

    def has_planned_shape(self, card, size):
        return True

    def most_rate(self, ceiling):
        return 200

    def order(self):
        return {"nonce": self.nonce, "count": self.count}

    def work(self, size):
        return self.count

    @property
    def tree_leaves(self):
        return self.count

    def leaves(self, numbers, commitment=b""):
        return (hashlib.shake_128(f"{self.nonce}{number}".encode()).digest(256) for number in numbers)

SAMPLED = (Toy,)
""",
    "simulated.py": """
from gpuwitness.workloads.simulation import Timed, Tree
from gpuwitness.workloads.toy.spec import Toy

class FEATURE(Timed):
    def prepare(self):
        return {}, b""

    def commit(self, nonce, count):
        self.tree = Tree([*Toy(nonce=nonce, count=count).leaves(range(count))])
        return self.times(count / 100), self.tree.root

    def open(self, leaves):
        return {}, b"".join(map(self.tree.open, leaves))
""",
}
PROGRAM = """
import gpuwitness.workloads.registry
gpuwitness.workloads.__path__.append(".")
gpuwitness.workloads.registry.NAMES += ("toy",)

from gpuwitness.worker import card
result = gpuwitness.watch("sim:tenant-arrives", probe="toy", round_time=1, rounds=35)
again = gpuwitness.verify(result.record, allow_simulated=True)
print(again.verdict, again.cards[0].on_time, again.unit, "toy" in card.FEATURES)
"""


def test_a_toy_workload_is_watched_and_verified(tmp_path):
    (tmp_path / "toy").mkdir()
    for name, text in TOY.items():
        (tmp_path / "toy" / name).write_text(text)
    ran = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert ran.stdout == "degraded 7 toys/s True\n", ran.stderr


def test_vdf_is_named_in_at_most_three_source_files_outside_its_folder():
    sources = (path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".cu", ".h", ".html", ".toml"))
    naming = [path for path in sources if path.parent.name != "vdf" and b"vdf" in path.read_bytes().lower()]
    assert 1 <= len(naming) <= 3, naming


def test_a_host_is_sent_each_card_side_and_kernel_and_no_more():
    sent = worker_sources()
    for name in registry.NAMES:
        assert (f"workloads/{name}/card.py" in sent, f"{name}.cu" in kernel_sources()) == (True, True)
    assert not [path for path in sent if path.endswith(("/spec.py", "/simulated.py"))]


def test_no_two_kernel_files_have_one_name():
    files = [path for path in PACKAGE.rglob("*") if path.suffix in (".cu", ".h")]
    assert len(files) == len(kernel_sources())
