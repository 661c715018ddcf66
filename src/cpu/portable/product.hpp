#pragma once

#include "core/kernel.hpp"

namespace gemm8::impl::cpu {

// The row that accepts every product, on any processor.
std::unique_ptr<const Kernel> portable_kernel();

}  // namespace gemm8::impl::cpu
