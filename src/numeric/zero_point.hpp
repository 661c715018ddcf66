// Asymmetric INT8 on every back end: real value = (code - zero point) x scale.
#pragma once

#include "numeric/rules.hpp"

namespace gemm8::impl {

// The ends of a set of floats, as keys that are combined by an integer maximum. Zeros stand for the empty set, and a
// NaN of either sign takes one end or the other.
struct ValueRange {
  uint32_t high_key = 0;
  uint32_t low_key = 0;

  GEMM8_HOST_DEVICE void add(float value) {
    const uint32_t key = bit_cast<uint32_t>(value) ^ (static_cast<uint32_t>(bit_cast<int32_t>(value) >> 31) | kSign);
    high_key = key > high_key ? key : high_key;
    low_key = ~key > low_key ? ~key : low_key;
  }

  GEMM8_HOST_DEVICE float high() const { return is_empty() ? 0 : value_of(high_key); }
  GEMM8_HOST_DEVICE float low() const { return is_empty() ? 0 : value_of(~low_key); }

 private:
  static constexpr uint32_t kSign = 0x80000000U;

  GEMM8_HOST_DEVICE bool is_empty() const { return (high_key | low_key) == 0; }
  static GEMM8_HOST_DEVICE float value_of(uint32_t key) { return bit_cast<float>(key >= kSign ? key ^ kSign : ~key); }
};

struct AffineMap {
  float scale;
  int32_t zero_point;
};

// The most steps from zero that a row of `k` values may lie, if its sum with any INT8 weights is to fit 32 bits.
GEMM8_HOST_DEVICE float most_steps(int64_t k) {
  constexpr int kBudget = (1 << 24) - 1;
  return static_cast<float>(k < 256 ? 65536 : k > kBudget / 128 ? 128 : kBudget / static_cast<int>(k));
}

// Spreads the 256 codes over a row's range, which need not hold zero. `steps` is most_steps of its length.
// As in dynamic_scale, garbage stays visible.
GEMM8_HOST_DEVICE AffineMap dynamic_map(ValueRange range, float steps, float amax_limit, float min_scale) {
  const uint32_t low_bits = magnitude_bits(range.low());
  const uint32_t high_bits = magnitude_bits(range.high());
  const auto amax = bit_cast<float>(low_bits > high_bits ? low_bits : high_bits);
  if (!(amax < INFINITY)) return {amax, 0};
  const float low = fminf(fmaxf(range.low(), -amax_limit), amax_limit);
  const float high = fminf(fmaxf(range.high(), -amax_limit), amax_limit);
  const float step = high - low < INFINITY ? (high - low) / 255 : high / 255 - low / 255;
  const float scale = fmaxf(fmaxf(step, fminf(amax, amax_limit) / steps), min_scale);
  return {scale, -128 - static_cast<int32_t>(rintf(low / scale))};
}

// What is saturated to a code. The quotient is rounded first, so that the zero point cannot move a tie. An addition
// rounds it, at several times a GPU's rate for rintf; that is exact for zero points of up to 2^21.
GEMM8_HOST_DEVICE float with_zero_point(float quotient, int32_t zero_point) {
  constexpr float kRounder = 0x1.8p23F;
  return (quotient + kRounder) - (kRounder - static_cast<float>(zero_point));
}

}  // namespace gemm8::impl
