// One of Hopper's grouped kernels, as a part of a table's entry.
#pragma once

#include "cuda/sm90/cost.hpp"
#include "cuda/sm90/launch.hpp"

namespace gemm8::impl::sm90 {

// Null, or the reason. It reads no pointer but for its alignment.
const char* declines_grouped(const Variant& variant, const GroupedGemm& gemm, const GroupSizes& sizes,
                             const Hardware& hardware);

// A table without bands stands for a batched GEMM.
void describe(GroupedParameters& p, const Variant& variant, const GroupedGemm& gemm, const GroupSizes& sizes,
              const gpu::BandTable& table, const Hardware& hardware);

void add_unsorted_kernels(ExpertKernelTable& table, const CostModel& costs);

}  // namespace gemm8::impl::sm90
