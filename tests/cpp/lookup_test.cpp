#include "support/elementwise_case.hpp"

namespace gemm8::test {
namespace {

// Calls `visit` with each kind of table and each type of result.
void for_each_kind(LookupCase problem, const std::function<void(LookupCase)>& visit) {
  for (const gemm8_type out : kFloatTypes) {
    problem.out = out;
    for (const gemm8_type table : kCodeTypes) {
      for (const Cell cell : kCells) {
        problem.table = table, problem.cell = cell, ++problem.seed;
        visit(problem);
      }
    }
    if (problem.ids == GEMM8_ABSENT) continue;
    for (const gemm8_type table : kFloatTypes) {
      problem.table = table, ++problem.seed;
      visit(problem);
    }
  }
}

void check_each_kind(DeviceTest& test, const LookupCase& base) {
  for_each_kind(base, [&](const LookupCase& problem) { check_lookup(test, problem); });
}

void check_each_layout(DeviceTest& test, const LookupCase& base) {
  for_each_kind(base, [&](const LookupCase& plain) {
    for (const Layout layout : kResultLayouts) {
      std::vector<LookupCase> problems(2, plain);
      problems[0].layout_table = layout == Layout::kDense ? Layout::kOneRow : layout;
      problems[1].layout_out = problems[1].layout_others = layout;
      for (const LookupCase& problem : problems) check_lookup(test, problem);
    }
  });
}

GEMM8_ON_EACH_DEVICE(Dequantize);

TEST_P(Dequantize, EveryWidth) {
  for (const int64_t cols : {0, 1, 16, 131, 272, 4112, 9001}) {
    check_each_kind(*this, {.rows = cols < 300 ? 131 : 2, .cols = cols});
  }
  check_each_kind(*this, {.rows = 0, .cols = 16});
}

TEST_P(Dequantize, ManyRows) { check_lookup(*this, {.rows = 70000, .cols = 16, .cell = kPerBlock}); }

TEST_P(Dequantize, EveryLayout) { check_each_layout(*this, {.rows = 5, .cols = 272}); }

GEMM8_ON_EACH_DEVICE(Embedding);

TEST_P(Embedding, EveryWidth) {
  for (const int64_t cols : {0, 1, 16, 131, 272, 4112, 9001}) {
    const gemm8_type ids = cols % 2 == 0 ? GEMM8_INT64 : GEMM8_INT32;
    check_each_kind(*this, {.rows = cols < 300 ? 140 : 3, .cols = cols, .ids = ids, .tokens = cols < 300 ? 40 : 4});
  }
}

TEST_P(Embedding, AnyNumberOfIds) {
  for (const gemm8_type table : {GEMM8_INT8, GEMM8_BFLOAT16}) {
    for (const int64_t tokens : {0, 1, 10, 70000}) {
      check_lookup(*this, {.rows = 300, .cols = 16, .table = table, .ids = GEMM8_INT32, .tokens = tokens});
    }
  }
}

TEST_P(Embedding, IdsOutsideAShardGiveZeros) {
  check_each_kind(*this, {.rows = 130, .cols = 48, .ids = GEMM8_INT32, .tokens = 100, .first_id = 1000});
  check_each_kind(*this, {.rows = 5, .cols = 48, .ids = GEMM8_INT64, .tokens = 100, .first_id = int64_t{1} << 40});
  check_each_kind(*this, {.rows = 0, .cols = 48, .ids = GEMM8_INT64, .tokens = 9, .first_id = 5});
}

TEST_P(Embedding, OffsetsPastTwoToThe31) {
  for (const gemm8_type table : {GEMM8_INT8, GEMM8_BFLOAT16}) {
    check_lookup(*this, {.rows = 2,
                         .cols = 272,
                         .table = table,
                         .ids = GEMM8_INT32,
                         .tokens = 12,
                         .layout_table = Layout::kFarApart,
                         .layout_out = Layout::kFarApart});
  }
}

TEST_P(Embedding, EveryLayout) { check_each_layout(*this, {.rows = 5, .cols = 272, .ids = GEMM8_INT64, .tokens = 7}); }

}  // namespace
}  // namespace gemm8::test
