import pytest

from gpuwitness import features


@pytest.fixture
def toy_kind(monkeypatch):
    monkeypatch.setattr(features, "FEATURES", [*features.FEATURES, "toy_feature"])
