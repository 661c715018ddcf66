// Stands in for Hopper's kernels in a build for other cards alone.
#include "core/kernel.hpp"

namespace gemm8::impl::sm90 {

void add_kernels(KernelTable& /*table*/) {}
void add_kernels(GroupedKernelTable& /*table*/) {}
void add_kernels(ExpertKernelTable& /*table*/) {}
void add_fused_mlp(ExpertKernelTable& /*table*/, const KernelTable& /*products*/) {}

}  // namespace gemm8::impl::sm90
