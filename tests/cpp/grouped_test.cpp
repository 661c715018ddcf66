// Grouped and batched products, on every kernel that accepts them.
#include "support/grouped_case.hpp"

namespace gemm8::test {
namespace {

GEMM8_ON_EACH_DEVICE(Grouped);

void check_schemes(DeviceTest& test, GroupedCase problem) {
  for (const gemm8_type type : kCodeTypes) {
    for (const auto& [cell_a, cell_w] : {std::pair{kPerRow, kPerRow}, {kPerGroup, kPerBlock}}) {
      problem.type = type, problem.cell_a = cell_a, problem.cell_w = cell_w;
      GroupedRun(test, problem).check_all();
    }
  }
}

TEST_P(Grouped, GroupsOfAnySize) {
  check_schemes(*this, {.m = 610, .n = 136, .k = 272, .ends = {0, 1, 130, 130, 187, 600}, .bias = GEMM8_FLOAT32});
  check_schemes(*this, {.m = 9, .n = 200, .k = 256, .ends = {2, 2, 3, 9}, .out = GEMM8_FLOAT16});
  check_schemes(*this, {.m = 70, .n = 67, .k = 141, .ends = {33, 70}, .out = GEMM8_FLOAT32});
}

TEST_P(Grouped, EveryPairOfCells) {
  for (const Cell cell_a : kCells) {
    for (const Cell cell_w : kCells) {
      GroupedCase problem{.m = 300, .n = 136, .k = 144, .ends = {100, 290}, .cell_a = cell_a, .cell_w = cell_w};
      GroupedRun(*this, problem).check_all();
      problem.m = 130, problem.batch = 2;
      GroupedRun(*this, problem).check_all();
    }
  }
}

TEST_P(Grouped, ManyGroups) {
  for (const int groups : {33, 300, 5000}) {
    GroupedCase problem{.m = 500, .n = 16, .k = 16};
    for (int group = 1; group <= groups; ++group) problem.ends.push_back(group * 497 / groups);
    GroupedRun(*this, problem).check_all();
  }
  GroupedRun(*this, {.m = 1, .n = 2, .k = 3, .batch = 70000}).check_all();
}

TEST_P(Grouped, ProductsOfRealSize) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU's blocks take several tiles";
  check_schemes(*this, {.m = 3000, .n = 1536, .k = 256, .ends = {700, 701, 1900, 2999}, .options = GEMM8_FAST_ACCUM});
  check_schemes(*this, {.m = 260, .n = 768, .k = 384, .batch = 8, .options = GEMM8_CONSTANT_WEIGHT});
}

// Only in many waves do Hopper's blocks take their tiles from a counter.
TEST_P(Grouped, ManyWaves) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU's blocks take several tiles";
  for (const int64_t k : {128, 1152}) {
    GroupedCase problem{.m = 3000, .n = 8, .k = k, .options = GEMM8_FAST_ACCUM};
    for (int group = 1; group <= 1200; ++group) problem.ends.push_back(group + group / 200 * 300);
    check_schemes(*this, problem);
  }
}

TEST_P(Grouped, OffsetsMayHoldAnything) {
  for (const std::vector<int32_t>& ends : std::vector<std::vector<int32_t>>{{100, 20, 140, 3},
                                                                            {50, 151, 9999, 200},
                                                                            {-5, INT32_MIN, INT32_MAX, 7},
                                                                            {150, 0, 150, 0},
                                                                            {-1, -1, -1, -1}}) {
    check_schemes(*this, {.m = 150, .n = 128, .k = 128, .ends = ends});
  }
}

TEST_P(Grouped, Batches) {
  check_schemes(*this, {.m = 48, .n = 256, .k = 128, .batch = 5, .bias = GEMM8_BFLOAT16});
  check_schemes(*this, {.m = 1, .n = 72, .k = 400, .batch = 9});
  check_schemes(*this, {.m = 131, .n = 33, .k = 21, .batch = 2});
  const WeightLayout one_scale{.scales = Layout::kOneRow};
  GroupedRun(*this, {.m = 20,
                     .n = 64,
                     .k = 64,
                     .batch = 3,
                     .cell_a = kPerTensor,
                     .cell_w = kPerTensor,
                     .layout_a = one_scale,
                     .layout_w = one_scale})
      .check_all();
}

TEST_P(Grouped, NothingToMultiply) {
  GroupedRun(*this, {.m = 0, .n = 8, .k = 16, .ends = {0, 0}}).check({});
  GroupedRun(*this, {.m = 5, .n = 0, .k = 16, .ends = {2, 5}}).check({});
  GroupedRun(*this, {.m = 5, .n = 8, .k = 16}).check({});
  check_schemes(*this, {.m = 5, .n = 8, .k = 0, .ends = {2, 5}, .bias = GEMM8_FLOAT32});
}

// The operands do not depend on the ends, so the first group's rows are the same product at any size of the group.
void expect_invariant_rows(DeviceTest& test, GroupedCase problem) {
  problem.m = 300, problem.ends = {290, 300};
  problem.out = GEMM8_FLOAT32, problem.options = GEMM8_BATCH_INVARIANT, problem.whole = false;
  GroupedRun most(test, problem);
  most.check({});
  for (const int32_t rows : {1, 40}) {
    problem.ends[0] = rows;
    GroupedRun run(test, problem);
    for (const std::string& kernel : run.kernels()) {
      run.check(kernel, false);
      int64_t different = 0;
      for (int64_t index = 0; index < rows * problem.n; ++index) {
        const auto [row, col] = std::div(index, problem.n);
        different += run.result().bits(row, col) != most.result().bits(row, col) ? 1 : 0;
      }
      EXPECT_EQ(different, 0) << kernel << ", " << rows << " rows, " << problem.cell_w.name << " scales";
    }
  }
}

TEST_P(Grouped, BatchInvariantRowsKeepTheirBits) {
  expect_invariant_rows(*this, {.n = 128, .k = 640});
  expect_invariant_rows(*this, {.n = 128, .k = 640, .cell_a = kPerGroup, .cell_w = kPerBlock});
}

TEST_P(Grouped, BatchInvariantMxfp4RowsKeepTheirBits) {
  for (const int64_t n : {128, 67}) expect_invariant_rows(*this, with_mxfp4({.n = n, .k = 672}));
}

}  // namespace
}  // namespace gemm8::test
