// Checks a call's result against sums in double precision.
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
Verdict verify(const Operands& operands, const gemm8_grouped_args& args);
Verdict verify(const LayerOperands& layer, const gemm8_expert_args& args);

// `count` of the indices below `size`: both ends, and one at random from each stretch between.
std::vector<int64_t> spread(int64_t size, double count);

float scale_at(const Array& values, const gemm8_scales& grid, int64_t row, int64_t col);

}  // namespace gemm8::cli
