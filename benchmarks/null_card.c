// NVIDIA's driver, NVRTC and cuBLASLt with no card behind them: each call succeeds at once, and memory reads as
// zeros. What remains of a step is the host's work.
#include <stdint.h>
#include <string.h>

#define NOTHING(name) int name() { return 0; }
#define GIVES(name, T, value) int name(T* out) { return *out = value, 0; }
#define TELLS(name, T, value) int name(void* of, T* out) { return *out = value, 0; }

static uint64_t next_address = 1 << 30;
long launches;

NOTHING(cuInit) NOTHING(cuDeviceGet) NOTHING(cuDeviceGetUuid_v2) NOTHING(cuDeviceTotalMem_v2)
NOTHING(cuDevicePrimaryCtxSetFlags_v2) NOTHING(cuDevicePrimaryCtxRetain) NOTHING(cuCtxSetCurrent)
NOTHING(cuCtxSynchronize) NOTHING(cuMemFree_v2) NOTHING(cuModuleLoadData) NOTHING(cuModuleGetFunction)
NOTHING(cuFuncGetAttribute) NOTHING(cuMemcpyHtoD_v2) NOTHING(cuMemcpyHtoDAsync_v2)
GIVES(cuDriverGetVersion, int, 13000) GIVES(cuDeviceGetCount, int, 1)
int cuDeviceGetName(char* name) { return strcpy(name, "no card"), 0; }
int cuDeviceGetAttribute(int* value, int which) { return *value = which == 75 ? 9 : 0, 0; }  // Capability 9.0.
int cuMemAlloc_v2(uint64_t* address, size_t size) { return *address = next_address, next_address += (size | 511) + 1, 0; }
int cuMemcpyDtoH_v2(void* to, uint64_t from, size_t size) { return memset(to, 0, size), 0; }
int cuLaunchKernel() { return launches++, 0; }

NOTHING(nvrtcCreateProgram) NOTHING(nvrtcCompileProgram) NOTHING(nvrtcGetCUBIN) NOTHING(nvrtcDestroyProgram)
GIVES(nvrtcGetNumSupportedArchs, int, 1) GIVES(nvrtcGetSupportedArchs, int, 90) TELLS(nvrtcGetCUBINSize, size_t, 1)

#define OBJECT(kind) NOTHING(kind##Create) NOTHING(kind##SetAttribute) NOTHING(kind##Destroy)
OBJECT(cublasLt) OBJECT(cublasLtMatmulDesc) OBJECT(cublasLtMatrixLayout) OBJECT(cublasLtMatmulPreference)
int cublasLtMatmulAlgoGetHeuristic(void* library, void* operation, void* a, void* b, void* c, void* d,
                                   void* preference, int room, void* results, int* count) {
  return *count = 1, 0;
}
int cublasLtMatmul() { return launches++, 0; }
