// `linear` in one launch on Hopper, for so few values that every CTA can quantize its tokens itself.
#pragma once

#include "cuda/sm90/kernel/parameters.hpp"

namespace gemm8::impl::sm90 {

inline constexpr int kLinearTokens = 16;  // of a tile, at most
inline constexpr int kQuantizingThreads = 256;

// Of 16 values, in each of those threads. More consumers leave them fewer registers.
constexpr int held_fragments(const Config& config) { return 4 / config.warpgroups; }

struct LinearParameters : DenseParameters {
  Quantization quantization;
  int team_shift;  // a token has 2 to this power threads
};

void add_linear(std::vector<Instance>& list);

// Kernel::launch_quantizing, for the row `variant`.
bool launch_linear(const Variant& variant, const Quantization& quantization, const GemmProblem& gemm,
                   const Context& context);

}  // namespace gemm8::impl::sm90
