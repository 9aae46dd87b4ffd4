gpuwitness_module(runtime _pinned module.cpp portable.cpp)
# These let choices and square roots be vectorised; none changes a result.
target_compile_options(_pinned PRIVATE -fno-math-errno -fno-trapping-math -fno-strict-aliasing -fwrapv)
# The loops are plain, so -O3 would buy nothing with its doubled build time.
target_compile_options(_pinned PRIVATE -O2 -ftree-vectorize
                       "$<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic;--param=vect-epilogues-nomask=0>")

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_sources(_pinned PRIVATE avx2.cpp avx512.cpp)
  set_source_files_properties(avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma")
  set_source_files_properties(avx512.cpp PROPERTIES COMPILE_OPTIONS "-mfma;-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl")
endif()

gpuwitness_module(runtime _steps steps.cpp)
