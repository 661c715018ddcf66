// A plan as JSON. docs/plans.md gives the format.
#pragma once

#include <string_view>

#include "core/error.hpp"
#include "runtime/plan.hpp"

namespace gemm8::impl {

inline constexpr size_t kMaxPlanBytes = size_t{16} << 20;

// Text that was perhaps a plan once. Other JSON and later formats are plain Errors: they may be whole, and wanted.
class DamagedPlan : public Error {
 public:
  explicit DamagedPlan(const std::string& message) : Error(GEMM8_BAD_PLAN, message) {}
};

// `source` names the text in messages.
PlanEntries parse_plan(std::string_view text, const std::string& source);

std::string print_plan(const PlanEntries& entries);

}  // namespace gemm8::impl
