// mma.sync on 16-bit floats, for routers.
#pragma once

#include "cuda/device/accesses.cuh"

namespace gemm8::impl::gpu {

// Adds 16 rows by 8 columns, over 16 of K.
template <Type kType>
__device__ __forceinline__ void multiply_halves(float (&sums)[4], uint4 rows, uint2 cols) {
#define GEMM8_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(rows.x), "r"(rows.y), "r"(rows.z), "r"(rows.w), "r"(cols.x), "r"(cols.y))
  if constexpr (kType == Type::kBFloat16) {
    GEMM8_MMA("bf16");
  } else {
    GEMM8_MMA("f16");
  }
#undef GEMM8_MMA
}

// Adds 32 experts' rows by 8 x kEights tokens', over the 64 values that they have in swizzled shared memory. A lane
// gives the address of row `lane % 16` and vector `lane / 16` of the experts, and that of row
// `lane % 8 + lane / 16 * 8` and vector `lane / 8 % 2` of the tokens.
template <Type kType, int kEights>
__device__ __forceinline__ void multiply_swizzled(float (&sums)[kEights][2][4], uint32_t experts, uint32_t tokens) {
  constexpr int kSixteenRows = 16 * 128;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const uint4 rows[]{accesses::load_matrices(experts ^ 32 * step),
                       accesses::load_matrices((experts ^ 32 * step) + kSixteenRows)};
#pragma unroll
    for (int pair = 0; pair < kEights / 2; ++pair) {
      const uint4 cols = accesses::load_matrices((tokens ^ 32 * step) + pair * kSixteenRows);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply_halves<kType>(sums[2 * pair][half], rows[half], {cols.x, cols.y});
        multiply_halves<kType>(sums[2 * pair + 1][half], rows[half], {cols.z, cols.w});
      }
    }
  }
}

}  // namespace gemm8::impl::gpu
