// Stands in for Hopper's kernels in a build for other cards alone.
#include "cuda/sm90/kernels.hpp"

namespace gemm8::impl::sm90 {

struct CostModel {};

const CostModel& fitted_costs() {
  static constexpr CostModel kNone;
  return kNone;
}

void add_kernels(KernelTable& /*table*/, const CostModel& /*costs*/) {}
void add_quantizing_kernels(LinearKernelTable& /*table*/, const CostModel& /*costs*/) {}
void add_activating_kernels(LinearKernelTable& /*table*/, const CostModel& /*costs*/) {}
void add_kernels(GroupedKernelTable& /*table*/, const CostModel& /*costs*/) {}
void add_kernels(ExpertKernelTable& /*table*/, const CostModel& /*costs*/) {}
bool route(const RouterLogits& /*logits*/, const TopK& /*top_k*/, const ExpertLayer& /*layer*/,
           const Context& /*context*/) {
  return false;
}

}  // namespace gemm8::impl::sm90
