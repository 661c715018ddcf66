if(NOT GEMM8_CUDA)
  gemm8_part(gemm8_cuda absent.cpp)
  return()
endif()

gemm8_part(gemm8_cuda backend.cpp common/copy_codes.cu common/device.cu common/general.cu common/launch.cpp
           common/lookup.cu common/repack.cpp common/tensor_map.cpp experts/buffers.cpp experts/combine.cu experts/dispatch.cu
           mlp/row.cpp quantize/cells.cu quantize/quantize.cpp quantize/rows.cu quantize/strided.cu)
target_include_directories(gemm8_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(gemm8_impl PRIVATE CUDA::cudart_static)
add_subdirectory(cublaslt)
add_subdirectory(sm80)

# Hopper's kernels take most of the build's time. The tests and benchmarks use their tables on any card.
gemm8_runs_on_hopper(hopper ${GEMM8_CUDA_ARCHITECTURES})
if(NOT hopper AND NOT GEMM8_TESTS AND NOT GEMM8_BENCH)
  target_sources(gemm8_cuda PRIVATE without_hopper.cpp)
  return()
endif()
add_subdirectory(sm90)
add_subdirectory(experts/sm90)
