# One plain C library for each vector path, from the same sources. runtime/operators/stock/native.py picks one.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)

function(stock_library path lanes)
  add_library(_${path} MODULE ${sources})
  set_target_properties(_${path} PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(_${path} PRIVATE GW_LANES=${lanes})
  # A fused multiply-add that the source did not ask for changes bits. The other options change none.
  target_compile_options(_${path} PRIVATE -O2 -ffp-contract=off -fno-math-errno -fno-trapping-math
                                          -fopenmp-simd -fno-strict-aliasing -fwrapv -Wall -Wextra -Wno-psabi ${ARGN})
  target_include_directories(_${path} PRIVATE ${PROJECT_SOURCE_DIR}/native
                                              ${PROJECT_SOURCE_DIR}/src/gpuwitness/kernels)
  target_link_libraries(_${path} PRIVATE Threads::Threads)
  install(TARGETS _${path} LIBRARY DESTINATION gpuwitness/runtime/operators/stock)
endfunction()

stock_library(portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  stock_library(avx2 8 -mavx2 -mfma -mf16c)
  stock_library(avx512 16 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
