// The `options` of a call. A problem keeps only those that can change its kernel or its result, so that calls which
// differ in the others share their choices and plan entries.
#pragma once

#include "core/error.hpp"
#include "core/problems.hpp"

namespace gemm8::impl {

template <class Problem>
void set_options(Problem& problem, uint64_t options, Type codes, bool block_scaled, gemm8_device device) {
  if ((options & ~uint64_t{GEMM8_FAST_ACCUM | GEMM8_CONSTANT_WEIGHT | GEMM8_BATCH_INVARIANT}) != 0) {
    fail(GEMM8_UNSUPPORTED, "options is ", options,
         ": expected only GEMM8_FAST_ACCUM, GEMM8_CONSTANT_WEIGHT and GEMM8_BATCH_INVARIANT");
  }
  const bool invariant = (options & GEMM8_BATCH_INVARIANT) != 0;
  problem.batch_invariant = invariant && (codes == Type::kFp8 || block_scaled);
  problem.fast_accum = (options & GEMM8_FAST_ACCUM) != 0 && codes == Type::kFp8 && !block_scaled && !invariant;
  problem.constant_weight = (options & GEMM8_CONSTANT_WEIGHT) != 0 && device.kind != GEMM8_CPU;
}

}  // namespace gemm8::impl
