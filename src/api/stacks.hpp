// Weights with their scales and bias, as the operators on stacks take them.
#pragma once

#include "api/operands.hpp"
#include "core/experts.hpp"

namespace gemm8::impl {

struct WeightNames {
  const char* w;
  const char* scales;
  const char* bias;
};

struct NamedWeights {
  NamedStack w;
  WeightStack stack;
};

// With `stacked`, the weight and its scales have rank 3 and the bias rank 2. Else they are one matrix's.
NamedWeights read_weights(Operands& operands, const WeightNames& names, const gemm8_tensor& w,
                          const gemm8_scales& scales, const gemm8_tensor& bias, bool stacked);

}  // namespace gemm8::impl
