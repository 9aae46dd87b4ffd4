# No Python module: the library that a protected job has preloaded.
add_library(_view SHARED layers.cpp calls.cpp)
set_target_properties(_view PROPERTIES PREFIX "" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden)
# dlopen must be passed on as a tail call, which needs -O2.
target_compile_options(_view PRIVATE -O2 -U_FORTIFY_SOURCE -fno-exceptions -fno-rtti -Wall -Wextra)
target_link_libraries(_view PRIVATE ${CMAKE_DL_LIBS})
if(NOT APPLE)
  # Preloading the system's libstdc++ would hide a newer one that torch comes with.
  target_link_options(_view PRIVATE -Wl,--as-needed)
endif()
install(TARGETS _view LIBRARY DESTINATION gpuwitness/runtime COMPONENT _view)
