// Dense products whose number of rows is learned only at the launch, after the workspace has been reserved.
// An MXFP4 weight is widened to FP8 there, a panel of rows at a time.
#pragma once

#include "core/kernel.hpp"

namespace gemm8::impl::cpu {

class Dense {
 public:
  explicit Dense(const KernelTable& table) : table_(table) {}

  double estimate(const GemmProblem& gemm, const Hardware& hardware) const;

  // Enough for `run` on any of the product's rows.
  size_t workspace_bytes(const GemmProblem& gemm, const Hardware& hardware) const;

  // Multiplies the rows from `first` up to `end`.
  void run(const GemmProblem& gemm, int64_t first, int64_t end, const Context& context) const;

 private:
  const Kernel& fastest(const GemmProblem& gemm, const Hardware& hardware) const;
  void run_panels(const GemmProblem& gemm, int64_t first, int64_t end, const Context& context) const;

  const KernelTable& table_;
};

}  // namespace gemm8::impl::cpu
