#pragma once

#include <memory>

#include "gemm8/gemm8.h"

namespace gemm8::python {

// Shared, because a call runs without the GIL while another thread may drop the plan.
struct ActivePlan {
  std::shared_ptr<gemm8_plan> plan;
  bool tuning = false;
};

ActivePlan active_plan();

}  // namespace gemm8::python
