// Grouped products and expert layers on the CPU. The host can read offsets and ids here, so each group or expert
// becomes dense products, run by whichever dense row is fastest for its number of tokens.
#pragma once

#include "core/kernel.hpp"
#include "cpu/common/spans.hpp"

namespace gemm8::impl::cpu {

// Both keep their arguments by reference.
std::unique_ptr<const GroupedKernel> grouped_kernel(const KernelTable& dense);
std::unique_ptr<const ExpertKernel> expert_kernel(const KernelTable& dense, const Spans& spans);

void router_logits(const RouterLogits& problem, const Spans& spans);
void top_k(const TopK& problem);

}  // namespace gemm8::impl::cpu
