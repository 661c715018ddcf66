// Finds the fastest kernel for a product by timing its candidates.
#pragma once

#include "core/backend.hpp"
#include "runtime/plan.hpp"

namespace gemm8::impl {

inline constexpr double kDefaultBudgetSeconds = 0.25;

struct Tuning {
  const Kernel* kernel;
  double kernel_us;
  const Kernel* default_kernel;
  double default_us;
  int timed;
  int rejected;
};

// Enters the winner in `plan`. Gives nothing if the plan has the problem, or `stream` is being captured.
// The product is not empty, its pointers count only for their alignment, and its device is current.
std::optional<Tuning> tune(const Product& product, const Backend& backend, const Hardware& hardware, void* stream,
                           double budget_seconds, Plan& plan);

}  // namespace gemm8::impl
