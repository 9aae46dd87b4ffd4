import pytest

from gpuwitness import features


@pytest.fixture(scope="module", autouse=True)
def toy_kind():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(features, "FEATURES", [*features.FEATURES, "toy_feature"])
        yield
