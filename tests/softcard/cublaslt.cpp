// Stands in for cuBLASLt. It adds as the card's design does, and refuses what NVIDIA's manual says it must.
// NVIDIA's 16-bit types are only ever named here, and their headers take seconds to compile.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
struct __half;
struct __nv_bfloat16;
#include <cublasLt.h>
#include <stdio.h>
#include <string.h>

#include "block_sum.h"
#include "card.h"

using namespace softcard;

struct cublasLtContext {
  Card* card;
};

namespace {

struct Operation {
  cublasComputeType_t compute;
  int transpose_a;
  signed char fast_accumulation;
};

// Column-major.
struct Layout {
  cudaDataType type;
  Size rows, columns, stride;
};

struct Preference {
  Word workspace_bytes;
  unsigned schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
};

struct Format {
  cudaDataType type;
  cublasComputeType_t compute;
  const char* name;
  int bytes, exponent_bits, mantissa_bits;
};

constexpr Format formats[] = {
    {CUDA_R_16BF, CUBLAS_COMPUTE_32F, "bf16", 2, 8, 7},
    {CUDA_R_16F, CUBLAS_COMPUTE_32F, "fp16", 2, 5, 10},
    {CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_TF32, "tf32", 4, 8, 10},
    {CUDA_R_8F_E4M3, CUBLAS_COMPUTE_32F, "e4m3", 1, 4, 3},
};

template <class T>
const T& as(const void* handle) {
  return *static_cast<const T*>(handle);
}

template <class Handle, class T>
cublasStatus_t create(Handle* handle, T value) {
  return *handle = reinterpret_cast<Handle>(new T(value)), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t destroy(void* handle) { return operator delete(handle), CUBLAS_STATUS_SUCCESS; }

template <class T>
cublasStatus_t set(T& field, const void* value, Size size) {
  return size == sizeof field ? (memcpy(&field, value, size), CUBLAS_STATUS_SUCCESS) : CUBLAS_STATUS_INVALID_VALUE;
}

bool find_design(const Format& format, gw::Design& design) {
  return sscanf(setting(format.name), "%d %d %d %d", &design.length, &design.fraction_bits, &design.floor,
                &design.keep_bits) == 4;
}

// Finds the format and the design, if the card has them and the shapes agree. Only the TN form is modelled.
cublasStatus_t plan(const Operation& operation, const Layout& a, const Layout& b, const Layout& d, Format& format,
                    gw::Design& design) {
  if (operation.transpose_a != CUBLAS_OP_T || a.type != b.type || d.type != CUDA_R_32F)
    return CUBLAS_STATUS_NOT_SUPPORTED;
  if (a.rows != b.rows || d.rows != a.columns || d.columns != b.columns) return CUBLAS_STATUS_INVALID_VALUE;
  for (const Format& each : formats) {
    if (each.type != a.type || each.compute != operation.compute) continue;
    if (each.bytes == 1 && (a.rows % 16 || d.stride % 4)) break;  // fp8 needs 16-byte rows.
    format = each;
    if (find_design(each, design)) return CUBLAS_STATUS_SUCCESS;
  }
  return CUBLAS_STATUS_NOT_SUPPORTED;
}

float widen(const Format& format, const void* codes, Size at) {
  unsigned code = 0;
  memcpy(&code, static_cast<const char*>(codes) + at * format.bytes, format.bytes);
  if (format.bytes == 4) code = (code + 0xfff + (code >> 13 & 1)) >> 13;  // tf32 rounds to nearest even.
  const int width = format.exponent_bits + format.mantissa_bits, bias = (1 << (format.exponent_bits - 1)) - 1;
  const unsigned magnitude = code & ((1u << width) - 1), all_ones = 2 * bias + 1;
  const int exponent = magnitude >> format.mantissa_bits, mantissa = code & ((1u << format.mantissa_bits) - 1);
  float value = __builtin_ldexpf(mantissa + (exponent ? 1 << format.mantissa_bits : 0),
                                 (exponent ? exponent : 1) - bias - format.mantissa_bits);
  if (format.bytes == 1 ? magnitude == 0x7f : exponent == all_ones)
    value = mantissa ? __builtin_nanf("") : __builtin_inff();
  return code >> width & 1 ? -value : value;
}

// Each column, as floats, padded with zeros to `depth`.
float* widened(const Format& format, const void* codes, const Layout& layout, Size depth) {
  float* values = new float[layout.columns * depth]();
  for (Size column = 0; column < layout.columns; column++) {
    for (Size k = 0; k < layout.rows; k++)
      values[column * depth + k] = widen(format, codes, column * layout.stride + k);
  }
  return values;
}

bool fits(const Card* card, const void* start, const Layout& layout, int bytes) {
  return reinterpret_cast<Size>(start) % 16 == 0 &&
         holds(card, start, ((layout.columns - 1) * layout.stride + layout.rows) * bytes);
}

}  // namespace

float softcard::tensor_step(const char* name, const unsigned* a, const unsigned* b, float sum) {
  static const Format* format;
  static gw::Design design;
  if (!format || strcmp(format->name, name)) {
    for (format = formats; strcmp(format->name, name);) format++;
    if (!find_design(*format, design)) return format = nullptr, __builtin_nanf("");
  }
  // The instruction drops a tf32's last 13 bits, where the library rounds them.
  const unsigned kept = format->bytes == 4 ? ~0x1fffu : ~0u;
  const int per_word = 4 / format->bytes;
  float x[16], y[16];
  for (int k = 0; k < 8 * per_word; k++) {
    const unsigned first = a[k / per_word] & kept, second = b[k / per_word] & kept;
    x[k] = widen(*format, &first, k % per_word), y[k] = widen(*format, &second, k % per_word);
  }
  for (int k = 0; k < 8 * per_word; k += design.length)
    sum = gw::block_sum(x + k, y + k, sum, design, 2 - (1 << (format->exponent_bits - 1)));
  return sum;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return current() ? create(handle, cublasLtContext{current()}) : CUBLAS_STATUS_NOT_INITIALIZED;
}
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  return scale == CUDA_R_32F ? create(operation, Operation{compute}) : CUBLAS_STATUS_NOT_SUPPORTED;
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle, cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t size) {
  auto* operation = reinterpret_cast<Operation*>(handle);
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSA) return set(operation->transpose_a, value, size);
  if (attribute == CUBLASLT_MATMUL_DESC_FAST_ACCUM) return set(operation->fast_accumulation, value, size);
  return CUBLAS_STATUS_NOT_SUPPORTED;
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) { return destroy(operation); }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t stride) {
  return stride >= rows ? create(layout, Layout{type, rows, columns, Size(stride)}) : CUBLAS_STATUS_INVALID_VALUE;
}
// Batches are not modelled here. tests/runtime/library.py has them.
cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t, cublasLtMatrixLayoutAttribute_t, const void*,
                                                size_t) {
  return CUBLAS_STATUS_NOT_SUPPORTED;
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy(layout); }

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference, Preference{});
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t size) {
  auto* preference = reinterpret_cast<Preference*>(handle);
  if (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return set(preference->workspace_bytes, value, size);
  if (attribute == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) return set(preference->schemes, value, size);
  // Only the default alignment is modelled.
  const bool alignment = attribute == CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES ||
                         attribute == CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES;
  return alignment && as<unsigned>(value) == 256 ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy(preference);
}

// An algorithm is the number of slices that it cuts K into. Those in the settings are offered whatever the
// preference says, as a library might that splits K in some way of its own; any other is offered only if allowed.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int room,
                                              cublasLtMatmulHeuristicResult_t results[], int* count) {
  Format format;
  gw::Design design;
  if (const auto status =
          plan(as<Operation>(operation), as<Layout>(a), as<Layout>(b), as<Layout>(d), format, design)) {
    return status;
  }
  *count = 0;
  if (as<Preference>(preference).schemes) results[(*count)++] = {{{2}}};
  const char* rest = setting("k_slices");
  for (unsigned slices, used; *count < room && sscanf(rest, "%u%n", &slices, &used) == 1; rest += used) {
    results[(*count)++] = {{{slices}}};
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void*,
                              cublasLtMatrixLayout_t, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
  const Turn turn;
  const Card* card = current();
  const Layout &first = as<Layout>(a_layout), &second = as<Layout>(b_layout), &result = as<Layout>(d_layout);
  Format format;
  gw::Design design;
  if (const auto status = plan(as<Operation>(operation), first, second, result, format, design)) return status;
  if (as<float>(alpha) != 1 || as<float>(beta) != 0) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (!algorithm->data[0]) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (card != handle->card || card->fault || !suits(card, stream) || !holds(card, workspace, workspace_bytes) ||
      !fits(card, a, first, format.bytes) || !fits(card, b, second, format.bytes) || !fits(card, d, result, 4)) {
    return CUBLAS_STATUS_EXECUTION_FAILED;
  }
  const Size depth = (first.rows + design.length - 1) / design.length * design.length, slices = algorithm->data[0];
  const bool promoted = format.bytes == 1 && !as<Operation>(operation).fast_accumulation;
  const Size chain = promoted ? 128 : ((depth + slices - 1) / slices + 63) / 64 * 64;
  const int least_exponent = 2 - (1 << (format.exponent_bits - 1));
  const float *x = widened(format, a, first, depth), *y = widened(format, b, second, depth);
  for (Size column = 0; column < result.columns; column++) {
    for (Size row = 0; row < result.rows; row++) {
      float total = 0;
      for (Size start = 0; start < depth; start += chain) {
        float sum = 0;
        for (Size k = start; k < start + chain && k < depth; k += design.length) {
          sum = gw::block_sum(x + row * depth + k, y + column * depth + k, sum, design, least_exponent);
        }
        total = start ? total + sum : sum;
      }
      static_cast<float*>(d)[column * result.stride + row] = total;
    }
  }
  delete[] x, delete[] y;
  return CUBLAS_STATUS_SUCCESS;
}
