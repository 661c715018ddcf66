// Hopper's TMA and wgmma kernels.
#pragma once

#include <map>

#include "cuda/sm90/schedule.hpp"

namespace gemm8::impl::sm90 {

void add_kernels(KernelTable& table);

// The same rows, by name.
std::map<std::string, Variant> variants();

}  // namespace gemm8::impl::sm90
