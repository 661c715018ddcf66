if(NOT GEMM8_CUDA)
  gemm8_part(gemm8_cuda absent.cpp)
  return()
endif()
