#pragma once

#include "core/kernel.hpp"

namespace gemm8::impl::cublaslt {

// Adds one row, or none in a build whose toolkit lacks cuBLASLt's header.
void add_kernel(KernelTable& table);

}  // namespace gemm8::impl::cublaslt
