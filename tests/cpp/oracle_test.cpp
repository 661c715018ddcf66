// The other tests are worth only as much as their checker notices.
#include "support/oracle.hpp"

#include <gtest/gtest.h>

namespace gemm8::test {
namespace {

Tensor filled(gemm8_type type, int64_t rows, int64_t cols, double value, Layout layout = Layout::kDense) {
  return Tensor(type, rows, cols, layout).fill([&](int64_t /*row*/, int64_t /*col*/) { return value; });
}

TEST(Oracle, NoticesOneWrongOrUnwrittenElementInAnyLayout) {
  const Expected zeros(filled(GEMM8_FLOAT16, 3, 5, 0));
  for (const Layout layout : kResultLayouts) {
    Tensor got = filled(GEMM8_FLOAT16, 3, 5, 0, layout);
    EXPECT_EQ(zeros.mismatches(got), "");
    for (const uint64_t bits : {0x0001, 0x8000, 0xFFFF}) {
      got.set_bits(2, 3, bits);
      EXPECT_NE(zeros.mismatches(got).find("[2, 3]"), std::string::npos);
    }
  }
}

TEST(Oracle, NoticesAWriteBesideTheResult) {
  for (const Layout layout : kResultLayouts) {
    Tensor got = filled(GEMM8_FLOAT32, 3, 5, 0, layout);
    got.set(2, 5, 0);
    EXPECT_EQ(got.stray_bytes(), 4);
  }
  const Workspace workspace({GEMM8_CPU, 0}, 10);
  EXPECT_TRUE(workspace.guards_are_intact());
  static_cast<char*>(workspace.queue().workspace)[10] = 0;
  EXPECT_FALSE(workspace.guards_are_intact());
}

TEST(Oracle, ScalesEachCellOfAProduct) {
  Operands operands{filled(GEMM8_INT8, 1, 130, 2), filled(GEMM8_INT8, 1, 130, -3), Grid(kPerGroup, 1, 130),
                    Grid(kPerTensor, 1, 130), filled(GEMM8_FLOAT32, 1, 1, 7)};
  operands.scale_a.values.set(0, 0, 0.5);
  operands.scale_a.values.set(0, 1, 4);
  operands.scale_w.values.set(0, 0, 2);
  const Bounds bounds = expected_product(operands, GEMM8_FLOAT16, 0x1p-20).at(0, 0);
  EXPECT_EQ(bounds.low, -6 * 128 - 6 * 2 * 8 + 7);
  EXPECT_EQ(bounds.high, bounds.low);
}

}  // namespace
}  // namespace gemm8::test
