gemm8_part(gemm8_sm90 ../cost/model.cpp kernels.cpp launch.cpp schedule.cpp block_scaled.cu fp8.cu fp8_fast.cu int8.cu
           unaligned.cu ../linear/kernels.cu ../linear/launch.cpp ../mlp/fused.cpp ../mlp/gated.cu)
set_target_properties(gemm8_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_link_libraries(gemm8_sm90 PRIVATE CUDA::toolkit)
gemm8_tuned(gemm8_sm90)
