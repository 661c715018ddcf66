// One grouped or batched product, with its data and its expected result, for any number of kernels to run.
#pragma once

#include "support/stacks.hpp"

namespace gemm8::test {

struct GroupedCase {
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  std::vector<int32_t> ends;  // may hold anything; then only the bounds of `out` are checked
  int64_t batch = 0;          // if not zero, the product is batched
  gemm8_type type = GEMM8_FLOAT8_E4M3;
  Cell cell_a = kPerRow;
  Cell cell_w = kPerRow;
  gemm8_type out = GEMM8_BFLOAT16;
  gemm8_type bias = GEMM8_ABSENT;
  uint64_t options = 0;
  bool whole = true;  // values of few bits, so that one lost term shows

  WeightLayout layout_a;
  WeightLayout layout_w;
  Layout layout_out = Layout::kDense;
  Layout layout_ends = Layout::kDense;

  uint64_t seed = 0;
};

// The product with MXFP4 weights, and activations by group.
GroupedCase with_mxfp4(GroupedCase problem);

class GroupedRun : public StackRun<gemm8_grouped_args> {
 public:
  GroupedRun(DeviceTest& test, const GroupedCase& problem);

 private:
  void expect_group(const GroupedCase& problem, int64_t group, int64_t first, int64_t end);
  std::string mismatches() const override { return expected_.mismatches(out_); }

  Weights a_;
  Weights w_;
  Tensor ends_;
  Expected expected_;
};

}  // namespace gemm8::test
