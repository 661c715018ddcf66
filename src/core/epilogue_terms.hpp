// Reads the epilogue's terms from a product's operands.
#pragma once

#include "core/problems.hpp"
#include "numeric/epilogue.hpp"

namespace gemm8::impl {

GEMM8_HOST_DEVICE TokenTerms token_terms(const Product& product, int64_t token) {
  return {product.block_scaled() ? 1 : product.scale_a.at(token),
          product.has_zero_points() ? product.zero_points.int32_at(token) : 0};
}

GEMM8_HOST_DEVICE ChannelTerms channel_terms(const Product& product, int64_t channel) {
  return {product.block_scaled() ? 1 : product.scale_w.at(channel), product.bias_at(channel),
          product.has_zero_points() ? product.weight_sums.int32_at(channel) : 0};
}

}  // namespace gemm8::impl
