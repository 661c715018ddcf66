// Reads the epilogue's terms from a GEMM's operands.
#pragma once

#include "core/problems.hpp"
#include "numeric/epilogue.hpp"

namespace gemm8::impl {

GEMM8_HOST_DEVICE TokenTerms token_terms(const GemmProblem& gemm, int64_t token) {
  return {gemm.block_scaled() ? 1 : gemm.scale_a.at(token),
          gemm.has_zero_points() ? gemm.zero_points.int32_at(token) : 0};
}

GEMM8_HOST_DEVICE ChannelTerms channel_terms(const GemmProblem& gemm, int64_t channel) {
  return {gemm.block_scaled() ? 1 : gemm.scale_w.at(channel), gemm.bias_at(channel),
          gemm.has_zero_points() ? gemm.weight_sums.int32_at(channel) : 0};
}

}  // namespace gemm8::impl
