// Hopper's TMA and wgmma kernels, as the entries of tables.
#pragma once

#include "core/kernel.hpp"

namespace gemm8::impl::sm90 {

struct CostModel;
const CostModel& fitted_costs();

// The entries keep a reference to the costs.
void add_kernels(KernelTable& table, const CostModel& costs = fitted_costs());
void add_quantizing_kernels(LinearKernelTable& table, const CostModel& costs = fitted_costs());
void add_activating_kernels(LinearKernelTable& table, const CostModel& costs = fitted_costs());
void add_kernels(GroupedKernelTable& table, const CostModel& costs = fitted_costs());
void add_kernels(ExpertKernelTable& table, const CostModel& costs = fitted_costs());

// It is Backend::route.
bool route(const RouterLogits& logits, const TopK& top_k, const ExpertLayer& layer, const Context& context);

}  // namespace gemm8::impl::sm90
