// Finds the fastest kernel for a problem by timing its candidates.
#pragma once

#include "core/backend.hpp"
#include "runtime/plan.hpp"

namespace gemm8::impl {

inline constexpr double kDefaultBudgetSeconds = 0.25;

template <class Problem>
struct TuningFor {
  const KernelFor<Problem>* kernel;
  double kernel_us;
  const KernelFor<Problem>* default_kernel;
  double default_us;
  int timed;
  int rejected;
};
using Tuning = TuningFor<GemmProblem>;

// Enters the winner in `plan`. Gives nothing if the plan has the problem, its K is zero, or `stream` is being captured.
// The problem is not empty, its pointers count only for their alignment, and its device is current.
template <class Problem>
std::optional<TuningFor<Problem>> tune(const Problem& problem, const TableFor<Problem>& table, const Backend& backend,
                                       const Hardware& hardware, void* stream, double budget_seconds, gemm8_plan& plan);

}  // namespace gemm8::impl
