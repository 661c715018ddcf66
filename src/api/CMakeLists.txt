gemm8_part(gemm8_api boundary.cpp call.cpp experts.cpp gemm.cpp grouped.cpp library.cpp lookup.cpp norm.cpp operands.cpp
           overlap.cpp packing.cpp plans.cpp quantize.cpp routing.cpp stacks.cpp)
target_link_libraries(gemm8_api PRIVATE nlohmann_json::nlohmann_json)

if(GEMM8_CUDA)
  list(JOIN GEMM8_CUDA_ARCHITECTURES " " architectures)
endif()
set_property(SOURCE library.cpp PROPERTY COMPILE_DEFINITIONS
             GEMM8_BUILD_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
             GEMM8_BUILD_CUDA="${CUDAToolkit_VERSION}" GEMM8_BUILD_ARCHITECTURES="${architectures}")
