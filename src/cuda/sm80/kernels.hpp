// The mma.sync kernels, which run on every card since Ampere.
#pragma once

#include "core/kernel.hpp"

namespace gemm8::impl::sm80 {

void add_kernels(KernelTable& table);

// These come after the rows that are faster on some device: under batch_invariant, they leave those what they accept.
void add_kernels(GroupedKernelTable& table);
void add_kernels(ExpertKernelTable& table);

}  // namespace gemm8::impl::sm80
