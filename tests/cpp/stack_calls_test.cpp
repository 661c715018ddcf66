// What surrounds the kernels of expert layers and grouped products: refusals, plans and tuning.
#include "support/expert_case.hpp"
#include "support/grouped_case.hpp"
#include "support/linear_case.hpp"
#include "support/small_product.hpp"

namespace gemm8::test {
namespace {

GEMM8_ON_EACH_DEVICE(StackCalls);

const ExpertCase kLayer{
    .tokens = 5, .experts = 3, .top_k = 2, .hidden = 32, .inner = 16, .bias13 = GEMM8_FLOAT32, .bias2 = GEMM8_FLOAT32};

GroupedCase small_groups() { return {.m = 8, .n = 16, .k = 32, .ends = {2, 2, 8}, .bias = GEMM8_FLOAT32}; }

// Each mistake is made in a copy of the run's arguments. None may write the result.
template <class Args>
void expect_refusals_of(StackRun<Args>& run, const std::string& name, gemm8_status (*call)(const Args*),
                        const std::vector<Mistake<Args>>& mistakes) {
  expect_refusals<Args>(name, call, run.args, mistakes);
  Tensor out = run.result();
  out.download();
  EXPECT_EQ(out.image(), Tensor(out.type(), out.rows(), out.cols()).image());
}

// Describes a packed pair as the checkpoint's bytes and exponents that it was made from.
void unpack(gemm8_tensor& w, gemm8_scales& scales) {
  const int64_t rows = scales.values.sizes[1];
  const int64_t k = 2 * w.sizes[2] / 33;
  w = tensor(w.data, GEMM8_UINT8, w.device, {w.sizes[0], rows, k / 2});
  scales = {tensor(scales.values.data, GEMM8_UINT8, w.device, {w.sizes[0], rows, k / 32}), 1, 32};
}

TEST_P(StackCalls, MoeRefuses) {
  ExpertRun run(*this, kLayer);
  expect_refusals_of<gemm8_expert_args>(
      run, "moe", gemm8_moe,
      {{[](auto& p) { p.size = 12; }, GEMM8_BAD_VALUE, "args->size is 12"},
       {[](auto& p) { p.size = 8; }, GEMM8_BAD_TYPE, "x is absent"},
       {[](auto&) {}, GEMM8_SMALL_WORKSPACE, "workspace has 0 bytes"},
       {[](auto& p) { p.x.type = GEMM8_INT8; }, GEMM8_BAD_TYPE, "x has type int8, but w13 has float8_e4m3fn"},
       {[](auto& p) { p.x.type = GEMM8_FLOAT8_E4M3; }, GEMM8_BAD_TYPE, "scale_x is absent"},
       {[](auto& p) { p.w2.type = GEMM8_INT8; }, GEMM8_BAD_TYPE, "w2 has type int8, but w13 has float8_e4m3fn"},
       {[](auto& p) { p.w13.rank = 2; }, GEMM8_BAD_VALUE, "w13 has rank 2: expected 3"},
       {[](auto& p) { p.w13.sizes[2] = 31; }, GEMM8_BAD_VALUE,
        "w13 is [3, 32, 31], but x is [5, 32]: expected [E, 2 I, 32]"},
       {[](auto& p) { p.w13.sizes[1] = p.scale13.values.sizes[1] = p.bias13.sizes[1] = 31; }, GEMM8_BAD_VALUE,
        "w13 is [3, 31, 32], but x"},
       {[](auto& p) { p.w2.sizes[2] = 8; }, GEMM8_BAD_VALUE,
        "w2 is [3, 32, 8], but w13 is [3, 32, 32]: expected [3, 32, 16]"},
       {[](auto& p) { p.scale2.values.sizes[0] = 2; }, GEMM8_BAD_VALUE,
        "scale2 is [2, 32, 1], but w2 is [3, 32, 16]: expected [3, 32, 1] for row scales"},
       {[](auto& p) { p.bias2.sizes[0] = 1; }, GEMM8_BAD_VALUE,
        "bias2 is [1, 32], but w2 is [3, 32, 16]: expected [3, 32]"},
       {[](auto& p) { p.w13.sizes[0] = p.w13.sizes[1] = p.w13.sizes[2] = 1 << 30; }, GEMM8_BAD_VALUE,
        "w13 is [1073741824, 1073741824, 1073741824]: expected at most 2^48"},
       {[](auto& p) { p.scale_x.cell_rows = GEMM8_WHOLE; }, GEMM8_BAD_VALUE, "scale_x is dynamic and by tensor"},
       {[](auto& p) { p.topk_ids.type = GEMM8_FLOAT32; }, GEMM8_BAD_TYPE,
        "topk_ids has type float32: expected int32 or int64"},
       {[](auto& p) { p.topk_ids.sizes[0] = 4; }, GEMM8_BAD_VALUE, "topk_ids is [4, 2], but x is [5, 32]"},
       {[](auto& p) { p.topk_ids.sizes[1] = 0; }, GEMM8_BAD_VALUE, "topk_ids is [5, 0], but x"},
       {[](auto& p) { p.topk_ids.sizes[1] = 1 << 30; }, GEMM8_BAD_VALUE,
        "topk_ids is [5, 1073741824]: expected at most"},
       {[](auto& p) { p.topk_weights.sizes[1] = 1; }, GEMM8_BAD_VALUE,
        "topk_weights is [5, 1], but topk_ids is [5, 2]"},
       {[](auto& p) { p.first_expert = -1; }, GEMM8_BAD_VALUE, "first_expert is -1"},
       {[](auto& p) { p.first_expert = 1, p.expert_map = as_vector(p.topk_ids); }, GEMM8_BAD_VALUE,
        "first_expert is set, but so is expert_map"},
       {[](auto& p) { p.activation = 6; }, GEMM8_UNSUPPORTED, "activation is 6"},
       {[](auto& p) { p.options = 8; }, GEMM8_UNSUPPORTED, "options is 8"},
       {[](auto& p) { p.kernel = "none"; }, GEMM8_BAD_VALUE, "kernel is 'none'"},
       {[](auto& p) { p.out.sizes[1] = 16; }, GEMM8_BAD_VALUE, "out is [5, 16], but x is [5, 32]"},
       {[](auto& p) { p.out.data = p.x.data; }, GEMM8_BAD_VALUE, "out overlaps x"},
       {[](auto& p) { p.out.data = static_cast<char*>(p.w13.data) + 2500; }, GEMM8_BAD_VALUE, "out overlaps w13"}});
}

TEST_P(StackCalls, MlpRefuses) {
  ExpertCase layer = kLayer;
  layer.top_k = 0;
  ExpertRun run(*this, layer);
  expect_refusals_of<gemm8_expert_args>(
      run, "mlp", gemm8_mlp,
      {{[](auto& p) { p.w2.sizes[1] = 8; }, GEMM8_BAD_VALUE, "w2 is [32, 8], but w13 is [32, 32]: expected [32, 16]"},
       {[](auto& p) { p.bias13.sizes[0] = 16; }, GEMM8_BAD_VALUE, "bias13 is [16], but w13 is [32, 32]"},
       {[](auto& p) { p.topk_weights = p.x; }, GEMM8_BAD_VALUE,
        "topk_weights is set, but a gated MLP has no routing"}});
}

TEST_P(StackCalls, ActivationsRefuse) {
  ExpertRun run(*this, kLayer);
  expect_refusals_of<gemm8_expert_args>(
      run, "moe", gemm8_moe,
      {{[](auto& p) { p.gating = 3; }, GEMM8_UNSUPPORTED, "gating is 3"},
       {[](auto& p) { p.gating = GEMM8_UNGATED; }, GEMM8_BAD_VALUE,
        "w2 is [3, 32, 16], but w13 is [3, 32, 32]: expected [3, 32, 32]"},
       {[](auto& p) { p.gating = GEMM8_UNGATED, p.limit = 7; }, GEMM8_BAD_VALUE, "limit is set, but there is no gate"},
       {[](auto& p) { p.gating = GEMM8_UNGATED, p.beta = 1; }, GEMM8_BAD_VALUE, "beta is set, but there is no gate"},
       {[](auto& p) { p.activation = GEMM8_SITU, p.beta = 1; }, GEMM8_BAD_VALUE,
        "beta is set, but the function is situ"},
       {[](auto& p) { p.activation = GEMM8_GELU, p.alpha = 2; }, GEMM8_BAD_VALUE,
        "alpha is set, but the function is not silu"},
       {[](auto& p) { p.softcap = 2; }, GEMM8_BAD_VALUE, "softcap is set, but the function is not situ"},
       {[](auto& p) { p.limit = -1; }, GEMM8_BAD_VALUE, "limit is -1"},
       {[](auto& p) { p.beta = INFINITY; }, GEMM8_BAD_VALUE, "beta is inf"},
       {[](auto& p) { p.scale_hidden = p.topk_weights; }, GEMM8_BAD_VALUE, "scale_hidden is set, but experts"}});
}

TEST_P(StackCalls, NormsRefuse) {
  LinearRun run(*this, {.m = 5, .n = 16, .k = 32, .norm = {Start::kResidual}});
  expect_refusals_of<gemm8_product_args>(
      run, "linear", gemm8_linear,
      {{[](auto& p) { p.norm.weight = {}; }, GEMM8_BAD_TYPE, "norm.weight is absent"},
       {[](auto& p) { p.norm.weight.type = GEMM8_FLOAT16; }, GEMM8_BAD_TYPE,
        "norm.weight has type float16: expected bfloat16"},
       {[](auto& p) { p.norm.sum = {}; }, GEMM8_BAD_TYPE, "sum is absent"},
       {[](auto& p) { p.norm.residual = {}; }, GEMM8_BAD_TYPE, "residual is absent"},
       {[](auto& p) { p.norm.sum = p.a; }, GEMM8_BAD_VALUE, "sum overlaps a"},
       {[](auto& p) { p.norm.sum = p.norm.residual = p.a; }, GEMM8_BAD_VALUE, "residual overlaps a"},
       {[](auto& p) { p.norm.sum.data = p.norm.residual.data, p.norm.sum.strides[0] = 33; }, GEMM8_BAD_VALUE,
        "sum overlaps residual"},
       {[](auto& p) { p.norm.sum.data = p.out.data; }, GEMM8_BAD_VALUE, "out overlaps sum"},
       {[](auto& p) { p.norm.epsilon = -1; }, GEMM8_BAD_VALUE, "epsilon is -1"},
       {[](auto& p) { p.norm.offset = INFINITY; }, GEMM8_BAD_VALUE, "offset is inf"},
       {[](auto& p) { p.scale_a.cell_rows = GEMM8_WHOLE; }, GEMM8_UNSUPPORTED,
        "scale_a is dynamic and by tensor: with a norm"}});

  SmallProduct product(device(), 5, 16, 32);
  product.args.norm = run.args.norm;
  EXPECT_TRUE(refused(gemm8_scaled_mm(&product.args), GEMM8_BAD_TYPE, "scaled_mm: norm is set, but a holds codes"));
}

TEST_P(StackCalls, RoutersRefuse) {
  ExpertCase layer = kLayer;
  layer.experts = 6, layer.router = {.logits = Logits::kOrdinary, .correction_bias = GEMM8_FLOAT32};
  ExpertRun run(*this, layer);
  expect_refusals_of<gemm8_expert_args>(
      run, "moe", gemm8_moe,
      {{[](auto& p) { p.topk_weights = p.x; }, GEMM8_BAD_VALUE, "topk_weights is set, but so is router"},
       {[](auto& p) { p.router.weight = p.x; }, GEMM8_BAD_VALUE, "router.logits is set, but so is router.weight"},
       {[](auto& p) { p.router.bias = p.router.correction_bias; }, GEMM8_BAD_VALUE,
        "router.bias is set, but the router has no weight"},
       {[](auto& p) { p.router.logits.sizes[0] = 4; }, GEMM8_BAD_VALUE, "router.logits is [4, 6], but x is [5, 32]"},
       {[](auto& p) { p.router.logits.sizes[1] = 1025, p.router.logits.strides[1] = 0; }, GEMM8_BAD_VALUE,
        "router.logits is [5, 1025]: expected 1 to 1024 experts"},
       {[](auto& p) { p.router.top_k = 0; }, GEMM8_BAD_VALUE, "router.top_k is 0: expected 1 to 6"},
       {[](auto& p) { p.router.groups = 3, p.router.top_k = 3; }, GEMM8_BAD_VALUE,
        "router.top_k is 3: expected 1 to 2"},
       {[](auto& p) { p.router.groups = 33; }, GEMM8_BAD_VALUE, "router.groups is 33: expected 1 to 32"},
       {[](auto& p) { p.router.groups = 4; }, GEMM8_BAD_VALUE, "router.groups is 4, but router.logits is [5, 6]"},
       {[](auto& p) { p.router.groups = 6; }, GEMM8_BAD_VALUE, "router.groups is 6, but"},
       {[](auto& p) { p.router.top_groups = 2; }, GEMM8_BAD_VALUE, "router.top_groups is 2: expected 1 to 1"},
       {[](auto& p) { p.router.shared_experts = 31; }, GEMM8_BAD_VALUE,
        "router.shared_experts is 31: expected 0 to 30"},
       {[](auto& p) { p.router.shared_experts = 1; }, GEMM8_BAD_VALUE,
        "w13 holds 6 experts: expected the router's 6 and 1 shared"},
       {[](auto& p) { p.router.shared_experts = p.first_expert = 1; }, GEMM8_BAD_VALUE,
        "router.shared_experts is set, but so is expert_map or first_expert"},
       {[](auto& p) { p.first_expert = 1; }, GEMM8_BAD_VALUE, "w13 holds 6 experts from id 1 on"},
       {[](auto& p) { p.router.scoring = 2; }, GEMM8_UNSUPPORTED, "router.scoring is 2"},
       {[](auto& p) { p.router.scaling_factor = -1; }, GEMM8_BAD_VALUE, "router.scaling_factor is -1"}});
}

TEST_P(StackCalls, GroupedAndBatchedRefuse) {
  GroupedCase problem = small_groups();
  GroupedRun grouped(*this, problem);
  expect_refusals_of<gemm8_grouped_args>(
      grouped, "grouped_mm", gemm8_grouped_mm,
      {{[](auto& p) { p.a.type = GEMM8_INT8; }, GEMM8_BAD_TYPE, "a has type int8, but w has float8_e4m3fn"},
       {[](auto& p) { p.a.sizes[1] = 16; }, GEMM8_BAD_VALUE, "a is [8, 16], but w is [3, 16, 32]"},
       {[](auto& p) { p.offsets = {}; }, GEMM8_BAD_TYPE, "offsets is absent"},
       {[](auto& p) { p.offsets.type = GEMM8_INT64; }, GEMM8_BAD_TYPE, "offsets has type int64: expected int32"},
       {[](auto& p) { p.offsets.sizes[0] = 2; }, GEMM8_BAD_VALUE, "offsets is [2], but w is [3, 16, 32]: expected [3]"},
       {[](auto& p) { p.a.type = p.w.type = GEMM8_INT8, p.w.sizes[2] = 131072; }, GEMM8_BAD_VALUE,
        "w is [3, 16, 131072]: with int8, expected K of at most 131071"},
       {[](auto& p) { p.out.sizes[0] = 7; }, GEMM8_BAD_VALUE, "out is [7, 16], but a is [8, 32] and w is"},
       {[](auto& p) { p.offsets.data = p.out.data; }, GEMM8_BAD_VALUE, "out overlaps offsets"}});

  problem.batch = 3;
  GroupedRun batched(*this, problem);
  expect_refusals_of<gemm8_grouped_args>(
      batched, "batched_mm", gemm8_batched_mm,
      {{[](auto& p) { p.a.sizes[0] = 2; }, GEMM8_BAD_VALUE, "a is [2, 8, 32], but w is [3, 16, 32]"},
       {[](auto& p) { p.offsets = as_vector(p.bias); }, GEMM8_BAD_VALUE, "offsets is set, but the product is batched"},
       {[](auto& p) { p.out.sizes[0] = 2; }, GEMM8_BAD_VALUE,
        "out is [2, 8, 16], but a is [3, 8, 32] and w is [3, 16, 32]: expected [3, 8, 16]"},
       {[](auto& p) { p.out.strides[0] = 127; }, GEMM8_BAD_VALUE,
        "out has shape [3, 8, 16] and strides [127, 16, 1], so elements overlap"}});
}

TEST_P(StackCalls, Mxfp4LayersRefuse) {
  ExpertRun run(*this, with_mxfp4({.tokens = 5, .experts = 3, .top_k = 2, .hidden = 64, .inner = 32}));
  expect_refusals_of<gemm8_expert_args>(
      run, "moe", gemm8_moe,
      {{[](auto& p) { unpack(p.w13, p.scale13); }, GEMM8_BAD_VALUE,
        "w13 is [3, 64, 32] of uint8: expected it and scale13 to be the results of pack_mxfp4"},
       {[](auto& p) { unpack(p.w2, p.scale2); }, GEMM8_BAD_VALUE, "w2 is [3, 64, 16] of uint8: expected it and scale2"},
       {[](auto& p) { p.w13.sizes[2] = 528; }, GEMM8_BAD_VALUE, "w13 is [3, 64, 32], but x is [5, 64]"},
       {[](auto& p) { p.w2.strides[1] += 8; }, GEMM8_BAD_VALUE, "w2 is [3, 2, 528] of packed weights"},
       {[](auto& p) { p.x.type = GEMM8_INT8; }, GEMM8_BAD_TYPE,
        "x has type int8, but w13 is MXFP4: expected float8_e4m3fn"},
       {[](auto& p) { p.w2.type = GEMM8_FLOAT8_E4M3, p.w2.sizes[1] = 64, p.w2.sizes[2] = 32, p.w2.strides[1] = 0; },
        GEMM8_BAD_TYPE, "w2 has type float8_e4m3fn, but w13 has mxfp4"},
       {[](auto& p) { p.w13.type = GEMM8_INT8, p.w13.sizes[1] = p.w13.sizes[2] = 64, p.w13.strides[1] = 0; },
        GEMM8_BAD_TYPE, "w2 has type mxfp4, but w13 has int8"},
       {[](auto& p) { p.out.data = static_cast<char*>(p.w2.data) + 2500; }, GEMM8_BAD_VALUE, "out overlaps w2"}});
  EXPECT_TRUE(refused(gemm8_mlp(&run.args), GEMM8_BAD_TYPE, "mlp: w13 has type uint8: expected float8_e4m3fn or int8"));
}

TEST_P(StackCalls, Mxfp4ProductsRefuse) {
  GroupedRun run(*this, with_mxfp4({.m = 8, .n = 40, .k = 64, .ends = {2, 2, 8}}));
  const std::string unpacked = "w is [3, 2, 1056] of uint8: expected it and scale_w to be the results of pack_mxfp4";
  const std::string misaligned =
      "w is [3, 2, 1056] of packed weights: expected its rows to be contiguous, and to start on 16 bytes";
  expect_refusals_of<gemm8_grouped_args>(
      run, "grouped_mm", gemm8_grouped_mm,
      {{[](auto& p) { unpack(p.w, p.scale_w); }, GEMM8_BAD_VALUE, "w is [3, 40, 32] of uint8: expected it and scale_w"},
       {[](auto& p) { p.scale_w.values.sizes[1] = 32; }, GEMM8_BAD_VALUE, unpacked},
       {[](auto& p) { p.scale_w.cell_cols = 128; }, GEMM8_BAD_VALUE, unpacked},
       {[](auto& p) { p.scale_w.values.sizes[0] = 2; }, GEMM8_BAD_VALUE, "scale_w is [2, 40, 1], but w is [3, 40, 64]"},
       {[](auto& p) { p.w.data = static_cast<char*>(p.w.data) - 8; }, GEMM8_BAD_VALUE, misaligned},
       {[](auto& p) { p.w.strides[0] -= 8; }, GEMM8_BAD_VALUE, misaligned},
       {[](auto& p) { p.w.strides[1] -= 8; }, GEMM8_BAD_VALUE, misaligned},
       {[](auto& p) { p.w.strides[2] = 0; }, GEMM8_BAD_VALUE, misaligned},
       {[](auto& p) { p.w.type = GEMM8_UINT8 + 1; }, GEMM8_BAD_TYPE, "w has type "},
       {[](auto& p) { p.a.sizes[1] = 32; }, GEMM8_BAD_VALUE, "a is [8, 32], but w is [3, 40, 64]"},
       {[](auto& p) { p.a.type = GEMM8_INT8; }, GEMM8_BAD_TYPE,
        "a has type int8, but w is MXFP4: expected float8_e4m3fn"}});

  GroupedRun batched(*this, {.m = 8, .n = 40, .k = 64, .batch = 3});
  batched.args.w = run.args.w;
  EXPECT_TRUE(refused(gemm8_batched_mm(&batched.args), GEMM8_BAD_TYPE, "batched_mm: w has type uint8"));
  SmallProduct dense(device(), 8, 40, 64, GEMM8_FLOAT8_E4M3);
  dense.args.w.type = GEMM8_UINT8;
  EXPECT_TRUE(refused(gemm8_scaled_mm(&dense.args), GEMM8_BAD_TYPE, "scaled_mm: w has type uint8"));
}

template <class Run>
void expect_tuning(Run&& run, Plan& plan) {
  run.args.plan = plan.get();
  EXPECT_EQ(candidates(run.args)[0].chosen, GEMM8_CHOSEN_BY_ESTIMATE);
  const gemm8_tuning tuning = plan.tune(run.args, 0.05);
  ASSERT_NE(tuning.kernel, nullptr);
  EXPECT_EQ(tuning.rejected, 0);
  EXPECT_EQ(plan.tune(run.args).kernel, nullptr);

  const Plan loaded = Plan::deserialize(plan.serialize());
  run.args.plan = loaded.get();
  EXPECT_STREQ(candidates(run.args)[0].name, tuning.kernel);
  EXPECT_EQ(candidates(run.args)[0].chosen, GEMM8_CHOSEN_BY_PLAN);
  run.check({});
}

// One plan takes them all, so each problem must have an entry of its own.
TEST_P(StackCalls, TuningEntersEachProblem) {
  Plan plan;
  const WeightLayout reversed{Layout::kReversed, Layout::kTransposed, Layout::kEveryOther, 1};
  std::vector<ExpertCase> layers(10, {.tokens = 20, .experts = 4, .top_k = 2, .hidden = 256, .inner = 128});
  layers[1].experts = 5, layers[1].map = GEMM8_INT64;
  layers[2].top_k = 3, layers[2].first_expert = 9;
  layers[3].top_k = 0;
  layers[4].cell2 = kPerBlock;
  layers[5].input = Input::kCodes;
  layers[6].layout13 = layers[6].layout2 = reversed, layers[6].bias13 = layers[6].bias2 = GEMM8_FLOAT16;
  layers[7].top_k = 0, layers[7].norm = {Start::kInPlace}, layers[7].scale_hidden = true;
  layers[8].formula.gating = GEMM8_UNGATED, layers[8].inner = 256;
  layers[9].top_k = 1, layers[9].router = {Logits::kFromWeight}, layers[9].norm = {Start::kResidual, 1};
  for (const Start start : {Start::kPlain, Start::kResidual}) {
    for (const LinearCase& layer : in_each_linear_scheme({.m = 4, .n = 256, .k = 512, .norm = {start}})) {
      expect_tuning(LinearRun(*this, layer), plan);
    }
  }
  for (const ExpertCase& layer : layers) expect_tuning(ExpertRun(*this, layer), plan);

  std::vector<GroupedCase> products(4, small_groups());
  products[1].ends.push_back(8);
  products[2].batch = 3;
  products[3].batch = 3, products[3].layout_a = products[3].layout_w = reversed;
  for (const GroupedCase& problem : products) expect_tuning(GroupedRun(*this, problem), plan);

  // Release 0.1.0 knows neither "groups" nor the operators, but it matches no entry with an unknown option.
  EXPECT_NE(
      plan.serialize().find(R"("options": ["moe"], "aligned": true, "groups": 4, "top_k": 3, "n": 256, "k": 256)"),
      std::string::npos);
  SmallProduct dense(device(), 8, 16, 32, GEMM8_FLOAT8_E4M3);
  dense.args.out.type = GEMM8_BFLOAT16;
  dense.args.plan = plan.get();
  EXPECT_EQ(candidates(dense.args)[0].chosen, GEMM8_CHOSEN_BY_ESTIMATE);
}

// The FP8 problems have the same sides and row scales, so only the weights' type tells their entries apart.
TEST_P(StackCalls, TuningEntersMxfp4ProblemsApartFromFp8) {
  Plan plan;
  const WeightLayout spaced{Layout::kPadded, Layout::kEveryOther, Layout::kDense, 1};
  for (const int64_t tokens : {2, 200}) {
    ExpertCase layer{.tokens = tokens, .experts = 4, .top_k = 2, .hidden = 288, .inner = 96, .cell_x = kPerGroup};
    if (tokens == 2) layer.layout13 = layer.layout2 = spaced;
    expect_tuning(ExpertRun(*this, layer), plan);
    expect_tuning(ExpertRun(*this, with_mxfp4(layer)), plan);
  }
  for (const int64_t n : {5, 264}) {
    const GroupedCase problem{.m = 90, .n = n, .k = 160, .ends = {2, 2, 90}, .cell_a = kPerGroup};
    expect_tuning(GroupedRun(*this, problem), plan);
    expect_tuning(GroupedRun(*this, with_mxfp4(problem)), plan);
  }
  EXPECT_NE(plan.serialize().find("mxfp4"), std::string::npos);
}

}  // namespace
}  // namespace gemm8::test
