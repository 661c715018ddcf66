// MLPs and expert layers with a norm, each activation and a router, on every kernel that accepts them.
#include "support/expert_case.hpp"

namespace gemm8::test {
namespace {

void check_schemes(DeviceTest& test, const ExpertCase& plain) {
  for (const ExpertCase& layer : in_each_scheme(plain)) ExpertRun(test, layer).check_all();
}

GEMM8_ON_EACH_DEVICE(FusedLayers);

TEST_P(FusedLayers, FromTheResidualStream) {
  int round = 0;
  for (const int64_t top_k : {0, 2}) {
    for (const auto& [tokens, hidden] : {std::pair{1, 1040}, {4, 4096}, {13, 512}, {40, 131}, {300, 256}}) {
      for (const Start start : kNormStarts) {
        ExpertCase layer{.tokens = tokens, .experts = 3, .top_k = top_k, .hidden = hidden, .inner = 128};
        layer.norm = {start, ++round % 4 == 0 ? 1.0 : 0.0};
        layer.x = layer.out = round % 2 == 0 ? GEMM8_FLOAT16 : GEMM8_BFLOAT16;
        layer.options = round % 5 == 0 ? GEMM8_FAST_ACCUM : GEMM8_CONSTANT_WEIGHT;
        std::vector<ExpertCase> layers = in_each_scheme(layer);
        layers[2].input = Input::kStatic, layers[2].cell_x = kPerTensor;
        if (start != Start::kResidual) layers = {layers[round % 4]};
        for (const ExpertCase& each : layers) ExpertRun(*this, each).check_all_and_unfused();
      }
    }
    check_schemes(*this, {.tokens = 1, .top_k = top_k / 2, .hidden = 16384, .inner = 32, .norm = {Start::kResidual}});
  }
}

// The kernels for few and for many tokens differ, and so do those of an MLP and of experts.
TEST_P(FusedLayers, EveryActivation) {
  int round = 0;
  for (const Formula& formula : kFormulas) {
    for (const int64_t top_k : {0, 2}) {
      for (const int64_t tokens : {2, 20, 140}) {
        Random random(++round);
        ExpertCase layer{.tokens = tokens, .experts = 2, .top_k = top_k, .hidden = 144, .formula = formula};
        layer.inner = random.pick({128, 256, 384, 144, 208, 320});
        layer.bias13 = random.pick({GEMM8_ABSENT, GEMM8_BFLOAT16, GEMM8_FLOAT32});
        layer.bias2 = random.pick({GEMM8_ABSENT, GEMM8_FLOAT16});
        layer.options = random.one_in(4) ? GEMM8_FAST_ACCUM : 0;
        const std::vector<ExpertCase> layers = in_each_scheme(layer);
        // A formula is the same code in every scheme, but the rows of a gating are not.
        const bool halves = formula.gating == GEMM8_GATE_HALVES;
        for (size_t scheme = 0; scheme < layers.size(); ++scheme) {
          if (scheme == 3 || (on_gpu() && !halves) || random.one_in(3)) ExpertRun(*this, layers[scheme]).check_all();
        }
      }
    }
  }
}

TEST_P(FusedLayers, EveryGatingAtSidesThatFillNoTile) {
  for (const int32_t gating : {GEMM8_GATE_INTERLEAVED, GEMM8_UNGATED}) {
    for (const int64_t top_k : {0, 2}) {
      for (const auto& [tokens, inner] : {std::pair{3, 1}, {33, 67}, {1, 16}, {9, 1168}, {130, 640}}) {
        check_schemes(*this, {.tokens = tokens,
                              .experts = 3,
                              .top_k = top_k,
                              .hidden = 128,
                              .inner = inner,
                              .bias13 = GEMM8_BFLOAT16,
                              .formula = {.gating = gating},
                              .nan_tokens = tokens > 3});
      }
    }
  }
}

TEST_P(FusedLayers, CtasOfSeveralTiles) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU has CTAs";
  for (const int32_t gating : {GEMM8_GATE_HALVES, GEMM8_GATE_INTERLEAVED, GEMM8_UNGATED}) {
    for (const auto& [tokens, inner] : {std::pair{3, 17536}, {600, 4480}}) {
      const ExpertCase layer{.tokens = tokens,
                             .top_k = 0,
                             .hidden = 128,
                             .inner = inner,
                             .formula = {.gating = gating},
                             .norm = {Start::kResidual}};
      for (const int scheme : {0, 3}) ExpertRun(*this, in_each_scheme(layer)[scheme]).check_all();
    }
  }
}

TEST_P(FusedLayers, StaticHiddenScale) {
  for (const int64_t tokens : {1, 12, 150}) {
    ExpertCase layer{.tokens = tokens, .top_k = 0, .hidden = 256, .inner = 400, .scale_hidden = true};
    check_schemes(*this, layer);
    layer.input = Input::kStatic, layer.cell_x = kPerTensor, layer.norm = {Start::kResidual};
    layer.inner = 256, layer.formula = {.gating = tokens == 12 ? GEMM8_UNGATED : GEMM8_GATE_HALVES};
    check_schemes(*this, layer);
  }
}

TEST_P(FusedLayers, AShardWithoutExpertsStillWritesTheSum) {
  for (const Logits logits : {Logits::kNone, Logits::kOrdinary, Logits::kFromWeight}) {
    for (const Start start : kNormStarts) {
      ExpertRun(*this, {.tokens = 3,
                        .experts = 0,
                        .hidden = 200,
                        .inner = 16,
                        .norm = {start},
                        .router = {.logits = logits, .experts = 4},
                        .first_expert = 4})
          .check({});
    }
  }
}

TEST_P(FusedLayers, InAGraph) {
  for (const int64_t top_k : {0, 2}) {
    for (const int64_t tokens : {1, 24, 200}) {
      const ExpertCase layer{.tokens = tokens,
                             .experts = 8,
                             .top_k = top_k,
                             .hidden = 256,
                             .inner = 128,
                             .norm = {Start::kResidual},
                             .options = GEMM8_CONSTANT_WEIGHT,
                             .router = {.logits = Logits::kFromWeight, .type = GEMM8_BFLOAT16}};
      for (const int scheme : {0, 3}) {
        ExpertRun run(*this, in_each_scheme(layer)[scheme]);
        for (const std::string& kernel : run.kernels()) run.check_replays(kernel);
      }
    }
  }
}

TEST_P(FusedLayers, BatchInvariantTokensKeepTheirBits) {
  for (const int64_t top_k : {0, 3}) {
    ExpertCase layer{.tokens = 200,
                     .experts = 16,
                     .top_k = top_k,
                     .hidden = 1040,
                     .inner = 64,
                     .out = GEMM8_FLOAT32,
                     .norm = {Start::kResidual},
                     .options = GEMM8_BATCH_INVARIANT,
                     .router = {.logits = Logits::kFromWeight, .type = GEMM8_BFLOAT16}};
    ExpertRun whole(*this, layer);
    whole.check({});
    for (const auto& [first, tokens] : {std::pair{199, 1}, {7, 3}, {100, 40}}) {
      layer.first_token = first, layer.tokens = tokens;
      ExpertRun part(*this, layer);
      for (const std::string& kernel : part.kernels()) {
        part.check(kernel, false);
        EXPECT_EQ(differences(part.result(), whole.result(), first), "") << kernel << ", " << tokens << " tokens";
      }
    }
  }
}

TEST_P(FusedLayers, TheOracleNoticesEachParameter) {
  const ExpertCase layer{.tokens = 12,
                         .experts = 16,
                         .top_k = 3,
                         .hidden = 128,
                         .inner = 64,
                         .type = GEMM8_INT8,
                         .formula = {.limit = 1.25F, .alpha = 1.702F, .beta = 1},
                         .norm = {Start::kResidual, 1},
                         .router = {.logits = Logits::kFromWeight,
                                    .bias = GEMM8_FLOAT32,
                                    .correction_bias = GEMM8_FLOAT32,
                                    .sigmoid = true,
                                    .groups = 4,
                                    .top_groups = 2}};
  const std::function<void(gemm8_expert_args&)> faults[] = {[](auto& args) { args.limit = 1.5; },
                                                            [](auto& args) { args.alpha = 1; },
                                                            [](auto& args) { args.beta = 0.9F; },
                                                            [](auto& args) { args.clamp_after = 1; },
                                                            [](auto& args) { args.norm.offset = 0.9; },
                                                            [](auto& args) { args.router.scaling_factor = 1.05; },
                                                            [](auto& args) { args.router.scoring = GEMM8_SOFTMAX; },
                                                            [](auto& args) { args.router.top_groups = 4; },
                                                            [](auto& args) { args.router.bias = {}; },
                                                            [](auto& args) { args.router.correction_bias = {}; }};
  ExpertRun run(*this, layer);
  const ExpertArgs right = run.args;
  EXPECT_EQ(run.verdict({}), "");
  for (const auto& plant : faults) {
    plant(run.args = right);
    EXPECT_NE(run.verdict({}).find("times the squared error"), std::string::npos) << "fault " << &plant - faults;
  }
}

GEMM8_ON_EACH_DEVICE(FusedRouter);

// INT8 shows the smallest errors of a weight. FP8 has kernels of its own, which may route by themselves.
void check_router(DeviceTest& test, ExpertCase layer) {
  layer.hidden = std::max<int64_t>(layer.hidden, 64), layer.inner = 16;
  for (const int scheme : {3, 0}) {
    if (scheme == 0 && !DeviceTest::on_gpu()) continue;
    ExpertRun run(test, in_each_scheme(layer)[scheme]);
    EXPECT_LE(run.unjudged(), layer.tokens < 8 ? 0 : 0.25) << describe(layer.router);
    run.check_all();
  }
}

constexpr RouterCase kLikeDeepSeek{
    .correction_bias = GEMM8_FLOAT32, .sigmoid = true, .groups = 8, .top_groups = 4, .scaling_factor = 2.5};

TEST_P(FusedRouter, LogitsOfEachTypeAndScoring) {
  int round = 0;
  for (const int64_t tokens : {1, 4, 33, 300}) {
    for (const bool sigmoid : {false, true}) {
      for (const bool renormalize : {false, true}) {
        for (const gemm8_type correction : {GEMM8_ABSENT, GEMM8_FLOAT32}) {
          ++round;
          check_router(*this, {.tokens = tokens,
                               .experts = 40,
                               .top_k = 1 + round % 7,
                               .router = {.logits = Logits::kOrdinary,
                                          .type = kFloatTypes[round % 3],
                                          .correction_bias = correction,
                                          .sigmoid = sigmoid,
                                          .renormalize = renormalize,
                                          .scaling_factor = round % 5 == 0 ? 2.5 : 1}});
        }
      }
    }
  }
}

TEST_P(FusedRouter, AWeightOfEachType) {
  int round = 0;
  for (const auto& [tokens, hidden] : {std::pair{1, 2048}, {3, 131}, {16, 1040}, {70, 272}, {1000, 64}}) {
    for (const gemm8_type x : kFloatTypes) {
      for (const gemm8_type type : kFloatTypes) {
        if (++round % 2 == 0 && x != type) continue;
        check_router(*this, {.tokens = tokens,
                             .experts = 13 + round % 3,
                             .top_k = 3,
                             .hidden = hidden,
                             .x = x,
                             .norm = {static_cast<Start>(round % 4), round % 5 == 0 ? 1.0 : 0.0},
                             .router = {.logits = Logits::kFromWeight,
                                        .type = type,
                                        .bias = round % 3 == 0 ? kFloatTypes[round / 3 % 3] : GEMM8_ABSENT}});
      }
    }
  }
  // Most of a wide router's experts are another shard's.
  for (const auto& [tokens, hidden, experts] : {std::tuple{1, 7168, 256}, {2, 16384, 16}, {20, 2048, 128}}) {
    check_router(*this, {.tokens = tokens,
                         .experts = 12,
                         .top_k = experts / 8,
                         .hidden = hidden,
                         .norm = {Start::kResidual},
                         .router = {.logits = Logits::kFromWeight, .experts = experts, .type = GEMM8_BFLOAT16}});
  }
}

// On Hopper, clusters share out a weight of the tokens' type. Each takes 8 or 16 tokens in each of up to five
// passes. More tokens or experts go in tiles.
TEST_P(FusedRouter, WeightsOfTheTokensType) {
  int round = 0;
  for (const auto& [tokens, hidden, experts] : {std::tuple{9, 4096, 128},
                                                {41, 2880, 33},
                                                {130, 2048, 256},
                                                {523, 1032, 129},
                                                {2390, 72, 16},
                                                {1100, 2056, 5},
                                                {2500, 1096, 139},
                                                {420, 200, 500}}) {
    if (!on_gpu() && tokens > 200) continue;
    for (const Start start : {kNormStarts[++round % 3], Start::kPlain}) {
      const gemm8_type type = round % 2 == 0 ? GEMM8_FLOAT16 : GEMM8_BFLOAT16;
      check_router(*this, {.tokens = tokens,
                           .experts = std::min(experts, 12),
                           .top_k = 1 + experts / 32,
                           .hidden = hidden,
                           .x = type,
                           .norm = {start},
                           .router = {.logits = Logits::kFromWeight,
                                      .experts = experts,
                                      .type = type,
                                      .bias = (start == Start::kPlain) == (round % 4 < 2) ? GEMM8_ABSENT : type}});
    }
  }
}

TEST_P(FusedRouter, UpToTheMostExpertsAndSlots) {
  for (const auto& [experts, top_k] : {std::pair{1, 1}, {32, 32}, {33, 2}, {128, 8}, {384, 8}, {1024, 32}}) {
    for (const int64_t tokens : {1, experts == 128 ? 1000 : 37}) {
      for (const Logits logits : {Logits::kOrdinary, Logits::kFromWeight}) {
        check_router(*this, {.tokens = tokens,
                             .experts = experts,
                             .top_k = top_k,
                             .router = {.logits = logits, .type = GEMM8_BFLOAT16}});
      }
    }
  }
}

TEST_P(FusedRouter, Groups) {
  for (const auto& [experts, groups, top_groups] :
       {std::tuple{256, 8, 4}, {160, 8, 3}, {64, 32, 5}, {21, 3, 1}, {1024, 2, 1}, {30, 5, 5}}) {
    for (const int64_t tokens : {2, 90}) {
      RouterCase router = kLikeDeepSeek;
      router.logits = Logits::kOrdinary, router.groups = groups, router.top_groups = top_groups;
      check_router(*this, {.tokens = tokens, .experts = experts, .top_k = 6, .router = router});
      router.correction_bias = GEMM8_ABSENT, router.sigmoid = router.renormalize = false;
      check_router(*this, {.tokens = tokens, .experts = experts, .top_k = 6, .router = router});
    }
  }
}

TEST_P(FusedRouter, TiesGoToTheLowestIdAndNanIsAboveEverything) {
  for (const Logits logits : {Logits::kTied, Logits::kWithNan}) {
    for (RouterCase router : {RouterCase{}, RouterCase{.sigmoid = true, .renormalize = false}, kLikeDeepSeek,
                              RouterCase{.groups = 4, .top_groups = 2}}) {
      router.logits = logits;
      for (const int64_t tokens : {4, 60}) {
        check_router(*this, {.tokens = tokens, .experts = 72, .top_k = 5, .router = router, .seed = 1});
      }
    }
  }
  for (const auto& [tokens, type] : {std::pair{20, GEMM8_FLOAT32}, {130, GEMM8_BFLOAT16}}) {
    check_router(*this, {.tokens = tokens,
                         .experts = 9,
                         .top_k = 2,
                         .norm = {Start::kResidual},
                         .nan_tokens = true,
                         .router = {.logits = Logits::kFromWeight, .type = type}});
  }
}

// A tenth of such logits are minus infinity, whose sigmoid is zero.
TEST_P(FusedRouter, ScoresThatAreAllZeroStayZeroWhenRenormalized) {
  check_router(*this, {.tokens = 100, .experts = 1, .top_k = 1, .router = {.logits = Logits::kTied, .sigmoid = true}});
}

TEST_P(FusedRouter, SharedExpertsShardsAndPadding) {
  for (const Logits logits : {Logits::kOrdinary, Logits::kFromWeight}) {
    for (const int64_t tokens : {1, 3, 16, 150}) {
      std::vector<ExpertCase> layers(4, {.tokens = tokens, .experts = 18, .top_k = 4, .router = kLikeDeepSeek});
      layers[0].router.shared_experts = layers[1].router.shared_experts = 2;
      layers[2].router.experts = layers[3].router.experts = 40;
      layers[2].first_expert = 20, layers[3].map = GEMM8_INT32;
      layers[1].router.padding = layers[3].router.padding = true;
      layers[2].router.layout = tokens == 3 ? Layout::kEveryOther : Layout::kOffByOne;
      for (ExpertCase& layer : layers) {
        layer.router.logits = logits;
        if (logits == Logits::kFromWeight && tokens > 3) layer.router.type = layer.x;
        check_router(*this, layer);
      }
    }
  }
}

}  // namespace
}  // namespace gemm8::test
