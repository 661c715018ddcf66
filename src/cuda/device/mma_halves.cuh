// mma.sync on 16-bit floats, for routers.
#pragma once

#include "cuda/device/convert.cuh"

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

}  // namespace gemm8::impl::gpu
