// A router's logits for thousands of tokens.
#pragma once

#include "cuda/sm90/kernel/parameters.hpp"

namespace gemm8::impl::sm90 {

struct LogitsParameters {
  static constexpr int kTokens = 64;  // of a CTA
  static constexpr int kExperts = 128;
  static constexpr int kCols = 64;  // of a stage
  static constexpr int kStageBytes = (kTokens + kExperts) * kCols * 2;
  static constexpr int kStages = 8;
  static constexpr int kThreads = 160;

  CUtensorMap x;
  CUtensorMap weight;
  int steps;
  Vector bias;
  Matrix logits;
};

const void* logits_kernel(Type type);

}  // namespace gemm8::impl::sm90
