# A project of its own, which needs only an installed gemm8:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-examples
cmake_minimum_required(VERSION 3.20)
project(gemm8_examples C CXX)

find_package(gemm8 0.3 REQUIRED)

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 17)
add_executable(scaled_mm c/scaled_mm.c)
add_executable(linear cpp/linear.cpp)
add_executable(trtllm_flow cpp/trtllm_flow.cpp)

# gemm8 needs no CUDA headers. The C++ examples use them to allocate on a GPU, and run on the CPU without.
find_package(CUDAToolkit QUIET)
foreach(example scaled_mm linear trtllm_flow)
  target_link_libraries(${example} PRIVATE gemm8::gemm8)
  if(CUDAToolkit_FOUND AND NOT example STREQUAL scaled_mm)
    target_compile_definitions(${example} PRIVATE WITH_CUDA)
    target_link_libraries(${example} PRIVATE CUDA::cudart_static)
  endif()
endforeach()
