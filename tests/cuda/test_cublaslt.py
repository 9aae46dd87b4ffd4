import contextlib
from ctypes import byref, c_int8, c_int32, c_int64, c_size_t, c_uint32, c_uint64, sizeof

import numpy as np
import pytest
from softcard import nvidia_folder

import gpuwitness
from gpuwitness.core.refusal import Refusal
from gpuwitness.cuda import abi, cublaslt

# Exponent bits, mantissa bits, and the first design that has the format.
FORMATS = {"bf16": (8, 7, (8, 0)), "fp16": (5, 10, (7, 0)), "tf32": (8, 10, (8, 0)), "e4m3": (4, 3, (8, 9))}


def encode(values, format):
    """The codes of float32 values that are normal numbers of the format."""
    if format == "tf32":
        return values.tobytes()
    exponent_bits, mantissa_bits, _ = FORMATS[format]
    width, bits = exponent_bits + mantissa_bits, values.view(np.uint32)
    magnitude = (bits & 0x7FFFFFFF) - ((128 - (1 << (exponent_bits - 1))) << 23)
    return (bits >> 31 << width | magnitude >> (23 - mantissa_bits)).astype(f"u{(width + 1) // 8}").tobytes()


def products(device, format, a, b):
    """What each algorithm makes of A . B^T."""
    (m, k), n, a, b = a.shape, len(b), encode(a, format), encode(b, format)
    with (
        cublaslt.Product(device, format, m, n, k) as product,
        device.alloc(len(a)) as left,
        device.alloc(len(b)) as right,
        device.alloc(4 * m * n) as out,
        device.stream() as stream,
    ):
        left.write(a)
        right.write(b)
        results = []
        for algorithm in product.algorithms():
            out.zero()
            product.run(algorithm, left.address, right.address, out.address, stream)
            results.append(out.read())
        return results


def rough_inputs(format):
    """Full mantissas over 8 binades, on which the order of adding shows."""
    random, steps = np.random.default_rng(1), 1 << FORMATS[format][1]
    return [
        np.float32(
            random.choice([-1, 1], shape)
            * (1 + random.integers(steps, size=shape) / steps)
            * 2.0 ** random.integers(-4, 4, shape)
        )
        for shape in ((16, 256), (32, 256))
    ]


@pytest.mark.parametrize("format", FORMATS)
def test_every_algorithm_gives_a_times_b_transposed(device, format):
    if device.capability < FORMATS[format][2]:
        pytest.skip(f"the card has no {format}")
    random = np.random.default_rng(0)
    a, b = (np.float32(random.choice([-3, -2, -1, 1, 2, 3], (rows, 64))) for rows in (32, 48))
    results = products(device, format, a, b)
    assert results
    for result in results:
        assert np.array_equal(np.frombuffer(result, np.float32).reshape(32, 48), a @ b.T)


@pytest.mark.parametrize(
    ("profile", "format"),
    [
        *(("hopper", format) for format in FORMATS),
        *[("volta", "fp16"), ("turing", "fp16"), ("ampere", "bf16"), ("ada", "e4m3"), ("blackwell", "e4m3")],
    ],
)
def test_the_software_card_adds_as_its_design_unless_it_splits_k(install_card, profile, format):
    a, b = rough_inputs(format)
    split, chain = products(install_card(profile=profile, k_slices=(2, 1))[0], format, a, b)
    assert chain == gpuwitness.matmul(a, b.T, profile=profile, format=format).tobytes()
    # Blackwell keeps every bit of so short an fp8 sum, in any order.
    assert (split == chain) == (profile == "blackwell")


def test_a_format_that_the_card_lacks_has_no_algorithms(install_card):
    assert products(install_card(profile="ampere")[0], "e4m3", *rough_inputs("e4m3")) == []


def test_a_closed_product_has_freed_its_workspace_and_refuses_work(install_card):
    (device,) = install_card()
    before = device.free_bytes()
    with cublaslt.Product(device, "bf16", 16, 16, 16) as product:
        assert device.free_bytes() < before
    assert device.free_bytes() == before
    with pytest.raises(ValueError, match="closed"):
        product.algorithms()


def test_a_card_too_full_for_the_workspace_says_so(install_card):
    with pytest.raises(Refusal) as refusal:
        cublaslt.Product(install_card(memory_bytes=1 << 20)[0], "bf16", 16, 16, 16)
    assert refusal.value.code == "out-of-memory"


@pytest.fixture
def read(monkeypatch):
    """Reads back what NVIDIA's own library was told. Only its handle and its heuristics need a card."""
    library = cublaslt._open(13, (str(nvidia_folder() / "lib"),))
    monkeypatch.setattr(cublaslt, "_open", lambda *_: library)
    for name in ("cublasLtCreate", "cublasLtDestroy", "cublasLtMatmulAlgoGetHeuristic"):
        monkeypatch.setattr(library, name, lambda *_: 0)

    def read(kind, handle, attribute, value):
        get = getattr(library, f"cublasLt{kind}GetAttribute")
        assert get(handle, attribute, byref(value), c_size_t(sizeof(value)), byref(c_size_t())) == 0
        return value.value

    return read


def shapes(read, operation):
    rows, columns, stride = 2, 3, 4  # cublasLtMatrixLayoutAttribute_t
    return [
        [read("MatrixLayout", layout, attribute, c_int64()) for attribute in (rows, columns, stride)]
        for layout in (operation._bt, operation._a, operation._out)
    ]


@pytest.mark.parametrize("format", FORMATS)
def test_nvidias_library_takes_our_descriptors(install_card, read, format):
    with cublaslt.Product(install_card()[0], format, 32, 48, 64) as product:
        product.algorithms()
        operation = product._operation
        described, preference = ("MatmulDesc", operation._handle), ("MatmulPreference", operation._preference)
        assert read(*described, abi.CUBLASLT_MATMUL_DESC_TRANSA, c_int32()) == abi.CUBLAS_OP_T
        assert read(*described, abi.CUBLASLT_MATMUL_DESC_FAST_ACCUM, c_int8()) == (format == "e4m3")
        assert read(*preference, abi.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, c_uint32()) == 0
        assert read(*preference, abi.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, c_uint64()) == 32 << 20
        assert shapes(read, operation) == [[64, 48, 64], [64, 32, 64], [48, 32, 48]]
        with pytest.raises(Refusal):  # It checks each attribute's size.
            operation._describe(abi.CUBLASLT_MATMUL_DESC_FAST_ACCUM, c_int32(1))


def test_nvidias_library_takes_a_transposed_batch_with_a_bias(install_card, read):
    a = cublaslt.Layout("bf16", (3, 32, 64), (4096, 1, 40))
    bt = cublaslt.Layout("bf16", (3, 48, 64), (3072, 1, 48))
    out = cublaslt.Layout("bf16", (3, 32, 48), (1536, 48, 1))
    with contextlib.closing(cublaslt.Library(install_card()[0])) as library:
        operation = cublaslt.Operation(library, a, bt, out, biased=True)
        operation.algorithms(4, workspace_bytes=0, alignment=16)
        described, preference = ("MatmulDesc", operation._handle), ("MatmulPreference", operation._preference)
        assert read(*described, abi.CUBLASLT_MATMUL_DESC_TRANSA, c_int32()) == 0
        assert read(*described, abi.CUBLASLT_MATMUL_DESC_TRANSB, c_int32()) == abi.CUBLAS_OP_T
        assert read(*described, abi.CUBLASLT_MATMUL_DESC_EPILOGUE, c_uint32()) == abi.CUBLASLT_EPILOGUE_BIAS
        assert read(*preference, abi.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, c_uint32()) == 16
        assert shapes(read, operation) == [[48, 64, 48], [32, 64, 40], [48, 32, 48]]
        layout = "MatrixLayout", operation._a
        assert read(*layout, abi.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, c_int32()) == 3
        assert read(*layout, abi.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, c_int64()) == 4096
