// The RMSNorm that a quantizer or a layer may start with.
#pragma once

#include "api/operands.hpp"

namespace gemm8::impl {

// It is absent if `norm` is all zero. `weight_name` is the weight's in messages.
Norm read_norm(const gemm8_norm& norm, const NamedMatrix& x, Operands& operands,
               const char* weight_name = "norm.weight");

}  // namespace gemm8::impl
