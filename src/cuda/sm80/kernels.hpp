// The mma.sync kernels, which run on every card since Ampere.
#pragma once

#include "core/kernel.hpp"

namespace gemm8::impl::sm80 {

void add_kernels(KernelTable& table);

}  // namespace gemm8::impl::sm80
