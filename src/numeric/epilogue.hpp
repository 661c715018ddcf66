// The epilogue: how a product's sums become its results, on every back end.
#pragma once

#include <type_traits>

#include "numeric/rules.hpp"

namespace gemm8::impl {

// A GPU's thread finishes this many neighbouring channels of a token.
inline constexpr int kQuad = 4;

// What a result takes from its row and from its column. Block scales are applied in the mainloop, and are one here.
struct TokenTerms {
  float scale = 1;
  int32_t zero_point = 0;
};

struct ChannelTerms {
  float scale = 1;
  float bias = 0;
  int32_t weight_sum = 0;
};

// It wraps, so the result is exact wherever it fits, whatever the sum and the correction are alone.
GEMM8_HOST_DEVICE int32_t without_zero_point(int32_t sum, int32_t zero_point, int32_t weight_sum) {
  return static_cast<int32_t>(static_cast<uint32_t>(sum) -
                              static_cast<uint32_t>(zero_point) * static_cast<uint32_t>(weight_sum));
}

// `sum` is an exact int32 or an fp32 total. The caller rounds the result to the output's type.
template <class Sum>
GEMM8_HOST_DEVICE float epilogue(Sum sum, const TokenTerms& token, const ChannelTerms& channel) {
  if constexpr (std::is_integral_v<Sum>) sum = without_zero_point(sum, token.zero_point, channel.weight_sum);
  return scaled_sum(static_cast<float>(sum), token.scale, channel.scale, channel.bias);
}

}  // namespace gemm8::impl
