// A misaligned weight that is larger than a panel is copied and multiplied a part at a time.
#include "support/product_case.hpp"

namespace gemm8::test {
namespace {

using Panels = DeviceTest;
INSTANTIATE_TEST_SUITE_P(, Panels, ::testing::Values(GEMM8_CUDA), [](const auto&) { return "cuda"; });

TEST_P(Panels, EachFindsItsOwnScalesBiasAndResults) {
  ProductCase problem{.m = 3, .n = 7001, .k = 4099, .type = GEMM8_INT8, .bias = GEMM8_FLOAT16};
  problem.options = GEMM8_CONSTANT_WEIGHT;  // which must not hold for the copy
  ProductRun run(*this, problem);
  run.check({});
  run.check("sm80.decode.64x16");

  problem.type = GEMM8_FLOAT8_E4M3;
  problem.cell_a = kPerGroup;
  problem.cell_w = kPerBlock;
  problem.layout_w = problem.layout_out = Layout::kTransposed;
  ProductRun(*this, problem).check({});
}

}  // namespace
}  // namespace gemm8::test
