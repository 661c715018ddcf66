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

// All but a matrix have rank 3, as their scales do, and a bias of rank 2. Experts may also be packed MXFP4.
enum class Weights { kMatrix, kBatch, kExperts };

// If the `activation` holds codes, they are those that the weight is multiplied by.
NamedWeights read_weights(Operands& operands, const WeightNames& names, const gemm8_tensor& w,
                          const gemm8_scales& scales, const gemm8_tensor& bias, Weights kind,
                          const NamedMatrix* activation = nullptr);

void expect_packed_layout(const NamedStack& packed);
void expect_type_of(const NamedMatrix& matrix, const NamedMatrix& other);

}  // namespace gemm8::impl
