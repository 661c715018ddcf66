// The arithmetic that every back end shares: the dynamic scale, and the end of a product.
#pragma once

#include "numeric/formats.hpp"

namespace gemm8::impl {

// The side of a group or block of scales, and the longest run of K that a precise product sums in a short accumulator.
inline constexpr int kScaleBlock = 128;

inline constexpr float kDefaultMinScale = 0x1p-126F;

// Magnitudes order as their bits do, with NaN above infinity: an integer maximum keeps the NaN that fmaxf drops.
GEMM8_HOST_DEVICE uint32_t magnitude_bits(float value) { return bit_cast<uint32_t>(value) & 0x7FFFFFFFU; }

// A non-finite amax passes the limits, so that garbage in a cell stays visible.
GEMM8_HOST_DEVICE float dynamic_scale(float amax, Type codes, float amax_limit, float min_scale) {
  if (!(amax < INFINITY)) return amax;
  const float scale = (amax_limit < amax ? amax_limit : amax) / (codes == Type::kFp8 ? kFp8Max : kInt8Max);
  return scale > min_scale ? scale : min_scale;
}

// The scales are multiplied first: the order decides the last bit, and INT8 results are the same bits everywhere.
// With group or block scales, `addend` is the total of the earlier cells of K; else it is the bias, or zero.
GEMM8_HOST_DEVICE float scaled_sum(float sum, float scale_a, float scale_w, float addend) {
  return fmaf(sum, scale_a * scale_w, addend);
}

}  // namespace gemm8::impl
