// Every row of the kernel table against the oracle.
#include <algorithm>
#include <optional>

#include "support/product_case.hpp"
#include "support/random.hpp"

namespace gemm8::test {
namespace {

struct Shape {
  int64_t m;
  int64_t n;
  int64_t k;
};

// What sends a call to different kernels or inner loops.
const ProductCase kArithmetics[] = {
    {.type = GEMM8_FLOAT8_E4M3},
    {.type = GEMM8_FLOAT8_E4M3, .options = GEMM8_FAST_ACCUM},
    {.type = GEMM8_INT8},
    {.type = GEMM8_FLOAT8_E4M3, .cell_a = kPerGroup, .cell_w = kPerBlock},
    {.type = GEMM8_INT8, .cell_a = kPerGroup, .cell_w = kPerBlock},
};

ProductCase with_shape(ProductCase problem, Shape shape) {
  problem.m = shape.m, problem.n = shape.n, problem.k = shape.k;
  return problem;
}

// Calls `visit` with each arithmetic on each shape. The bias, the result's type and the promise take turns.
void for_each_case(const std::vector<Shape>& shapes, const std::function<void(ProductCase)>& visit) {
  uint64_t seed = 0;
  for (const Shape shape : shapes) {
    for (const ProductCase& arithmetic : kArithmetics) {
      ProductCase problem = with_shape(arithmetic, shape);
      Random random(problem.seed = ++seed);
      problem.out = random.pick(kFloatTypes);
      problem.bias = random.one_in(3) ? GEMM8_ABSENT : random.pick(kFloatTypes);
      problem.options |= random.one_in(2) ? GEMM8_CONSTANT_WEIGHT : 0;
      visit(problem);
    }
  }
}

void check_shapes(DeviceTest& test, const std::vector<Shape>& shapes) {
  for_each_case(shapes, [&](const ProductCase& problem) { ProductRun(test, problem).check_all(); });
}

GEMM8_ON_EACH_DEVICE(Product);

TEST_P(Product, WholeTiles) { check_shapes(*this, {{8, 128, 128}, {64, 256, 512}, {256, 256, 256}}); }

TEST_P(Product, FewTokens) {
  check_shapes(*this, {{1, 1, 16},
                       {1, 520, 1040},
                       {2, 63, 144},
                       {3, 129, 400},
                       {7, 200, 2064},
                       {9, 65, 272},
                       {16, 257, 1168},
                       {17, 72, 48},
                       {31, 136, 656},
                       {33, 264, 1296},
                       {63, 8, 2176}});
}

TEST_P(Product, ManyTokens) {
  check_shapes(*this,
               {{65, 127, 112}, {127, 264, 400}, {129, 1, 144}, {193, 391, 272}, {300, 136, 1168}, {513, 24, 32}});
}

TEST_P(Product, OddDepths) {
  check_shapes(*this, {{1, 1, 1}, {5, 33, 3}, {4, 70, 127}, {2, 19, 1031}, {20, 130, 129}, {140, 67, 250}});
  for_each_case({{5, 72, 7}, {12, 130, 1031}, {140, 72, 250}}, [&](ProductCase problem) {
    problem.layout_a = problem.layout_w = Layout::kPadded;  // aligned rows, with NaN codes just past their ends
    ProductRun(*this, problem).check_all();
  });
}

TEST_P(Product, Empty) { check_shapes(*this, {{0, 16, 32}, {16, 0, 32}, {0, 0, 0}, {3, 40, 0}, {130, 136, 0}}); }

// Pipelines wrap several times even in an eighth of K.
TEST_P(Product, Deep) {
  check_shapes(*this, {{3, 136, 16400}, {24, 72, 12432}, {2, 136, 9001}});
  if (on_gpu()) check_shapes(*this, {{60, 200, 16400}, {200, 264, 12432}});
}

// More tiles than a GPU has multiprocessors, or than the CPU packs at once.
TEST_P(Product, Large) {
  const std::vector<Shape> for_gpus{
      {5, 36040, 400}, {50, 18000, 272}, {1800, 2568, 144}, {260, 4616, 784}, {700, 4704, 391}};
  const std::vector<Shape> for_cpus{{2, 4200, 144}, {600, 30, 144}, {40, 3100, 16}, {50, 30, 8300}};
  for_each_case(on_gpu() ? for_gpus : for_cpus, [&](ProductCase problem) {
    if (problem.out == GEMM8_FLOAT32 && problem.m > 1000) problem.out = GEMM8_BFLOAT16;  // half as much to fetch
    ProductRun(*this, problem).check_all();
  });
  if (!on_gpu()) ProductRun(*this, {.m = 70, .n = 3, .k = 100000}).check_all();
}

// Hopper's blocks share the copying of such results among their warps, in a way that depends on K.
TEST_P(Product, LargeUnalignedResults) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU has no such paths";
  for (const Shape shape : {Shape{270, 11801, 144}, Shape{137, 8517, 1552}}) {
    ProductRun(*this, with_shape({.bias = GEMM8_BFLOAT16, .options = GEMM8_FAST_ACCUM}, shape)).check_all();
  }
}

TEST_P(Product, ManyUnalignedRows) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU has no such paths";
  const Layout layouts[] = {Layout::kDense,      Layout::kOddStride, Layout::kOffByOne,
                            Layout::kOffByEight, Layout::kPadded,    Layout::kDense};
  for_each_case({{512, 577, 144}, {513, 3, 16}, {700, 574, 1552}, {777, 764, 141}, {1021, 391, 272}, {1160, 5123, 144}},
                [&](ProductCase problem) {
                  problem.out = problem.seed % 4 == 0 ? GEMM8_FLOAT16 : GEMM8_BFLOAT16;
                  problem.layout_out = layouts[problem.seed % std::size(layouts)];
                  ProductRun(*this, problem).check_all();
                });
}

TEST_P(Product, OffsetsPastTwoToThe31) {
  for_each_case({{3, 8, 272}}, [&](ProductCase problem) {
    problem.out = GEMM8_FLOAT16;
    problem.layout_a = problem.layout_w = problem.layout_out = Layout::kFarApart;
    ProductRun(*this, problem).check_all();
  });
}

TEST_P(Product, EveryPairOfGranularities) {
  for (const Shape shape : {Shape{6, 264, 528}, Shape{150, 136, 272}}) {
    for (const gemm8_type type : kCodeTypes) {
      for (const Cell cell_a : kCells) {
        for (const Cell cell_w : kCells) {
          const ProductCase problem{.type = type, .cell_a = cell_a, .cell_w = cell_w, .bias = GEMM8_FLOAT16};
          ProductRun(*this, with_shape(problem, shape)).check_all();
        }
      }
    }
  }
}

TEST_P(Product, EveryBiasAndResultType) {
  for (const Shape shape : {Shape{6, 136, 144}, Shape{70, 75, 144}}) {
    for (const gemm8_type type : kCodeTypes) {
      for (const gemm8_type out : kFloatTypes) {
        for (const gemm8_type bias : {GEMM8_ABSENT, GEMM8_BFLOAT16, GEMM8_FLOAT16, GEMM8_FLOAT32}) {
          ProductRun(*this, with_shape({.type = type, .out = out, .bias = bias}, shape)).check_all();
        }
      }
    }
  }
}

TEST_P(Product, EveryLayout) {
  std::vector<Layout> layouts(std::begin(kResultLayouts) + 1, std::end(kResultLayouts));
  layouts.push_back(Layout::kOneRow);
  for_each_case({{5, 136, 272}, {70, 136, 144}}, [&](ProductCase plain) {
    if ((plain.options & GEMM8_FAST_ACCUM) != 0) return;
    plain.bias = plain.out;
    for (const Layout layout : layouts) {
      std::vector<ProductCase> problems(3, plain);
      problems[0].layout_a = problems[0].layout_scale_w = layout;
      problems[1].layout_w = problems[1].layout_bias = layout;
      problems[2].layout_scale_a = layout;
      problems[2].layout_out = layout == Layout::kOneRow ? Layout::kDense : layout;
      for (const ProductCase& problem : problems) ProductRun(*this, problem).check_all();
    }
  });
}

TEST_P(Product, EveryKindOfFp8Code) {
  for_each_case({{7, 300, 1}, {300, 300, 1}, {1, 136, 1040}, {7, 136, 1040}, {130, 136, 400}},
                [&](ProductCase problem) {
                  if (problem.type != GEMM8_FLOAT8_E4M3) return;
                  problem.layout_a = problem.layout_w = Layout::kPadded;
                  for (const Codes codes : {Codes::kOrdinary, Codes::kAny, Codes::kWithNan}) {
                    problem.codes = codes;
                    ProductRun(*this, problem).check_all();
                  }
                });
}

// An int32 is all but full, and Hopper's short FP8 accumulator would have stopped growing.
TEST_P(Product, LongestSums) {
  for (const int64_t m : {2, 20}) {
    ProductCase problem{.m = m, .n = 8, .k = 131071, .out = GEMM8_FLOAT32, .codes = Codes::kConstant};
    problem.layout_a = problem.layout_w = Layout::kPadded;
    for (const gemm8_type type : kCodeTypes) {
      problem.type = type;
      ProductRun(*this, problem).check_all();
    }
  }
}

TEST_P(Product, BatchInvariantBitsDependOnTheRowAlone) {
  std::vector<Shape> shapes{{on_gpu() ? 300 : 140, 136, 2064}, {140, 40, 203}};
  if (on_gpu()) shapes.push_back({520, 395, 656});
  for_each_case(shapes, [&](ProductCase problem) {
    if ((problem.options & GEMM8_FAST_ACCUM) != 0) problem.x = GEMM8_BFLOAT16;
    problem.options = GEMM8_BATCH_INVARIANT;
    problem.codes = Codes::kOrdinary;
    problem.out = problem.m > 512 ? GEMM8_FLOAT16 : GEMM8_FLOAT32;  // the two take different ways out
    std::optional<Tensor> whole;
    for (const auto& [first_row, m] :
         {std::pair<int64_t, int64_t>{0, problem.m}, {77, 1}, {3, 7}, {101, 30}, {60, 65}}) {
      problem.first_row = first_row, problem.m = m;
      problem.layout_a = problem.layout_w = m == 7 ? Layout::kOffByOne : Layout::kDense;
      ProductRun run(*this, problem);
      for (const std::string& kernel : run.kernels()) {
        run.check(kernel);
        if (!whole) whole = run.result();
        check(kernel, describe(problem), [&] { return differences(run.result(), *whole, problem.first_row); });
      }
    }
  });
}

TEST_P(Product, BitsRepeatWhateverTheThreads) {
  for_each_case({{4, 264, 2064}, {150, 136, 1040}}, [&](ProductCase problem) {
    problem.codes = Codes::kOrdinary;
    problem.out = GEMM8_FLOAT32;
    ProductRun run(*this, problem);
    for (const std::string& kernel : run.kernels()) {
      gemm8_set_threads(1);
      run.check(kernel);
      const Tensor first = run.result();
      gemm8_set_threads(on_gpu() ? 0 : 5);
      run.check(kernel);
      check(kernel, describe(problem), [&] { return differences(run.result(), first); });
    }
  });
  gemm8_set_threads(0);
}

GEMM8_ON_EACH_DEVICE(Linear);

TEST_P(Linear, EveryWayToQuantize) {
  uint64_t seed = 0;
  for (const Shape shape : {Shape{1, 136, 1040}, Shape{13, 72, 403}, Shape{140, 72, 272}, Shape{3, 8, 0}}) {
    for (const gemm8_type type : kCodeTypes) {
      for (const Cell cell : kCells) {
        for (const bool static_scales : {false, true}) {
          ProductCase problem = with_shape({.type = type, .cell_a = cell, .static_scales = static_scales}, shape);
          Random random(problem.seed = ++seed);
          problem.cell_w = cell.block_scaled() ? kPerBlock : kPerRow;
          problem.x = random.pick(kFloatTypes);
          problem.out = problem.bias = random.pick(kFloatTypes);
          problem.options = random.one_in(2) ? GEMM8_CONSTANT_WEIGHT : 0;
          if (!static_scales && random.one_in(3)) problem.limits = {2.5F, 0.005F};
          ProductRun(*this, problem).check_all();
        }
      }
    }
  }
}

TEST_P(Linear, EqualsQuantizeThenProduct) {
  // Hopper's single launch gives a token from 16 to 256 threads, which hold one or more fragments each.
  std::vector<Shape> shapes{{4, 136, 1040}, {140, 72, 400}};
  if (on_gpu())
    shapes.insert(shapes.end(), {{1, 200, 16384}, {2, 8400, 4112}, {7, 4200, 2048}, {150, 2048, 512}, {31, 8000, 208}});
  int one_launch = 0;
  for_each_case(shapes, [&](ProductCase problem) {
    problem.x = problem.seed % 2 == 0 ? GEMM8_BFLOAT16 : GEMM8_FLOAT16;
    problem.codes = Codes::kOrdinary;
    ProductRun fused(*this, problem);
    ProductRun apart(*this, problem);
    apart.use_codes();
    for (const std::string& kernel : fused.kernels()) {
      const std::string gemm = gemm_within(kernel);
      fused.check(kernel);
      if (std::ranges::count(apart.kernels(), gemm) == 0) continue;
      one_launch += is_one_launch(kernel) ? 1 : 0;
      apart.check(gemm);
      check(kernel, describe(problem), [&] { return differences(fused.result(), apart.result()); });
    }
  });
  EXPECT_TRUE(one_launch > 0 || !on_hopper() || !is_selected(".quantizing"));
}

}  // namespace
}  // namespace gemm8::test
