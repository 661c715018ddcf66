if(NOT GEMM8_CUDA)
  gemm8_part(gemm8_cuda absent.cpp)
  return()
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS host/*.cpp host/*.cu ops/*.cpp ops/*.cu)
gemm8_part(gemm8_cuda backend.cpp ${sources})
target_include_directories(gemm8_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(gemm8_impl PRIVATE CUDA::cudart_static)
add_subdirectory(cublaslt)
add_subdirectory(sm80)

# Hopper's kernels take most of the build's time. The tests and benchmarks use their tables on any card.
gemm8_runs_on_hopper(hopper ${GEMM8_CUDA_ARCHITECTURES})
if(hopper OR GEMM8_TESTS OR GEMM8_BENCH)
  add_subdirectory(sm90)
else()
  target_sources(gemm8_cuda PRIVATE without_hopper.cpp)
endif()
