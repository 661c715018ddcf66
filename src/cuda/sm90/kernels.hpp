// Hopper's TMA and wgmma kernels.
#pragma once

#include <map>

#include "cuda/sm90/schedule.hpp"

namespace gemm8::impl::sm90 {

void add_kernels(KernelTable& table);
void add_fused_mlp(ExpertKernelTable& table, const KernelTable& products);

// For a GEMM with aligned rows, as Kernel::declines.
const char* declines(const Variant& variant, const GemmProblem& gemm, const Hardware& hardware);

// As in sm90.swap_ab.fp8.64x16.split4: the tile's rows by its columns, then the cluster.
std::string name_of(const Variant& variant);

// The table's rows, by name.
std::map<std::string, Variant> variants();

}  // namespace gemm8::impl::sm90
