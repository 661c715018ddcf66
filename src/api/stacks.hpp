// Weights with their scales and bias, one matrix's or a stack's.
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

// With `stacked`, the weight and its scales have rank 3 and the bias rank 2. Else they are one matrix's. If the
// `activation` holds codes, they are of the weight's type.
NamedWeights read_weights(Operands& operands, const WeightNames& names, const gemm8_tensor& w,
                          const gemm8_scales& scales, const gemm8_tensor& bias, bool stacked,
                          const NamedMatrix* activation = nullptr);

void expect_type_of(const NamedMatrix& matrix, const NamedMatrix& other);

}  // namespace gemm8::impl
