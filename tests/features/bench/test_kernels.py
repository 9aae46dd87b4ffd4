"""The real worker and kernels, on the software card and on a real one, against the CPU's twins."""

import struct

import msgspec
import numpy as np
import pytest

from gpuwitness.core.policy import Policy
from gpuwitness.features.bench import plan
from gpuwitness.features.bench.run import run_bench
from gpuwitness.hosts.session import connect
from gpuwitness.workloads.bench import layout
from gpuwitness.workloads.bench import spec as bench
from gpuwitness.workloads.bench.card import CudaMachine
from gpuwitness.workloads.bench.machine import Matrix

pytestmark = pytest.mark.usefixtures("any_workload")
QUICK = msgspec.structs.replace(plan.SMALL, products=((32, 256), (64, 64)), batches=1)


def on_card(tmp_path, size=QUICK, **options):
    with connect("local") as session:
        return run_bench(session, Policy(), size=size, out=tmp_path / "card.gwr", **options)


def test_the_kernels_give_the_simulated_card_s_bits(device, honest, tmp_path):
    result = on_card(tmp_path)
    assert result.verdict == "pass", result.findings
    if result.cards[0].profile == "hopper":
        ours, theirs = (
            {each.name: each.digest for each in r.cards[0].measurements} for r in (result, honest)
        )
        shared = ours.keys() & theirs.keys() - {"atomics of floats"}
        assert len(shared) == 10
        assert {name: ours[name] for name in shared} == {name: theirs[name] for name in shared}


def test_a_soak_reads_the_card_s_sensors(device, tmp_path):
    result = on_card(tmp_path, soak_s=0.1)
    soak = result.cards[0].soak
    assert (result.verdict, soak.errors) == ("pass", 0)
    assert min(soak.checks, soak.samples[0].power_w, soak.samples[0].temperature_c) > 0


@pytest.mark.parametrize(("k_slices", "verdict"), [((2, 1), "pass"), ((2,), "inconclusive")])
def test_an_engine_that_splits_k_is_passed_over_or_else_excused(install_card, tmp_path, k_slices, verdict):
    install_card(k_slices=k_slices)
    product = bench.Product(seed=plan.COMMON_SEED, format="tf32", side=64, depth=256)
    assert on_card(tmp_path, workloads=[product]).verdict == verdict


def test_compare_lists_what_there_is_room_for_and_counts_the_rest(device):
    machine, words = CudaMachine(device), np.arange(2048, dtype=np.float32)
    changed = words.copy()
    changed[[3, 1029, 2047]] += [1, -7, 2]
    with device.alloc(words.nbytes) as first, device.alloc(words.nbytes) as later, device.alloc(48) as tally:
        first.write(words.tobytes())
        later.write(changed.tobytes())
        tally.zero()
        machine.compare(first, later, 9, tally)
        assert layout.TALLY.unpack(tally.read(0, 16)) == (3, 7)
        listed = set(struct.iter_unpack("<2I2f", tally.read(16)))
        assert len(listed & {(9, 3, 3, 4), (9, 1029, 1029, 1022), (9, 2047, 2047, 2049)}) == 2
        assert later.read() == (~words.view(np.uint32)).tobytes()


def test_softmax_is_its_twin_s_to_the_bit_and_is_a_softmax(device):
    scores = (np.random.default_rng(0).normal(size=(8, 96)) * 4.0 ** np.arange(8)[:, None]).astype(np.float32)
    with device.alloc(scores.nbytes) as given, device.alloc(scores.nbytes // 2) as weights:
        given.write(scores.tobytes())
        CudaMachine(device).softmax(Matrix(given, 8, 96), Matrix(weights, 8, 96))
        found = bench.widen(np.frombuffer(weights.read(), np.uint16), layout.INPUTS["bf16"]).reshape(8, 96)
    assert found.tobytes() == bench.softmax(scores).tobytes()
    true = np.exp2((scores - scores.max(1, keepdims=True)).astype(np.float64) / 128)
    np.testing.assert_allclose(found, true / true.sum(1, keepdims=True), rtol=2**-8 + 1e-4, atol=2**-59)


@pytest.mark.parametrize(("rows", "columns"), [(32, 32), (128, 32), (64, 256)])
def test_bands_are_the_cpu_s_whatever_the_shape(device, rows, columns):
    words = np.random.default_rng(0).integers(1 << 32, size=(rows, columns), dtype=np.uint32)
    with (
        device.alloc(words.nbytes) as buffer,
        CudaMachine(device).digests(Matrix(buffer, rows, columns)) as digests,
    ):
        buffer.write(words.tobytes())
        assert digests.bands() == bench.band_roots(words, layout.band_rows(rows, columns))


@pytest.mark.gpu
def test_a_real_card_passes_at_full_size(real_device, tmp_path):
    result = on_card(tmp_path, plan.REAL)
    assert result.verdict == "pass", result.findings
