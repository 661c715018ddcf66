#pragma once

#include "core/kernel.hpp"

namespace gemm8::impl::cpu {

inline constexpr const char* kAnotherOrder = "sums in another order than the batch-invariant kernel";

// The row that runs every product on any processor. It declines batch-invariant ones if another row serves them.
std::unique_ptr<const Kernel> portable_kernel(bool serves_invariant_calls);

}  // namespace gemm8::impl::cpu
