gemm8_part(gemm8_sm90_experts kernels.cpp products.cpp unsorted_rows.cpp gated.cu grouped.cu swap_ab.cu unsorted.cu)
set_target_properties(gemm8_sm90_experts PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_link_libraries(gemm8_sm90_experts PRIVATE CUDA::toolkit)
gemm8_tuned(gemm8_sm90_experts)
