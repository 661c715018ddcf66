// The queries and the tuning that are the same for every operator with a table of kernels. `Call` is its checked
// arguments, made for a query.
#pragma once

#include <algorithm>

#include "api/boundary.hpp"
#include "runtime/selection.hpp"
#include "runtime/tuner.hpp"

namespace gemm8::impl {

template <class Call>
void visit_candidates(const Call& call, gemm8_candidate_visitor visit, void* user) {
  non_null("visit", visit);
  const auto choice = call.choose();
  auto ranked = rank(call.problem(), call.table(), call.device().hardware);
  std::ranges::stable_partition(ranked, [&](const auto& row) { return row.kernel == choice.kernel; });
  for (const auto& row : ranked) {
    const gemm8_candidate candidate{row.kernel->name().c_str(), row.declined, row.estimate,
                                    row.declined != nullptr ? 0 : call.workspace_bytes(row.workspace_bytes),
                                    row.kernel == choice.kernel ? choice.origin : GEMM8_NOT_CHOSEN};
    visit(&candidate, user);
  }
}

template <class Call, class Args>
void tune_call(const Call& call, const Args& args, gemm8_plan* plan, gemm8_tuning* tuning) {
  non_null("plan", plan);
  gemm8_tuning report = tuning != nullptr ? size_checked("tuning", tuning) : gemm8_tuning{};
  const double budget = report.budget_seconds;
  if (!(budget >= 0)) fail(GEMM8_BAD_VALUE, "budget_seconds is ", budget, ": expected a positive number");
  report = {report.size, budget, nullptr, 0, nullptr, 0, 0, 0};

  const Device& device = call.device();
  if (args.kernel != nullptr) {
    call.choose();  // there is nothing to tune, but a bad name is still refused
  } else if (!call.is_empty()) {
    if (const auto found = tune(call.problem(), device.backend, device.hardware, args.queue.stream,
                                budget > 0 ? budget : kDefaultBudgetSeconds, *plan)) {
      report = {report.size,
                budget,
                found->kernel->name().c_str(),
                found->kernel_us,
                found->default_kernel->name().c_str(),
                found->default_us,
                found->timed,
                found->rejected};
    }
  }
  if (tuning != nullptr) std::memcpy(tuning, &report, std::min(report.size, sizeof report));
}

}  // namespace gemm8::impl
