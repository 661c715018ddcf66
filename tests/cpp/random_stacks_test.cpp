// Seeded random expert layers, linear layers with a norm, and grouped products. Half are plain, as checkpoints are and
// as the fastest kernels need; the others have any sides, scales and strides.
#include <algorithm>

#include "support/expert_case.hpp"
#include "support/grouped_case.hpp"
#include "support/linear_case.hpp"

namespace gemm8::test {
namespace {

constexpr int kKernelsPerProblem = 2;

class Draw : public Random {
 public:
  explicit Draw(uint64_t seed, bool mxfp4 = false) : Random(seed), plain(one_in(2)), mxfp4(mxfp4) {}

  int64_t side(int64_t longest) {
    const int64_t step = plain ? pick({128, 128, 64, 16}) : pick({16, 16, 8, 1});
    return ((one_in(3) ? size_up_to(longest) : between(1, longest)) + step - 1) / step * step;
  }
  // A side that a product sums over.
  int64_t depth(int64_t longest) { return mxfp4 ? (side(longest) + 31) / 32 * 32 : side(longest); }
  // Half of MXFP4's problems have many rows, for its tall tiles.
  int64_t rows(int64_t most) { return mxfp4 && one_in(2) ? between(1, most) : size_up_to(most); }
  Layout layout() {
    if (plain) return one_in(8) ? Layout::kPadded : Layout::kDense;
    return one_in(3) ? pick(kResultLayouts) : Layout::kDense;
  }
  Layout input_layout() { return !plain && one_in(40) ? Layout::kOneRow : layout(); }
  WeightLayout weight_layout() {
    return {input_layout(), input_layout(), input_layout(), one_in(8) ? between(1, 3) : 0};
  }
  gemm8_type bias() { return one_in(plain ? 5 : 2) ? pick(kFloatTypes) : GEMM8_ABSENT; }
  uint64_t options() {
    const auto accumulation = pick<uint64_t>({0, 0, GEMM8_FAST_ACCUM, GEMM8_BATCH_INVARIANT});
    return accumulation | (one_in(2) ? GEMM8_CONSTANT_WEIGHT : 0);
  }
  NormCase norm() { return {pick(kNormStarts), one_in(4) ? 1.0 : 0.0, layout()}; }

  bool plain;
  bool mxfp4;
};

void draw_router(Draw& draw, ExpertCase& layer) {
  RouterCase& router = layer.router;
  const bool weighted = layer.input != Input::kCodes && draw.one_in(2);
  router.logits = weighted ? Logits::kFromWeight : draw.pick({Logits::kOrdinary, Logits::kTied, Logits::kWithNan});
  router.type = draw.pick(kFloatTypes);
  router.bias = weighted ? draw.bias() : GEMM8_ABSENT;
  const bool whole = layer.map == GEMM8_ABSENT && layer.first_expert == 0;
  router.shared_experts = whole && draw.one_in(3) ? std::min<int64_t>(draw.between(1, 2), layer.experts - 1) : 0;
  router.experts =
      whole ? layer.experts - router.shared_experts : layer.first_expert + layer.experts + draw.between(2, 9);
  const int64_t groups = draw.pick({1, 2, 3, 4, 8});
  if (router.experts % groups == 0 && router.experts > groups) router.groups = groups;
  router.top_groups = draw.between(1, router.groups);
  layer.top_k = std::min(layer.top_k, router.experts / router.groups * router.top_groups);
  router.correction_bias = draw.one_in(3) ? draw.pick(kFloatTypes) : GEMM8_ABSENT;
  router.sigmoid = draw.one_in(2);
  router.renormalize = draw.one_in(2);
  router.scaling_factor = draw.pick({1.0, 2.5});
  router.padding = draw.one_in(4);
  router.layout = draw.layout();
}

LinearCase draw_linear(Draw& draw) {
  LinearCase layer = draw.pick(in_each_linear_scheme({}));
  layer.k = draw.side(4096);
  layer.n = draw.side(300);
  layer.m = draw.size_up_to(std::min<int64_t>((1 << 23) / (layer.n * layer.k), 300));
  layer.norm = draw.norm();
  layer.x = draw.pick({GEMM8_BFLOAT16, GEMM8_FLOAT16, draw.plain ? GEMM8_BFLOAT16 : GEMM8_FLOAT32});
  layer.out = draw.one_in(2) ? layer.x : draw.pick(kFloatTypes);
  layer.bias = draw.bias();
  layer.options = draw.options();
  layer.layout = draw.layout();
  return layer;
}

ExpertCase draw_layer(Draw& draw) {
  ExpertCase layer = draw.pick(in_each_scheme({}));
  layer.hidden = draw.depth(512);
  layer.inner = draw.depth(320);
  if (draw.mxfp4) {
    layer = with_mxfp4(layer);
    if (draw.one_in(8)) layer.hidden = draw.pick({1056, 1440, 2880}), layer.inner = draw.depth(128);
    if (draw.one_in(4) && layer.hidden > 512) std::swap(layer.hidden, layer.inner);
  }
  // The limits keep the oracle to milliseconds.
  const int64_t size = layer.hidden * layer.inner;
  layer.experts = draw.size_up_to(std::clamp<int64_t>((1 << 19) / size, 2, 300));
  layer.top_k = !draw.mxfp4 && draw.one_in(8) ? 0 : draw.size_up_to(10);
  layer.tokens = draw.rows(std::min<int64_t>((1 << 25) / size / std::max<int64_t>(layer.top_k, 1), 700));
  layer.input = draw.pick({Input::kDynamic, Input::kDynamic, Input::kStatic, Input::kCodes});
  if (!draw.plain && draw.one_in(2)) {
    if (!draw.mxfp4) {
      layer.type = draw.pick(kCodeTypes);
      layer.cell13 = draw.pick(kCells);
      layer.cell2 = draw.pick(kCells);
    }
    layer.cell_x = layer.input == Input::kDynamic ? draw.pick({kPerRow, kPerGroup}) : draw.pick(kCells);
  } else if (layer.input != Input::kDynamic && draw.one_in(2)) {
    layer.cell_x = kPerTensor;
  }
  layer.x = draw.pick(kFloatTypes);
  layer.out = draw.one_in(2) ? layer.x : draw.pick(kFloatTypes);
  layer.bias13 = draw.bias();
  layer.bias2 = draw.bias();
  if (draw.one_in(2)) layer.formula = draw.pick(kFormulas);
  layer.scale_hidden = layer.top_k == 0 && draw.one_in(3);
  if (layer.input != Input::kCodes && draw.one_in(3)) layer.norm = draw.norm();
  layer.options = draw.options();
  layer.nan_tokens = draw.one_in(6);
  if (layer.top_k > 0) {
    layer.ids = draw.one_in(20)
                    ? Ids::kNone
                    : draw.pick({Ids::kUniform, Ids::kUniform, Ids::kSkewed, Ids::kOne, Ids::kShard, Ids::kGarbage});
    layer.id_type = draw.pick({GEMM8_INT32, GEMM8_INT64});
    layer.weight_type = draw.pick(kFloatTypes);
    if (draw.one_in(4)) {
      layer.map = draw.pick({GEMM8_INT32, GEMM8_INT64});
    } else if (draw.one_in(3)) {
      layer.first_expert = draw.size_up_to(700);
    }
    if (draw.one_in(3)) draw_router(draw, layer);
  }
  layer.layout_x = draw.input_layout();
  layer.layout_scale_x = draw.input_layout();
  layer.layout_routing = draw.layout();
  layer.layout_out = draw.layout();
  layer.layout13 = draw.weight_layout();
  layer.layout2 = draw.weight_layout();
  return layer;
}

GroupedCase draw_grouped(Draw& draw) {
  GroupedCase problem;
  problem.n = draw.side(400);
  problem.k = draw.mxfp4 && draw.one_in(12) ? 2880 : draw.depth(500);
  const int64_t groups = draw.size_up_to(std::clamp<int64_t>((1 << 18) / (problem.n * problem.k), 3, 100));
  problem.batch = !draw.mxfp4 && draw.one_in(3) ? groups : 0;
  problem.m = draw.rows(600 / std::max<int64_t>(problem.batch, 1));
  for (int64_t group = 0; group < groups && problem.batch == 0; ++group) {
    problem.ends.push_back(static_cast<int32_t>(draw.one_in(4) ? problem.m / 2 : draw.between(0, problem.m)));
  }
  std::ranges::sort(problem.ends);
  if (problem.batch == 0 && draw.one_in(2)) problem.ends.back() = static_cast<int32_t>(problem.m);
  if (problem.batch == 0 && draw.one_in(10)) {
    problem.ends[draw.between(0, groups - 1)] = draw.pick({-1, 0, 601, INT32_MIN, INT32_MAX});
  }
  problem.type = draw.pick(kCodeTypes);
  problem.cell_a = draw.plain ? draw.pick({kPerTensor, kPerRow, kPerRow}) : draw.pick(kCells);
  problem.cell_w = draw.plain ? draw.pick({kPerTensor, kPerRow, kPerRow}) : draw.pick(kCells);
  if (draw.one_in(3)) problem.cell_a = kPerGroup, problem.cell_w = kPerBlock;
  if (draw.mxfp4) {
    problem = with_mxfp4(problem);
    if (draw.one_in(3)) problem.cell_a = draw.pick(kCells);
  }
  problem.out = draw.pick(kFloatTypes);
  problem.bias = draw.bias();
  problem.options = draw.options();
  problem.whole = !draw.one_in(3);
  problem.layout_a = draw.weight_layout();
  problem.layout_w = draw.weight_layout();
  problem.layout_out = draw.layout();
  problem.layout_ends = draw.layout();
  return problem;
}

template <class Run>
void check_some(Run&& run, Draw& draw) {
  if (is_selected("default")) run.check({});
  std::vector<std::string> kernels = run.kernels();
  if (is_selected("default") && !kernels.empty()) kernels.erase(kernels.begin());
  for (int turn = 0; turn < kKernelsPerProblem && !kernels.empty(); ++turn) {
    const std::string kernel = draw.pick(kernels);
    run.check(kernel);
    std::erase(kernels, kernel);
  }
}

GEMM8_ON_EACH_DEVICE(RandomStacks);

TEST_P(RandomStacks, ExpertLayers) {
  for_random_seeds(1, [&](uint64_t seed) {
    Draw draw(seed);
    ExpertCase layer = draw_layer(draw);
    layer.seed = seed;
    check_some(ExpertRun(*this, layer), draw);
  });
}

TEST_P(RandomStacks, LinearLayersWithANorm) {
  for_random_seeds(0.25, [&](uint64_t seed) {
    Draw draw(seed);
    LinearCase layer = draw_linear(draw);
    layer.seed = seed;
    LinearRun run(*this, layer);
    check_some(run, draw);
    for (const std::string& kernel : run.kernels()) {
      if (is_one_launch(kernel)) run.check(kernel);
    }
  });
}

TEST_P(RandomStacks, GroupedProducts) {
  for_random_seeds(0.5, [&](uint64_t seed) {
    Draw draw(seed);
    GroupedCase problem = draw_grouped(draw);
    problem.seed = seed;
    check_some(GroupedRun(*this, problem), draw);
  });
}

TEST_P(RandomStacks, Mxfp4Layers) {
  for_random_seeds(1, [&](uint64_t seed) {
    Draw draw(seed, true);
    ExpertCase layer = draw_layer(draw);
    layer.seed = seed;
    ExpertRun(*this, layer).check_all();
  });
}

TEST_P(RandomStacks, Mxfp4GroupedProducts) {
  for_random_seeds(0.5, [&](uint64_t seed) {
    Draw draw(seed, true);
    GroupedCase problem = draw_grouped(draw);
    problem.seed = seed;
    GroupedRun(*this, problem).check_all();
  });
}

}  // namespace
}  // namespace gemm8::test
