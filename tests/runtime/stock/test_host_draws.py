"""Any CPU draws as an x86 host does."""

import pytest

torch = pytest.importorskip("torch")

from gpuwitness.runtime.operators.stock import host_draws  # noqa: E402


@pytest.mark.skipif(not host_draws.draws_alike(), reason="this CPU's own PyTorch is no x86 host's")
@pytest.mark.parametrize("count", [3, 16, 37, 1_000_003])
@pytest.mark.parametrize(
    ("name", "limits"), [("normal_", (0, 1)), ("normal_", (0.3, 0.02)), ("uniform_", (-0.3, 1.7))]
)
def test_the_model_gives_the_hosts_bits_and_leaves_its_generator_alike(name, limits, count, monkeypatch):
    monkeypatch.setattr(host_draws, "draws_alike", lambda: False)
    found = []
    for owner in (torch.Tensor, host_draws):
        generator = torch.Generator().manual_seed(count)
        drawn = getattr(owner, name)(torch.empty(count), *limits, generator=generator)
        found.append((drawn.view(torch.int32), generator.get_state()))
    assert [int((ours != theirs).sum()) for ours, theirs in zip(*found, strict=True)] == [0, 0]
