// One call of gemm8_linear that may start from a residual stream, with its expected result.
#pragma once

#include "support/stacks.hpp"

namespace gemm8::test {

struct LinearCase {
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  NormCase norm;
  gemm8_type type = GEMM8_FLOAT8_E4M3;
  Cell cell_x = kPerRow;
  Cell cell_w = kPerRow;
  bool static_scales = false;
  gemm8_type x = GEMM8_BFLOAT16;
  gemm8_type out = GEMM8_BFLOAT16;
  gemm8_type bias = GEMM8_ABSENT;
  uint64_t options = 0;
  Layout layout = Layout::kDense;  // of x and the result
  uint64_t seed = 0;
};

// The schemes that checkpoints come in: FP8 by row, by group and static, and INT8 by row and static.
std::vector<LinearCase> in_each_linear_scheme(const LinearCase& layer);

class LinearRun : public StackRun<gemm8_product_args> {
 public:
  LinearRun(DeviceTest& test, const LinearCase& layer);

  // Checks each kernel against the oracle, and against gemm8_quantize and gemm8_scaled_mm on its GEMM.
  void check_all_and_unfused();

 private:
  std::string mismatches() const override { return expected_.mismatches(out_); }

  LinearCase layer_;
  Tensor x_;
  Weights w_;
  Operands operands_;
  Expected expected_;
};

}  // namespace gemm8::test
