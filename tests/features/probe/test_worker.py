"""The real worker's side of a probe: on the software card, on CPU PyTorch, and on a real card."""

import numpy as np
import pytest

import gpuwitness
from gpuwitness import catalog
from gpuwitness.arithmetic.designs import FORMATS, MEASURED
from gpuwitness.arithmetic.profile_file import Call
from gpuwitness.features.probe import wire
from gpuwitness.features.probe.black_box import Job
from gpuwitness.features.probe.run import run_probe
from gpuwitness.hosts.session import connect
from gpuwitness.worker import probe

SMALL = (
    *(Call("chain", format, 16, 20, 256) for format in FORMATS),
    Call("library", "bf16", 8, 20, 1024),
    Call("library", "e4m3", 16, 16, 512),
)


@pytest.mark.parametrize(
    ("profile", "k_slices", "chain_slice"), [("hopper", (1,), None), ("ada", (4, 1), 64)]
)
def test_the_software_card_is_recovered_whatever_it_claims_to_be(
    install_card, tmp_path, monkeypatch, profile, k_slices, chain_slice
):
    monkeypatch.setattr("gpuwitness.features.probe.kind.CALLS", SMALL)
    install_card(profile=profile, k_slices=k_slices)
    with connect("local") as session:
        result = run_probe(session, out=tmp_path / "r.gwr", calls=SMALL)
    assert (result.verdict, result.matches) == ("pass", (profile,)), result.findings
    assert [each.status for each in result.outcomes].count("recovered") == 6
    assert [each.order.slice for each in result.profile.orders] == [*[chain_slice] * 4, 512, 128]


@pytest.mark.parametrize(
    "call", [Call("linear", "bf16", 40, 24, 64), Call("convolution", "tf32", 8192, 20, 36)]
)
def test_pytorchs_calls_give_the_products_asked_for(call):
    torch = pytest.importorskip("torch")
    from gpuwitness.worker import probe_torch

    # Sums of these are exact in any order, and in bf16.
    a, bt = np.random.default_rng(0).integers(-1, 2, (2, 3, 16, call.k)).astype(np.float32)
    job = Job(call, a, bt, 3 * bt[..., 0] if call.engine == "linear" else None)
    args, body = wire.request([job])
    value, sums = probe.answer(
        args["jobs"], body, lambda *each: probe_torch.multiply(*each, torch.device("cpu"))
    )
    assert value == {"declined": [None]}
    assert np.array_equal(
        np.frombuffer(sums, np.float32).reshape(job.shape),
        a @ bt.mT + (0 if job.bias is None else job.bias[:, None]),
    )


@pytest.mark.gpu
def test_a_real_card_is_recovered_as_its_profile(real_device, tmp_path):
    profile = catalog.profile_for(real_device.capability)
    if profile not in MEASURED:
        pytest.skip("no recordings say how this card adds")
    result = gpuwitness.probe(out=tmp_path / "r.gwr")
    assert (result.verdict, result.matches) == ("pass", (profile,)), result.findings
