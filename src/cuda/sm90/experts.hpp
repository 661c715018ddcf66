// Hopper's rows for grouped and batched GEMMs, and for expert layers.
#pragma once

#include "core/kernel.hpp"

namespace gemm8::impl::sm90 {

void add_kernels(GroupedKernelTable& table);
void add_kernels(ExpertKernelTable& table);

}  // namespace gemm8::impl::sm90
