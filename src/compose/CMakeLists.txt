gemm8_part(gemm8_compose experts.cpp linear.cpp mlp.cpp tables.cpp)
