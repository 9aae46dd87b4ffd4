"""What abi.py says of NVIDIA's interface is what NVIDIA's headers and libraries say."""

import ctypes
from ctypes import POINTER, c_int, c_size_t, c_uint, c_uint64

import pytest
from softcard import SoftCard, nvidia_folder
from softcard.compile import CompilerError, run

from gpuwitness.cuda import abi

PREAMBLE = """
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
struct __half;
struct __nv_bfloat16;
#include <cublasLt.h>
#include <cuda.h>
#include <nvml.h>
#include <nvrtc.h>
#include <cstddef>
#include <type_traits>

template <class T, int size> constexpr bool number =
    (std::is_integral_v<T> || std::is_enum_v<T>) && sizeof(T) == size;
template <class T, int size> constexpr bool points_to =
    std::is_pointer_v<T> && sizeof(std::remove_pointer_t<T>) == size;
template <int i, class First, class... Rest> auto pick() {
  if constexpr (i == 0) return First{};
  else return pick<i - 1, Rest...>();
}
template <int i, class R, class... A> auto parameter(R (*)(A...)) { return pick<i, A...>(); }
template <class R, class... A> constexpr int arity(R (*)(A...)) { return number<R, 4> ? sizeof...(A) : -1; }
"""


def prototype_claims(name, parameters):
    yield f"\n#ifdef {name}\n#error the header renames {name}\n#endif"
    yield f'static_assert(arity({name}) == {len(parameters)}, "{name}");'
    for index, kind in enumerate(parameters):
        real = f"decltype(parameter<{index}>({name}))"
        if kind is ctypes.c_void_p:
            claim = f"std::is_pointer_v<{real}>"
        elif kind is ctypes.c_char_p:
            claim = f"points_to<{real}, 1>"
        elif hasattr(kind, "contents"):
            claim = f"points_to<{real}, {ctypes.sizeof(kind._type_)}>"
        else:
            claim = f"number<{real}, {ctypes.sizeof(kind)}>"
        yield f'static_assert({claim}, "{name} parameter {index}");'


def structure_claims(name, kind):
    yield f'static_assert(sizeof({name}) == {ctypes.sizeof(kind)}, "{name}");'
    for field, _ in kind._fields_:
        place = getattr(kind, field)
        claim = f"offsetof({name}, {field}) == {place.offset} && sizeof({name}::{field}) == {place.size}"
        yield f'static_assert({claim}, "{name}.{field}");'


def compile_claims(names):
    lines = []
    for name, value in names.items():
        if isinstance(value, dict) and name.isupper():
            lines += [line for item in value.items() for line in prototype_claims(*item)]
        elif isinstance(value, int):
            lines.append(f'static_assert({name} == {value}, "{name}");')
        elif hasattr(value, "_fields_"):
            lines += structure_claims(name, value)
    include = nvidia_folder() / "include"
    command = ("g++", "-std=c++17", "-w", "-fsyntax-only", "-fno-diagnostics-show-caret", "-I", include)
    run(*command, "-x", "c++", "-", input=PREAMBLE + "\n".join(lines))
    return lines


def test_every_prototype_structure_and_constant_matches_the_headers():
    claims = "\n".join(compile_claims(vars(abi)))
    for sample in ("cuLaunchKernel parameter 10", "nvmlMemory_t.used", "CUBLAS_OP_T", "nvrtcGetPTX"):
        assert f'"{sample}"' in claims


def test_each_kind_of_mistake_would_be_caught():
    class Swapped(ctypes.Structure):
        _fields_ = (("memory", c_uint), ("gpu", c_uint))

    mistakes = {
        "CUBLAS_OP_T": 2,
        "nvmlUtilization_t": Swapped,
        "DRIVER": {
            "cuMemFree": (c_uint64,),
            "cuInit": (),
            "cuMemAlloc_v2": (POINTER(c_int), c_size_t),
            "cuMemsetD8_v2": (c_uint64, ctypes.c_ubyte, c_uint),
        },
    }
    with pytest.raises(CompilerError) as error:
        compile_claims(mistakes)
    for complaint in (
        "failed: CUBLAS_OP_T",
        "failed: nvmlUtilization_t.gpu",
        "renames cuMemFree",
        "failed: cuInit",
        "failed: cuMemAlloc_v2 parameter 0",
        "failed: cuMemsetD8_v2 parameter 2",
    ):
        assert complaint in str(error.value)


def missing(path, names):
    library = ctypes.CDLL(str(path))
    return [name for name in names if not hasattr(library, name)]


@pytest.mark.parametrize(("stem", "names"), [("libnvrtc", abi.NVRTC), ("libcublasLt", abi.CUBLASLT)])
def test_the_toolkit_exports_every_symbol(stem, names):
    (path,) = (nvidia_folder() / "lib").glob(f"{stem}.so.*")
    assert missing(path, [*names, "absent"]) == ["absent"]


def test_a_driver_built_from_the_headers_exports_every_symbol():
    assert missing(SoftCard().folder() / "libcuda.so.1", [*abi.DRIVER, *abi.NVML]) == []


@pytest.mark.gpu
def test_the_real_driver_exports_every_symbol(real_device):
    assert set(missing(real_device.cuda.library._name, abi.DRIVER)) <= {"cuFuncGetParamInfo"}
    assert missing("libnvidia-ml.so.1", abi.NVML) == []
