// FP8 to fp16 by integer instructions, for cards that lack the conversion.
#pragma once

#include "numeric/integer.hpp"

namespace gemm8::impl::gpu {

inline constexpr float kFp8Shrink = 256;

// Bytes 1 and 3 of a word as two fp16 numbers, each its code's value over kFp8Shrink. Exact, and NaN stays NaN.
GEMM8_HOST_DEVICE uint32_t shrunk_fp8_pair(uint32_t word) {
  const uint32_t magnitudes = word >> 1 & 0x3F803F80U;
  const uint32_t not_numbers = (magnitudes + 0x00800080U) & 0x40004000U;  // only 0x7F carries into this bit
  return (word & 0x80008000U) | magnitudes | not_numbers;
}

}  // namespace gemm8::impl::gpu
