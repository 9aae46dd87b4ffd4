import gc

import pytest

pytest.importorskip("torch")


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each state costs a collection, which need not look at torch's own objects."""
    from gpuwitness.runtime import torch_shim

    torch_shim.load_compiler()
    gc.freeze()
    yield
    gc.unfreeze()
