// Linear layers that start from a residual stream, on every kernel that accepts them.
#include "support/linear_case.hpp"

namespace gemm8::test {
namespace {

GEMM8_ON_EACH_DEVICE(FusedLinear);

// What does not pick a kernel changes from case to case.
void check_schemes(DeviceTest& test, const LinearCase& plain) {
  for (LinearCase layer : in_each_linear_scheme(plain)) {
    Random random(layer.seed =
                      Random(layer.m, layer.k, 4 * layer.type + layer.cell_x.cols + layer.cell_x.rows).bits() % 1000);
    layer.x = layer.out = random.pick({GEMM8_BFLOAT16, GEMM8_FLOAT16});
    layer.bias = random.pick({GEMM8_ABSENT, GEMM8_ABSENT, GEMM8_BFLOAT16, GEMM8_FLOAT32});
    layer.options |= random.one_in(2) ? GEMM8_CONSTANT_WEIGHT : 0;
    LinearRun(test, layer).check_all_and_unfused();
  }
}

TEST_P(FusedLinear, EveryStartAtFewAndManyTokens) {
  for (const int64_t m : {1, 5, 70}) {
    check_schemes(*this, {.m = m, .n = 136, .k = 1040});
    for (const Start start : kNormStarts) check_schemes(*this, {.m = m, .n = 136, .k = 1040, .norm = {start}});
    check_schemes(*this, {.m = m + 1, .n = 136, .k = 1040, .norm = {Start::kResidual, 1}});
  }
}

// A single launch shares its threads among the tokens, and each holds one or more fragments of a row.
TEST_P(FusedLinear, FromShortRowsToLongOnes) {
  for (const auto& [m, k] : {std::pair{1, 16384},
                             {2, 14336},
                             {3, 8208},
                             {4, 4096},
                             {8, 4096},
                             {9, 2048},
                             {16, 1024},
                             {17, 512},
                             {32, 256},
                             {33, 16},
                             {300, 400}}) {
    check_schemes(*this, {.m = m, .n = 72, .k = k, .norm = {Start::kResidual, m % 3 == 0 ? 1.0 : 0.0}});
  }
}

// Every CTA reads the residual, and only one may write each part of the sum.
TEST_P(FusedLinear, ManyTilesOfChannels) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU has CTAs";
  for (const Start start : {Start::kResidual, Start::kInPlace}) {
    check_schemes(*this, {.m = 2, .n = 8600, .k = 272, .norm = {start}});
  }
  check_schemes(*this, {.m = 1, .n = 28672, .k = 128, .norm = {Start::kResidual}, .options = GEMM8_FAST_ACCUM});
}

TEST_P(FusedLinear, AnySidesTypesAndLayouts) {
  int round = 0;
  for (const Layout layout : kResultLayouts) {
    for (const int64_t k : {131, 272}) {
      LinearCase layer = in_each_linear_scheme({.m = 3, .n = 67, .k = k})[++round % 5];
      layer.norm = {kNormStarts[round % 3], round % 4 == 0 ? 1.0 : 0.0, layout};
      layer.layout = round % 4 < 2 ? layout : Layout::kDense;
      layer.x = kFloatTypes[round / 3 % 3], layer.out = kFloatTypes[round % 3];
      LinearRun(*this, layer).check_all_and_unfused();
    }
  }
  for (const Cell cell : kCells) {
    LinearRun(*this, {.m = 4, .n = 64, .k = 384, .norm = {Start::kResidual}, .cell_x = cell, .static_scales = true})
        .check_all_and_unfused();
  }
}

TEST_P(FusedLinear, TheSumIsWrittenWithoutChannels) {
  for (const Start start : kNormStarts) {
    LinearRun(*this, {.m = 3, .n = 0, .k = 200, .norm = {start}}).check({});
    LinearRun(*this, {.m = 0, .n = 8, .k = 200, .norm = {start}}).check({});
    LinearRun(*this, {.m = 3, .n = 8, .k = 0, .norm = {start}, .bias = GEMM8_FLOAT32}).check({});
  }
}

TEST_P(FusedLinear, InAGraph) {
  for (const int64_t m : {2, 40}) {
    for (const LinearCase& layer : in_each_linear_scheme(
             {.m = m, .n = 264, .k = 1024, .norm = {Start::kResidual}, .options = GEMM8_CONSTANT_WEIGHT})) {
      LinearRun run(*this, layer);
      const std::vector<std::string> kernels = run.kernels();
      for (const std::string& kernel : kernels) {
        if (kernel == kernels[0] || is_one_launch(kernel)) run.check_replays(kernel);
      }
    }
  }
}

TEST_P(FusedLinear, OneTokenTakesOneLaunchOnHopper) {
  if (!on_hopper()) GTEST_SKIP() << "only Hopper has such kernels";
  for (const Start start : {Start::kPlain, Start::kResidual}) {
    for (const LinearCase& layer : in_each_linear_scheme({.m = 1, .n = 1024, .k = 1024, .norm = {start}})) {
      LinearRun run(*this, layer);
      EXPECT_PRED1(is_one_launch, candidates(run.args)[0].name) << layer.cell_x.name << describe(layer.norm);
      run.check({});
    }
  }
}

}  // namespace
}  // namespace gemm8::test
