// A gated MLP whose first GEMM's epilogue applies the activation, and quantizes the hidden values.
#pragma once

#include "cuda/sm90/kernel/parameters.hpp"

namespace gemm8::impl::sm90 {

struct GatedParameters : DenseParameters {
  Scales out_scales;
  Activation activation_function;
};

void add_gated_dense(std::vector<Instance>& list);

}  // namespace gemm8::impl::sm90
