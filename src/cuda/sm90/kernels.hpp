// Hopper's TMA and wgmma kernels.
#pragma once

#include "core/kernel.hpp"

namespace gemm8::impl::sm90 {

void add_kernels(KernelTable& table);

}  // namespace gemm8::impl::sm90
