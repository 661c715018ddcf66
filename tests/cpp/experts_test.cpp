// Expert layers and gated MLPs, on every kernel that accepts them.
#include <algorithm>

#include "support/expert_case.hpp"

namespace gemm8::test {
namespace {

GEMM8_ON_EACH_DEVICE(Experts);

void check_schemes(DeviceTest& test, const ExpertCase& plain) {
  for (const ExpertCase& layer : in_each_scheme(plain)) ExpertRun(test, layer).check_all();
}

TEST_P(Experts, FromOneTokenToSeveralTilesAnExpert) {
  for (const int64_t tokens : {1, 7, 33, 100, 600}) {
    check_schemes(*this, {.tokens = tokens, .experts = 6, .top_k = 2, .hidden = 256, .inner = 128});
  }
}

TEST_P(Experts, SidesThatFillNoTile) {
  for (const auto& [hidden, inner] : {std::pair{384, 192}, {320, 352}, {144, 16}, {131, 67}, {1, 1}}) {
    check_schemes(*this, {.tokens = 45, .experts = 3, .top_k = 2, .hidden = hidden, .inner = inner});
  }
}

TEST_P(Experts, LayersOfRealSize) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU's blocks take several tiles";
  for (const int64_t tokens : {1, 24, 800}) {
    check_schemes(*this, {.tokens = tokens,
                          .experts = 24,
                          .top_k = 6,
                          .hidden = 1024,
                          .inner = 256,
                          .options = GEMM8_CONSTANT_WEIGHT,
                          .ids = Ids::kSkewed});
  }
  for (const int64_t tokens : {9, 500}) {
    check_schemes(
        *this,
        {.tokens = tokens, .experts = 3, .top_k = 2, .hidden = 1024, .inner = 1280, .options = GEMM8_FAST_ACCUM});
  }
}

// Hopper's blocks claim the next tile in steps between the last stages of K, and a short K has too few of those.
TEST_P(Experts, ManyWavesOfShortOrLongTiles) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU's blocks take several tiles";
  for (const int64_t hidden : {48, 400, 1168}) {
    ExpertCase layer{.tokens = 400, .experts = 1200, .top_k = 8, .hidden = hidden, .inner = 16};
    ExpertRun(*this, layer).check_all();
    layer.type = GEMM8_INT8;
    ExpertRun(*this, layer).check_all();
  }
}

// Hopper leaves so few slots unsorted, and a cluster shares out the blocks of K of all of a token's slots.
TEST_P(Experts, FewTokensWithEveryOption) {
  for (const auto& [tokens, top_k] : {std::pair{1, 32}, {2, 5}, {4, 1}}) {
    ExpertCase layer{.tokens = tokens, .experts = 7, .top_k = top_k, .hidden = 1168, .inner = 144, .ids = Ids::kShard};
    layer.x = layer.out = GEMM8_FLOAT16;
    check_schemes(*this, layer);
    layer.bias13 = GEMM8_BFLOAT16, layer.bias2 = layer.out = GEMM8_FLOAT32;
    layer.formula.function = GEMM8_GELU_TANH, layer.nan_tokens = true;
    for (const Input input : {Input::kStatic, Input::kCodes}) {
      layer.input = input;
      check_schemes(*this, layer);
    }
  }
  ExpertRun(*this, {.tokens = 1, .experts = 2, .top_k = 2, .hidden = 8192, .inner = 128}).check_all();
}

TEST_P(Experts, GatedMlp) {
  if (on_gpu()) {  // blocks take several tiles, with the gate in their epilogue
    check_schemes(*this, {.tokens = 1100, .top_k = 0, .hidden = 272, .inner = 2176, .options = GEMM8_FAST_ACCUM});
  }
  for (const int64_t tokens : {1, 48, 300}) {
    check_schemes(*this, {.tokens = tokens, .top_k = 0, .hidden = 256, .inner = 384});
  }
  check_schemes(*this, {.tokens = 9,
                        .top_k = 0,
                        .hidden = 77,
                        .inner = 130,
                        .out = GEMM8_FLOAT32,
                        .bias13 = GEMM8_FLOAT16,
                        .bias2 = GEMM8_FLOAT32,
                        .formula = {GEMM8_GELU_TANH}});
}

TEST_P(Experts, IdsMayHoldAnything) {
  for (const Ids ids : {Ids::kSkewed, Ids::kOne, Ids::kShard, Ids::kGarbage, Ids::kNone}) {
    for (const int64_t tokens : {3, 150}) {
      ExpertCase layer =
          in_each_scheme({.tokens = tokens, .experts = 5, .top_k = 3, .hidden = 128, .inner = 128, .ids = ids})[0];
      ExpertRun(*this, layer).check_all();
      layer.id_type = GEMM8_INT64, layer.first_expert = 7;
      ExpertRun(*this, layer).check_all();
      layer.map = GEMM8_INT32, layer.first_expert = 0;
      ExpertRun(*this, layer).check_all();
    }
  }
}

TEST_P(Experts, ManyExpertsOrSlots) {
  for (const auto& [experts, top_k] : {std::pair{300, 8}, {1100, 2}, {20000, 1}, {3, 70}}) {
    const int64_t side = experts > 2000 ? 4 : 16;
    ExpertRun(*this, {.tokens = 130, .experts = experts, .top_k = top_k, .hidden = side, .inner = side}).check_all();
  }
  ExpertRun(*this, {.tokens = 20000, .experts = 4, .top_k = 4, .hidden = 16, .inner = 16}).check_all();
}

TEST_P(Experts, ManySlotsOfCodes) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU counts them in a launch of their own";
  for (const auto& [tokens, experts, ids] : {std::tuple{2049, 9, Ids::kGarbage}, {4100, 600, Ids::kSkewed}}) {
    const ExpertCase layer{.tokens = tokens,
                           .experts = experts,
                           .top_k = 8,
                           .hidden = 32,
                           .inner = 32,
                           .input = Input::kCodes,
                           .ids = ids};
    ExpertRun(*this, layer).check({});
    ExpertRun(*this, with_mxfp4(layer)).check({});
  }
}

TEST_P(Experts, ANanTokenSpoilsOnlyItself) {
  for (const int64_t tokens : {12, 140}) {
    check_schemes(*this, {.tokens = tokens,
                          .experts = 3,
                          .top_k = 2,
                          .hidden = 256,
                          .inner = 256,
                          .nan_tokens = true,
                          .ids = Ids::kShard});
  }
}

TEST_P(Experts, InputAsCodesOrWithStaticScales) {
  for (const Input input : {Input::kStatic, Input::kCodes}) {
    for (const Cell cell : kCells) {
      for (const Cell weights : {kPerRow, kPerBlock}) {
        ExpertRun(*this, {.tokens = 140,
                          .experts = 2,
                          .top_k = 1,
                          .hidden = 256,
                          .inner = 128,
                          .cell_x = cell,
                          .cell13 = weights,
                          .cell2 = weights,
                          .input = input})
            .check_all();
      }
    }
  }
}

TEST_P(Experts, NothingToDo) {
  ExpertRun(*this, {.tokens = 0, .experts = 2, .hidden = 16, .inner = 16}).check({});
  ExpertRun(*this, {.tokens = 3, .experts = 2, .hidden = 0, .inner = 16}).check({});
  ExpertRun(*this, {.tokens = 3, .experts = 0, .hidden = 20, .inner = 16}).check({});  // gives zeros
}

const ExpertCase kInvariant{.tokens = 300,
                            .experts = 4,
                            .top_k = 2,
                            .hidden = 384,
                            .inner = 256,
                            .out = GEMM8_FLOAT32,
                            .options = GEMM8_BATCH_INVARIANT};

void expect_invariant_tokens(DeviceTest& test, const ExpertCase& layer) {
  ExpertRun whole(test, layer);
  whole.check({});
  for (const auto& [first, tokens] : {std::pair{0, 1}, {299, 1}, {7, 13}, {100, 70}}) {
    ExpertCase part = layer;
    part.first_token = first, part.tokens = tokens;
    ExpertRun run(test, part);
    for (const std::string& kernel : run.kernels()) {
      run.check(kernel, false);
      EXPECT_EQ(differences(run.result(), whole.result(), first), "")
          << kernel << ", " << tokens << " tokens, " << layer.cell13.name << " scales";
    }
  }
}

TEST_P(Experts, BatchInvariantTokensKeepTheirBits) {
  for (const ExpertCase& layer : in_each_scheme(kInvariant)) expect_invariant_tokens(*this, layer);
}

TEST_P(Experts, BatchInvariantMxfp4TokensKeepTheirBits) {
  ExpertCase layer = with_mxfp4(kInvariant);
  expect_invariant_tokens(*this, layer);
  layer.hidden = 288, layer.inner = 160, layer.bias13 = layer.bias2 = GEMM8_BFLOAT16;
  expect_invariant_tokens(*this, layer);
}

// The other tests of layers are worth only as much as their statistical oracle notices.
TEST_P(Experts, TheOracleNoticesADroppedBlockOrASwappedScale) {
  const auto overwrite = [](const gemm8_tensor& tensor, int64_t index, const auto& values) {
    copy(device(), static_cast<char*>(tensor.data) + index * size_of(tensor.type), &values, sizeof values);
  };
  const auto drop_block = [&](const gemm8_tensor& w) {  // the second 128 of K, in the first expert
    for (int64_t row = 0; row < w.sizes[1]; ++row) overwrite(w, row * w.strides[1] + 128, std::array<char, 128>{});
  };
  const auto swap_scales = [&](const gemm8_scales& scales) {  // of the first two experts
    const gemm8_tensor& values = scales.values;
    std::vector<float> both(2 * values.strides[0]);
    copy(device(), both.data(), values.data, both.size() * sizeof(float));
    std::rotate(both.begin(), both.begin() + values.strides[0], both.end());
    copy(device(), values.data, both.data(), both.size() * sizeof(float));
  };
  const std::function<void(const gemm8_expert_args&)> faults[] = {
      [&](const auto& args) { drop_block(args.w13); }, [&](const auto& args) { drop_block(args.w2); },
      [&](const auto& args) { swap_scales(args.scale13); }, [&](const auto& args) { swap_scales(args.scale2); }};
  for (const ExpertCase& layer :
       in_each_scheme({.tokens = 4, .experts = 3, .top_k = 2, .hidden = 1024, .inner = 512})) {
    for (const auto& plant : faults) {
      ExpertRun run(*this, layer);
      EXPECT_EQ(run.verdict({}), "");
      plant(run.args);
      EXPECT_NE(run.verdict({}).find("times the squared error"), std::string::npos)
          << "fault " << &plant - faults << ", " << layer.cell13.name << " scales";
    }
  }
}

// The input's and the hidden codes with their scales, a 16-bit row for each slot, and 32 MiB.
TEST_P(Experts, WorkspaceIsBounded) {
  for (const auto& [experts, top_k, hidden, inner] : {std::array<int64_t, 4>{256, 8, 7168, 256}, {8, 2, 4096, 14336}}) {
    for (const auto& [cell, packed] : {std::pair{kPerRow, false}, {kPerBlock, false}, {kPerRow, true}}) {
      size_t most = 0;
      for (int64_t tokens = 1; tokens < 20000; tokens += 1 + tokens / 3) {
        ExpertArgs args;
        args.x = args.out = tensor(nullptr, GEMM8_BFLOAT16, device(), {tokens, hidden});
        args.w13 = tensor(nullptr, GEMM8_FLOAT8_E4M3, device(), {experts, 2 * inner, hidden});
        args.w2 = tensor(nullptr, GEMM8_FLOAT8_E4M3, device(), {experts, hidden, inner});
        args.scale13 = scales(nullptr, {cell.rows, cell.cols}, args.w13);
        args.scale2 = scales(nullptr, {cell.rows, cell.cols}, args.w2);
        for (gemm8_tensor* w : {&args.w13, &args.w2}) {
          if (packed) *w = tensor(nullptr, kMxfp4, device(), {experts, w->sizes[1] / 32, 33 * w->sizes[2] / 2});
        }
        args.topk_ids = tensor(nullptr, GEMM8_INT32, device(), {tokens, top_k});
        args.topk_weights = tensor(nullptr, GEMM8_FLOAT32, device(), {tokens, top_k});
        for (const gemm8_candidate& candidate : candidates(args)) most = std::max(most, candidate.workspace_bytes);
        const int64_t codes = tokens * (hidden + top_k * inner);
        ASSERT_LE(most, workspace_bound(args)) << tokens << " tokens, " << experts << " experts";
        ASSERT_LE(most, codes + codes / 32 + 2 * tokens * top_k * hidden + (32 << 20))
            << tokens << " tokens, " << experts << " experts";
      }
    }
  }
}

}  // namespace
}  // namespace gemm8::test
