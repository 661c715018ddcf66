// Checks a product's result against sums in double precision.
#pragma once

#include "operands.hpp"

namespace gemm8::cli {

struct Verdict {
  bool exact;        // whether equality was demanded, or the contract's bound
  int64_t compared;  // outputs. Those beyond the sample were still checked for being finite
  int64_t mismatches;
  std::string first_mismatch;
};

// `args` gives the scales' cells and the options.
Verdict verify(const Operands& operands, const gemm8_product_args& args);

}  // namespace gemm8::cli
