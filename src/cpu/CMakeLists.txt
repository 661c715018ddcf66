find_package(OpenMP REQUIRED COMPONENTS CXX)

gemm8_part(gemm8_cpu backend.cpp common/lookup.cpp common/quantize.cpp common/threads.cpp portable/product.cpp
           portable/spans.cpp)
target_link_libraries(gemm8_cpu PRIVATE OpenMP::OpenMP_CXX)
target_link_libraries(gemm8_impl PRIVATE OpenMP::OpenMP_CXX)
