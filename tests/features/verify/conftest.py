import pytest
from evidence import toy

from gpuwitness.features.verify.kinds import KINDS


@pytest.fixture(scope="module", autouse=True)
def toy_kind():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(KINDS, "toy", toy.LISTING)
        yield
