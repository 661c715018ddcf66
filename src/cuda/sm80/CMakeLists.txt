gemm8_part(gemm8_sm80 exact.cu fp8_cells.cu int8_cells.cu kernels.cpp reduce.cu)
gemm8_tuned(gemm8_sm80)

# Its gated epilogue is near the limit on registers, where a spill on some architecture would cost little.
gemm8_part(gemm8_sm80_grouped grouped.cu grouped_kernels.cpp)
