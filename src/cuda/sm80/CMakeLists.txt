gemm8_part(gemm8_sm80 exact.cu fp8_cells.cu int8_cells.cu kernels.cpp reduce.cu)
gemm8_tuned(gemm8_sm80)
