import pytest

from gpuwitness.cuda import abi, cublaslt

pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def decline_batches(monkeypatch):
    """The software card's cuBLASLt knows no batches. library.py has a stand-in that does."""
    stock = cublaslt._open

    def opened(*arguments):
        library = stock(*arguments)
        if not hasattr(library, "cublasLtMatrixLayoutSetAttribute"):
            library.cublasLtMatrixLayoutSetAttribute = lambda *_: abi.CUBLAS_STATUS_NOT_SUPPORTED
        return library

    monkeypatch.setattr(cublaslt, "_open", opened)
