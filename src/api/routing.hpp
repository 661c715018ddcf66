// How the tokens of an expert layer find their experts: by given ids, or by a router.
#pragma once

#include "api/operands.hpp"

namespace gemm8::impl {

// Fills in the layer's routing and router. The number of experts that its stacks hold is already there.
void read_routing(const gemm8_expert_args& args, const NamedMatrix& x, Operands& operands, ExpertLayer& layer);

void expect_no_routing(const gemm8_expert_args& args);

}  // namespace gemm8::impl
