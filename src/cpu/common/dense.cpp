#include "cpu/common/dense.hpp"

#include <algorithm>

#include "core/experts.hpp"

namespace gemm8::impl::cpu {
namespace {

// With block scales over `a`, the rows lie in one block or start one.
GemmProblem rows_of(GemmProblem gemm, int64_t first, int64_t count) {
  gemm.a.data = advanced(gemm.a.data, gemm.a.type, gemm.a.offset(first, 0));
  gemm.out.data = advanced(gemm.out.data, gemm.out.type, gemm.out.offset(first, 0));
  gemm.scale_a.data += (first >> gemm.scale_a.row_shift()) * gemm.scale_a.row_stride;
  gemm.a.rows = gemm.out.rows = count;
  return gemm;
}

}  // namespace

const Kernel& Dense::fastest(const GemmProblem& gemm, const Hardware& hardware) const {
  const auto time = [&](const auto& kernel) {
    return kernel->declines(gemm, hardware) == nullptr ? kernel->estimate(gemm, hardware) : INFINITY;
  };
  return **std::ranges::min_element(table_, {}, time);
}

size_t Dense::workspace_bytes(const GemmProblem& gemm, const Hardware& hardware) const {
  size_t bytes = 0;
  for (const auto& kernel : table_) bytes = std::max(bytes, kernel->workspace_bound(gemm, hardware));
  return bytes;
}

void Dense::run(const GemmProblem& gemm, int64_t first, int64_t end, const Context& context) const {
  while (first < end) {
    const bool inside_block = gemm.scale_a.granularity == Granularity::kBlock && first % kScaleBlock != 0;
    const GemmProblem part =
        rows_of(gemm, first, (inside_block ? std::min(end, round_up(first, kScaleBlock)) : end) - first);
    fastest(part, context.hardware).launch(part, context);
    first += part.m();
  }
}

}  // namespace gemm8::impl::cpu
