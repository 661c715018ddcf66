# Only cuBLASLt's header is needed here: the library is looked for when a call first asks for it.
find_path(GEMM8_CUBLASLT_INCLUDE cublasLt.h PATHS ${CUDAToolkit_INCLUDE_DIRS} NO_DEFAULT_PATH)
if(GEMM8_CUBLASLT_INCLUDE)
  gemm8_part(gemm8_cublaslt epilogue.cu kernels.cpp matmul.cpp)
  target_include_directories(gemm8_cublaslt SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(gemm8_impl PRIVATE ${CMAKE_DL_LIBS})
else()
  gemm8_part(gemm8_cublaslt absent.cpp)
endif()
