"""The emulator's speed, as ratios to NumPy's float32 product and to public emulators in the same run.

    python benchmarks/emulator.py

Each vector path runs in a process of its own, with OpenBLAS held to one thread and the same vector width.
`mmaemu` and `mmasim` are timed where they are installed. Run it on a quiet machine.
"""

import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec

import numpy as np
from threadpoolctl import threadpool_info

from gpuwitness.arithmetic import _arithmetic, matmul, matmul_codes

# OpenBLAS's kernels of each path's width. Elsewhere than on x86-64 there is one of each.
BLAS_CORES = {"portable": "Nehalem", "avx2": "Haswell", "avx512": "SkylakeX"}
TWO_THREADS = ThreadPoolExecutor(2)
RANDOM = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, np.float32)


def best_s(*calls: Callable[[], object], repeats: int = 5) -> list[float]:
    """Each call's least time. They take turns, so that a slow spell of the machine falls on all."""
    times = np.empty((repeats, len(calls)))
    for repeat, i in np.ndindex(times.shape):
        start = time.perf_counter()
        calls[i]()
        times[repeat, i] = time.perf_counter() - start
    return times.min(axis=0).tolist()


def against_blas(name: str, a: np.ndarray, b: np.ndarray, format: str = "bf16") -> None:
    halves = np.split(a, 2, axis=-2)
    blas_s, blas_two_s, one_s, two_s = best_s(
        lambda: a @ b,
        lambda: list(TWO_THREADS.map(lambda half: half @ b, halves)),  # what a second core is worth here
        lambda: matmul(a, b, format=format, threads=1),
        lambda: matmul(a, b, format=format, threads=2),
    )
    products = a.size * b.shape[-1] / 1e9
    print(
        f"  {format} {name:<20} {products / one_s:5.1f} G products/s, BLAS {products / blas_s:5.1f}: "
        f"{one_s / blas_s:.2f} times as long; "
        f"two threads {one_s / two_s:.2f} times one (BLAS {blas_s / blas_two_s:.2f})"
    )


def verifier_tiles() -> None:
    """What one card's `gemm` rounds ask of the verifier, on codes that span eight binades."""
    bf16 = (RANDOM.integers(0, 2**16, (2, 8, 49152), np.uint16) & 0x83FF) + (123 << 7)
    e4m3 = (RANDOM.integers(0, 2**8, (2, 8, 65536), np.uint8) & 0xBF) + (3 << 3)
    bf16_s, e4m3_s = best_s(
        lambda: [matmul_codes(*bf16, "hopper", "bf16") for _ in range(704)],
        lambda: [matmul_codes(*e4m3, "hopper", "e4m3") for _ in range(256)],
    )
    print(f"  704 bf16 tiles of 8x8x49152: {bf16_s:.2f} s; 256 e4m3 tiles of 8x8x65536: {e4m3_s:.2f} s")


def one_path() -> None:
    blas = [f"{found['internal_api']} {found.get('architecture')}" for found in threadpool_info()]
    print(f"{_arithmetic.vectors()}, beside {', '.join(blas) or 'the system BLAS'}")
    against_blas("2048x2048x2048", normal(2048, 2048), normal(2048, 2048))
    against_blas("2048x384x1536", normal(2048, 384), normal(1536, 384).T)
    against_blas("48 x 256x64x256", normal(48, 256, 64), normal(48, 256, 64).mT)
    for format in ("tf32", "e4m3"):
        against_blas("1024x1024x1024", normal(1024, 1024), normal(1024, 1024), format)
    verifier_tiles()


def mmaemu_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    import mmaemu
    import torch

    x, w = (torch.from_numpy(m).to(torch.float8_e4m3fn) for m in (a, b.T))
    return mmaemu.accumulate(x, w, use_fast_accum=True, profile="hopper", splitk=1).numpy()


def mmasim_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    import torch
    from mmasim.nv_ptx import WGMMA

    instruction = WGMMA("Hopper", "m64n256k16.f32.bf16.bf16")
    x, y = (torch.from_numpy(m).bfloat16() for m in (a, b))
    sums = torch.zeros(64, 256)
    for k in range(0, len(b), 16):
        sums = instruction(x[:, k : k + 16], y[k : k + 16], sums)
    return sums.numpy()


def against_peer(package: str, format: str, product: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> None:
    if not find_spec(package):
        print(f"{package} is not installed")
        return
    import torch

    torch.set_num_threads(1)
    a, b = normal(64, 4096), normal(4096, 256)  # mmasim's largest instruction is 64 x 256
    differing = (product(a, b).view(np.uint32) != matmul(a, b, format=format).view(np.uint32)).sum()
    theirs_s, ours_s = best_s(
        lambda: product(a, b), lambda: matmul(a, b, format=format, threads=1), repeats=3
    )
    print(
        f"{package} {version(package)}, {format} 64x4096x256 on one thread: "
        f"{a.size * b.shape[1] / theirs_s / 1e9:.3f} G products/s, "
        f"{theirs_s / ours_s:.0f} times as long as ours; {differing} outputs differ"
    )


def main() -> None:
    for path, core in BLAS_CORES.items():
        settings = {"GPUWITNESS_VECTORS": path, "OPENBLAS_NUM_THREADS": "1", "VECLIB_MAXIMUM_THREADS": "1"}
        if platform.machine() == "x86_64":
            settings["OPENBLAS_CORETYPE"] = core
        subprocess.run([sys.executable, __file__, "--one-path"], env=os.environ | settings, check=True)
        if path == _arithmetic.vectors():  # the widest that this CPU has
            break
    against_peer("mmaemu", "e4m3", mmaemu_product)
    against_peer("mmasim", "bf16", mmasim_product)


if __name__ == "__main__":
    one_path() if sys.argv[1:] == ["--one-path"] else main()
