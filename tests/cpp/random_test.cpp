// Seeded random problems. A failure's seed, as GEMM8_TEST_SEED, makes it the first.
#include "support/random.hpp"

#include "support/elementwise_case.hpp"
#include "support/product_case.hpp"

namespace gemm8::test {
namespace {

constexpr int kKernelsPerProblem = 3;

Layout result_layout(Random& random) { return random.one_in(4) ? random.pick(kResultLayouts) : Layout::kDense; }
Layout input_layout(Random& random) { return random.one_in(40) ? Layout::kOneRow : result_layout(random); }

// As often a multiple of `step` as not.
int64_t side(Random& random, int64_t longest, int64_t step) {
  if (random.one_in(100)) return 0;
  const int64_t size = random.one_in(2) ? random.size_up_to(longest) : random.between(1, longest / 2);
  return random.one_in(2) ? (size + step - 1) / step * step : size;
}

ProductCase draw_product(Random& random) {
  ProductCase problem;
  problem.m = random.one_in(100) ? 0 : random.size_up_to(400);
  problem.n = side(random, 600, 8);
  problem.k = side(random, problem.m * problem.n < 4000 ? 2500 : 600, 16);
  problem.type = random.pick(kCodeTypes);
  const bool any_cells = random.one_in(2);
  problem.cell_a = any_cells ? random.pick(kCells) : random.pick({kPerTensor, kPerRow, kPerRow});
  problem.cell_w = any_cells ? random.pick(kCells) : random.pick({kPerTensor, kPerRow, kPerRow});
  if (random.one_in(6)) problem.cell_a = kPerGroup, problem.cell_w = kPerBlock;
  problem.out = random.pick(kFloatTypes);
  problem.bias = random.one_in(2) ? GEMM8_ABSENT : random.pick(kFloatTypes);
  problem.options = random.pick<uint64_t>({0, 0, GEMM8_FAST_ACCUM, GEMM8_BATCH_INVARIANT});
  problem.options |= random.one_in(2) ? GEMM8_CONSTANT_WEIGHT : 0;
  problem.codes = random.pick({Codes::kWhole, Codes::kWhole, Codes::kOrdinary, Codes::kAny, Codes::kWithNan});
  if (random.one_in(5)) problem.x = random.pick(kFloatTypes), problem.static_scales = random.one_in(3);
  // Dynamic scales that span rows cannot be batch invariant.
  if (problem.cell_a.rows != 1 && (problem.options & GEMM8_BATCH_INVARIANT) != 0) problem.static_scales = true;
  for (Layout* layout :
       {&problem.layout_a, &problem.layout_w, &problem.layout_scale_a, &problem.layout_scale_w, &problem.layout_bias}) {
    *layout = input_layout(random);
  }
  problem.layout_out = result_layout(random);
  return problem;
}

GEMM8_ON_EACH_DEVICE(RandomProblems);

// The oracle holds INT8 with tensor or row scales to the bit, so there every device and kernel agree.
TEST_P(RandomProblems, Products) {
  for_random_seeds(1, [&](uint64_t seed) {
    Random random(seed);
    ProductCase problem = draw_product(random);
    problem.seed = seed;
    ProductRun run(*this, problem);
    if (is_selected("default")) run.check({});
    for (int turn = 0; turn < std::min<int64_t>(kKernelsPerProblem, std::ssize(run.kernels())); ++turn) {
      run.check(random.pick(run.kernels()));
    }
  });
}

TEST_P(RandomProblems, Quantizers) {
  for_random_seeds(0.25, [&](uint64_t seed) {
    Random random(seed);
    QuantizeCase problem{.rows = random.size_up_to(300), .seed = seed};
    problem.cols = side(random, 80000 / problem.rows, 8);
    problem.x = random.pick(kFloatTypes);
    problem.codes = random.pick(kCodeTypes);
    problem.cell = random.pick(kCells);
    problem.static_scales = random.one_in(3);
    if ((problem.static_scales || problem.cell.rows == 1) && random.one_in(2)) {
      problem.producer = random.pick({GEMM8_PRODUCER_RMS_NORM, GEMM8_PRODUCER_SILU_MUL});
      problem.residual = problem.producer == GEMM8_PRODUCER_RMS_NORM && random.one_in(2);
    } else {
      problem.values = random.pick({Values::kOrdinary, Values::kNotFinite, Values::kAnyFinite});
    }
    if (!problem.static_scales && random.one_in(4)) problem.limits = {2, 0.003F};
    problem.layout_x = input_layout(random);
    for (Layout* layout : {&problem.layout_codes, &problem.layout_scales, &problem.layout_others}) {
      *layout = result_layout(random);
    }
    check_quantize(*this, problem);
  });
}

TEST_P(RandomProblems, Lookups) {
  for_random_seeds(0.25, [&](uint64_t seed) {
    Random random(seed);
    LookupCase problem{.rows = random.size_up_to(300), .cols = side(random, 600, 16), .seed = seed};
    problem.table = random.pick(kCodeTypes);
    problem.cell = random.pick(kCells);
    problem.out = random.pick(kFloatTypes);
    if (!random.one_in(3)) {
      problem.ids = random.pick({GEMM8_INT32, GEMM8_INT64});
      problem.tokens = random.size_up_to(200);
      problem.first_id = random.one_in(2) ? 0 : random.size_up_to(100000);
      if (random.one_in(2)) problem.table = random.pick(kFloatTypes);
    }
    problem.layout_table = input_layout(random);
    problem.layout_others = input_layout(random);
    problem.layout_out = result_layout(random);
    check_lookup(*this, problem);
  });
}

}  // namespace
}  // namespace gemm8::test
