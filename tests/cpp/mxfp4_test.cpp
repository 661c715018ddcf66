// Expert layers and grouped products with MXFP4 weights, on every kernel that accepts them.
#include "support/expert_case.hpp"
#include "support/grouped_case.hpp"

namespace gemm8::test {
namespace {

GEMM8_ON_EACH_DEVICE(Mxfp4);

void check_layer(DeviceTest& test, const ExpertCase& layer) { ExpertRun(test, with_mxfp4(layer)).check_all(); }
void check_groups(DeviceTest& test, const GroupedCase& problem) { GroupedRun(test, with_mxfp4(problem)).check_all(); }

TEST_P(Mxfp4, LayersFromOneTokenToSeveralTilesAnExpert) {
  for (const int64_t tokens : {1, 7, 33, 100, 600}) {
    for (const Ids ids : {Ids::kUniform, Ids::kSkewed}) {
      check_layer(*this, {.tokens = tokens, .experts = 6, .top_k = 2, .hidden = 512, .inner = 256, .ids = ids});
    }
  }
}

TEST_P(Mxfp4, LayersWhoseSidesFillNoTile) {
  for (const auto& [hidden, inner] : {std::pair{32, 32}, {288, 96}, {96, 288}, {320, 352}, {2880, 64}, {64, 2880}}) {
    for (const int64_t tokens : {2, 90}) {
      check_layer(*this, {.tokens = tokens, .experts = 3, .top_k = 2, .hidden = hidden, .inner = inner});
    }
  }
}

TEST_P(Mxfp4, LayersOfRealSize) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU's blocks take several tiles";
  for (const int64_t tokens : {1, 24, 1500}) {
    check_layer(*this, {.tokens = tokens,
                        .experts = 40,
                        .top_k = 6,
                        .hidden = 1024,
                        .inner = 384,
                        .options = GEMM8_CONSTANT_WEIGHT,
                        .ids = Ids::kSkewed});
  }
  for (const int64_t tokens : {3, 300}) {
    check_layer(*this, {.tokens = tokens,
                        .experts = 3,
                        .top_k = 2,
                        .hidden = 2880,
                        .inner = 2880,
                        .bias13 = GEMM8_BFLOAT16,
                        .bias2 = GEMM8_BFLOAT16,
                        .formula = {.gating = GEMM8_GATE_INTERLEAVED, .limit = 7, .alpha = 1.702F, .beta = 1}});
  }
}

TEST_P(Mxfp4, ManyWavesOfShortOrLongTiles) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU's blocks take several tiles";
  for (const int64_t k : {32, 416, 1184}) {
    check_layer(*this, {.tokens = 400, .experts = 1200, .top_k = 8, .hidden = k, .inner = 32});
    GroupedCase problem{.m = 3000, .n = 8, .k = k};
    for (int group = 1; group <= 1200; ++group) problem.ends.push_back(group + group / 200 * 300);
    check_groups(*this, problem);
  }
}

// An ungated layer's 160 hidden channels, and a gated one's up rows, start or end inside a tile.
TEST_P(Mxfp4, EveryActivationWithBiases) {
  for (const Formula& formula : kFormulas) {
    for (const int64_t tokens : {3, 70}) {
      check_layer(*this, {.tokens = tokens,
                          .experts = 3,
                          .top_k = 2,
                          .hidden = 96,
                          .inner = 160,
                          .bias13 = tokens == 3 ? GEMM8_FLOAT32 : GEMM8_BFLOAT16,
                          .bias2 = GEMM8_FLOAT16,
                          .formula = formula});
    }
  }
}

TEST_P(Mxfp4, FewTokensWithManySlotsOrALongRow) {
  for (const auto& [tokens, top_k] : {std::pair{1, 32}, {2, 5}, {4, 1}}) {
    check_layer(*this,
                {.tokens = tokens, .experts = 7, .top_k = top_k, .hidden = 1184, .inner = 160, .ids = Ids::kShard});
  }
  check_layer(*this, {.tokens = 1, .experts = 2, .top_k = 2, .hidden = 8192, .inner = 128});
}

TEST_P(Mxfp4, InputAsCodesOrWithAnyScales) {
  for (const Input input : {Input::kDynamic, Input::kStatic, Input::kCodes}) {
    for (const Cell cell : kCells) {
      if (input == Input::kDynamic && cell.rows != 1) continue;
      for (const int64_t tokens : {2, 140}) {
        ExpertCase layer = with_mxfp4({.tokens = tokens, .experts = 2, .hidden = 288, .inner = 64, .input = input});
        layer.cell_x = cell;
        ExpertRun(*this, layer).check_all();
      }
    }
  }
}

TEST_P(Mxfp4, ActivationsAreQuantizedByGroupUnlessStated) {
  ExpertRun run(*this, with_mxfp4({.tokens = 9, .experts = 2, .hidden = 416, .inner = 64}));
  run.check({}, false);
  const Tensor stated = run.result();
  run.args.scale_x = {};
  run.check({}, false);
  EXPECT_EQ(differences(run.result(), stated), "");
}

TEST_P(Mxfp4, IdsMayHoldAnythingAndANanTokenSpoilsOnlyItself) {
  for (const Ids ids : {Ids::kOne, Ids::kShard, Ids::kGarbage, Ids::kNone}) {
    for (const int64_t tokens : {5, 150}) {
      ExpertCase layer{.tokens = tokens, .experts = 5, .top_k = 3, .hidden = 160, .inner = 96, .ids = ids};
      check_layer(*this, layer);
      layer.id_type = GEMM8_INT64, layer.first_expert = 7, layer.nan_tokens = true;
      check_layer(*this, layer);
      layer.map = GEMM8_INT32, layer.first_expert = 0;
      check_layer(*this, layer);
    }
  }
}

TEST_P(Mxfp4, LayersWithANormAndARouterGiveTheUnfusedBitsAndReplayInAGraph) {
  for (const int64_t tokens : {1, 24, 200}) {
    ExpertCase layer = with_mxfp4({.tokens = tokens, .experts = 8, .top_k = 2, .hidden = 288, .inner = 128});
    layer.norm = {Start::kResidual}, layer.options = GEMM8_CONSTANT_WEIGHT;
    layer.router = {.logits = Logits::kOrdinary};
    ExpertRun(*this, layer).check_all_and_unfused();
    layer.router = {.logits = Logits::kFromWeight, .type = GEMM8_BFLOAT16};
    ExpertRun run(*this, layer);
    for (const std::string& kernel : run.kernels()) run.check_replays(kernel);
  }
}

// Whatever a tile's height, some group ends one row before it, on it, and one row after it.
TEST_P(Mxfp4, GroupsOfEverySize) {
  GroupedCase problem{.m = 0, .n = 36, .k = 160, .bias = GEMM8_FLOAT32};
  for (int rows = 0; rows <= 137; ++rows) {
    if ((rows + 1) % 8 <= 2) problem.ends.push_back(static_cast<int32_t>(problem.m += rows));
  }
  check_groups(*this, problem);
  for (const gemm8_type out : kFloatTypes) {
    check_groups(*this, {.m = 710, .n = 264, .k = 288, .ends = {0, 1, 130, 130, 187, 700}, .out = out, .bias = out});
  }
}

TEST_P(Mxfp4, ProductsOfAnyNWithAnyScales) {
  for (const int64_t n : {1, 4, 31, 33, 252, 257, 516}) {
    for (const int64_t k : {32, 2880}) check_groups(*this, {.m = 21, .n = n, .k = k, .ends = {3, 21}});
  }
  for (const Cell cell : kCells) {
    GroupedCase problem = with_mxfp4({.m = 300, .n = 136, .k = 288, .ends = {100, 290}, .whole = false});
    problem.cell_a = cell;
    GroupedRun run(*this, problem);
    for (const std::string& kernel : run.kernels()) run.check_replays(kernel);
  }
}

TEST_P(Mxfp4, OffsetsMayHoldAnything) {
  for (const std::vector<int32_t>& ends :
       std::vector<std::vector<int32_t>>{{100, 20, 140, 3}, {50, 151, 9999, 200}, {-5, INT32_MIN, INT32_MAX, 7}}) {
    check_groups(*this, {.m = 150, .n = 128, .k = 96, .ends = ends});
  }
}

TEST_P(Mxfp4, NothingToDo) {
  ExpertRun(*this, with_mxfp4({.tokens = 0, .experts = 2, .hidden = 32, .inner = 32})).check({});
  ExpertRun(*this, with_mxfp4({.tokens = 3, .experts = 0, .hidden = 32, .inner = 32})).check({});
  GroupedRun(*this, with_mxfp4({.m = 0, .n = 8, .k = 32, .ends = {0, 0}})).check({});
  GroupedRun(*this, with_mxfp4({.m = 5, .n = 0, .k = 32, .ends = {2, 5}})).check({});
  check_groups(*this, {.m = 5, .n = 8, .k = 0, .ends = {2, 5}, .bias = GEMM8_FLOAT32});
}

}  // namespace
}  // namespace gemm8::test
