"""The software card computes as a card does, and catches what a card would."""

import functools
from ctypes import c_byte, c_double, c_int, c_int64, c_uint64

import numpy as np
import pytest
from softcard import nvidia_folder

from gpuwitness.core.refusal import Refusal
from gpuwitness.cuda import nvrtc

SOURCE = r"""
#define KERNEL extern "C" __global__ void
constexpr unsigned ALL = 0xffffffff;
struct Pair { char first; long long second; };

KERNEL places(int* out) {
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  out[block * blockDim.x * blockDim.y * blockDim.z + thread] = 1000 * block + __shfl_xor_sync(ALL, thread, 1);
}
KERNEL arguments(char small, Pair pair, double real, long long* out) {
  out[0] = small, out[1] = pair.first, out[2] = pair.second, out[3] = real;
}
KERNEL warps(int* out) {
  const int t = threadIdx.x;
  out += 8 * t;
  out[0] = __shfl_sync(ALL, t, 11, 8), out[1] = __shfl_up_sync(ALL, t, 3, 16);
  out[2] = __shfl_down_sync(ALL, t, 3, 16), out[3] = __shfl_xor_sync(ALL, t, 8, 8);
  out[4] = __ballot_sync(ALL, t % 3 == 0), out[5] = __all_sync(ALL, t < 40) + 2 * __any_sync(ALL, t == 40);
  if (t % 2) out[6] = __shfl_sync(0xaaaaaaaa, t, 5);
  else out[6] = __shfl_sync(0x55555555, t, 4);
  out[7] = __syncthreads_count(t % 5 == 0);
}
KERNEL __launch_bounds__(64) reverse(int* out, int wait) {
  __shared__ int first[64], count;
  extern __shared__ __align__(16) int second[];
  const int t = threadIdx.x;
  if (t == 0) count = 0;
  first[t] = t, second[t] = 100 * t;
  if (wait) __syncthreads();
  atomicAdd(&count, 1);
  if (wait) __syncthreads();
  out[t] = first[63 - t] + second[63 - t] + count;
}
KERNEL unwritten(int* out) {
  __shared__ int cell;
  out[blockIdx.x] = cell;
  cell = 1;
}
KERNEL write_at(int* out, int at) { out[at] = 1; }
KERNEL read_at(int* out, int at) { out[0] = out[at]; }
KERNEL vector_at(int* out, int at) { const int4 x = *reinterpret_cast<int4*>(out + at); out[0] = x.y; }
KERNEL static_at(int* out, int at) { __shared__ int cells[8]; volatile int* cell = cells; cell[at] = 1; }
KERNEL dynamic_at(int* out, int at) { extern __shared__ int cells[]; cells[at] = 1; }
KERNEL local_at(int* out, int at) { int cells[4] = {}; out[0] = cells[at]; }
KERNEL shift_by(int* out, int by) { out[0] = 1u << by; }
KERNEL leave_from(int* out, int from) { if (threadIdx.x < from) __syncthreads(); }
KERNEL part_from(int* out, int from) {
  if (threadIdx.x < from) __syncthreads();
  else __syncthreads();
}
KERNEL stray_from(int* out, int from) {
  if (threadIdx.x < from) __syncwarp();
  __syncthreads();
}
__global__ void mangled() {}
"""


@functools.cache
def kernel(device, name):
    return device.load("tests.cu", {"tests.cu": SOURCE}).kernel(name)


def launch(device, name, grid, block, count, *arguments, **options):
    with device.alloc(4 * count) as out:
        kernel(device, name)(grid, block, out, *map(c_int, arguments), **options)
        return np.frombuffer(out.read(), np.uint32)


@pytest.fixture
def soft(install_card):
    return install_card()[0]


def test_threads_are_numbered_and_grouped_in_three_dimensions(device):
    out = launch(device, "places", (2, 3, 2), (4, 2, 8), 12 * 64)
    assert out.tolist() == [1000 * block + (thread ^ 1) for block in range(12) for thread in range(64)]


def test_arguments_of_mixed_sizes_arrive_in_order(device):
    with device.alloc(32) as out:
        kernel(device, "arguments")(1, 1, c_byte(3), (c_int64 * 2)(4, -5), c_double(6), out)
        assert np.frombuffer(out.read(), np.int64).tolist() == [3, 4, -5, 6]


def test_warp_calls_follow_the_programming_guide(device):
    for t, row in enumerate(launch(device, "warps", 1, 64, 8 * 64).reshape(64, 8).tolist()):
        first = t // 32 * 32
        assert row == [
            t // 8 * 8 + 3,
            t - 3 if t % 16 >= 3 else t,
            t + 3 if t % 16 < 13 else t,
            t - 8 if t & 8 else t,  # A group may read an earlier one, but not a later.
            sum(1 << lane for lane in range(32) if (first + lane) % 3 == 0),
            2 if first else 1,
            first + 4 + t % 2,
            13,
        ]


REVERSED = [101 * (63 - t) + 64 for t in range(64)]


@pytest.mark.parametrize("shared_bytes", [256, 60 << 10])
def test_a_block_shares_static_and_dynamic_memory(device, shared_bytes):
    assert launch(device, "reverse", 3, 64, 64, 1, shared_bytes=shared_bytes).tolist() == REVERSED


def test_a_missing_barrier_gives_a_wrong_answer(soft):
    assert launch(soft, "reverse", 1, 64, 64, 0, shared_bytes=256).tolist() != REVERSED


def test_unwritten_memory_is_poisoned(soft):
    assert launch(soft, "unwritten", 3, 1, 4).tobytes() == b"\x7b" * 16


@pytest.mark.parametrize(
    ("name", "fine", "faulty", "complaint"),
    [
        ("write_at", 99, 100, "ILLEGAL_ADDRESS.*beside a buffer of 400 bytes"),
        ("write_at", 0, -1, "ILLEGAL_ADDRESS"),
        ("read_at", 99, 128, r"ILLEGAL_ADDRESS \(read_at, block \(0, 0, 0\), thread"),
        ("read_at", 0, -(1 << 20), "ILLEGAL_ADDRESS"),
        ("vector_at", 4, 2, r"MISALIGNED_ADDRESS.*tests.cu:\d+"),
        ("static_at", 7, 8, "ILLEGAL_ADDRESS"),
        ("dynamic_at", 15, 16, "ILLEGAL_ADDRESS"),
        ("local_at", 3, 4, "outside its array"),
        ("shift_by", 31, 32, "a shift"),
        ("leave_from", 64, 40, "only 40 of 64 threads reach the barrier"),
        ("part_from", 64, 32, "different barriers"),
        ("stray_from", 32, 20, "not every lane"),
    ],
)
def test_a_fault_is_caught_and_stays(soft, name, fine, faulty, complaint):
    launch(soft, name, 1, 64, 100, fine, shared_bytes=64)
    with pytest.raises(Refusal, match=complaint):
        launch(soft, name, 1, 64, 100, faulty, shared_bytes=64)
    with pytest.raises(Refusal, match=complaint):
        soft.synchronize()


def test_freed_memory_faults(soft):
    with soft.alloc(4) as freed:
        address = c_uint64(freed.address)
    kernel(soft, "write_at")(1, 1, address, c_int(0))
    with pytest.raises(Refusal, match="ILLEGAL_ADDRESS"):
        soft.synchronize()


def test_another_cards_memory_faults(install_card):
    first, second = install_card(cards=2)
    with first.alloc(4) as theirs:
        kernel(second, "write_at")(1, 1, theirs, c_int(0))
    first.synchronize()
    with pytest.raises(Refusal, match="another card's memory"):
        second.synchronize()


@pytest.mark.parametrize(
    ("name", "grid", "block", "shared_bytes"),
    [
        ("write_at", 0, 1, 0),
        ("write_at", (1, 65536), 1, 0),
        ("write_at", 1, 1025, 0),
        ("write_at", 1, (1, 1, 65), 0),
        ("write_at", 1, 1, 1 << 20),
        ("reverse", 1, 65, 512),
    ],
)
def test_launch_limits_hold(device, name, grid, block, shared_bytes):
    with pytest.raises(Refusal, match=name):
        launch(device, name, grid, block, 100, 0, shared_bytes=shared_bytes)


@pytest.mark.parametrize("arguments", [(), (c_uint64(0),), (c_int(0), c_int(0))])
def test_wrong_arguments_are_refused(device, arguments):
    with device.alloc(4) as out, pytest.raises(TypeError, match=r"takes arguments of \[8, 4\] bytes"):
        kernel(device, "write_at")(1, 1, out, *arguments)


@pytest.mark.parametrize("name", ["mangled", "absent"])
def test_only_extern_c_kernels_are_found(device, name):
    with pytest.raises(Refusal, match="NOT_FOUND"):
        kernel(device, name)


def test_a_compile_error_names_its_file(device):
    with pytest.raises(Refusal, match=r"(?s)inner\.h.*nonsense"):
        device.load("bad.cu", {"bad.cu": '#include "inner.h"', "inner.h": "nonsense x;"})


def test_nvidias_compiler_accepts_these_kernels_too():
    compiler = nvrtc.compiler_for(90, 13, (str(nvidia_folder() / "lib"),))
    assert compiler.compile("tests.cu", {"tests.cu": SOURCE}, 90).startswith(b"\x7fELF")
