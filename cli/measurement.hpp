// Checking and timing one call, whatever its operator.
#pragma once

#include "device.hpp"
#include "problem.hpp"
#include "reference.hpp"

namespace gemm8::cli {

struct Measurement {
  std::string kernel;
  Verdict verdict;
  int64_t calls;
  double us;
  double bytes;  // of the operands that a call reads, and of its result
};

// With a `dump` folder, the operands and the result are written there.
Measurement measure(const Problem& problem, const Device& device, int64_t iterations, const std::string& dump);

}  // namespace gemm8::cli
