// Bad input gets a status and a message that names the operator, the argument, its value and the need.
#include <cmath>

#include "support/device_test.hpp"
#include "support/small_product.hpp"

namespace gemm8::test {
namespace {

void* moved(void* data, int64_t bytes) { return static_cast<std::byte*>(data) + bytes; }

GEMM8_ON_EACH_DEVICE(Refusal);

TEST_P(Refusal, ScaledMm) {
  SmallProduct product(device(), 8, 16, 32);
  expect_refusals<gemm8_product_args>(
      "scaled_mm", gemm8_scaled_mm, product.args,
      {{[](auto& p) { p.size = 0; }, GEMM8_BAD_VALUE, "args->size is 0: expected the struct's sizeof"},
       {[](auto& p) { p.size = SIZE_MAX; }, GEMM8_BAD_VALUE, "args->size is 18446744073709551615"},
       {[](auto& p) { p.a.type = GEMM8_FLOAT16; }, GEMM8_BAD_TYPE,
        "a has type float16: expected float8_e4m3fn or int8"},
       {[](auto& p) { p.a.type = GEMM8_FLOAT8_E4M3; }, GEMM8_BAD_TYPE, "a has type float8_e4m3fn, but w has int8"},
       {[](auto& p) { p.w.type = -7; }, GEMM8_BAD_TYPE, "w has type -7"},
       {[](auto& p) { p.out.type = GEMM8_INT32; }, GEMM8_BAD_TYPE,
        "out has type int32: expected float32, float16 or bf"},
       {[](auto& p) { p.bias.type = GEMM8_ABSENT; }, GEMM8_BAD_TYPE, "bias is absent, or has no type"},
       {[](auto& p) { p.scale_a = {}; }, GEMM8_BAD_TYPE, "scale_a is absent"},
       {[](auto& p) { p.a.rank = 99; }, GEMM8_BAD_VALUE, "a has rank 99: expected 2"},
       {[](auto& p) { p.w.sizes[1] = 48; }, GEMM8_BAD_VALUE, "a is [8, 32], but w is [16, 48]"},
       {[](auto& p) { p.out.sizes[0] = 7; }, GEMM8_BAD_VALUE, "out is [7, 16], but a is [8, 32] and w is [16, 32]"},
       {[](auto& p) { p.bias.sizes[0] = 15; }, GEMM8_BAD_VALUE, "bias is [15], but w is [16, 32]: expected [16]"},
       {[](auto& p) { p.scale_a.values.sizes[0] = 5; }, GEMM8_BAD_VALUE,
        "scale_a is [5, 1], but a is [8, 32]: expected [8, 1]"},
       {[](auto& p) { p.scale_w.cell_rows = 0; }, GEMM8_BAD_VALUE, "scale_w has cells of 0 x -1"},
       {[](auto& p) { p.scale_w.cell_cols = 32; }, GEMM8_UNSUPPORTED, "scale_w has cells of 1 x 32"},
       {[](auto& p) { p.scale_w.layout = 1; }, GEMM8_UNSUPPORTED, "scale_w has layout 1"},
       {[](auto& p) { p.a.sizes[0] = -1; }, GEMM8_BAD_VALUE, "a is [-1, 32]: expected sides from 0 to 2147482624"},
       {[](auto& p) { p.w.sizes[0] = INT32_MAX; }, GEMM8_BAD_VALUE, "w is [2147483647, 32]: expected sides"},
       {[](auto& p) { p.a.sizes[0] = p.a.sizes[1] = 1 << 30; }, GEMM8_BAD_VALUE,
        "a is [1073741824, 1073741824]: expected at most 2^48"},
       {[](auto& p) { p.a.strides[0] = INT64_MIN; }, GEMM8_BAD_VALUE,
        "a has shape [8, 32] and strides [-9223372036854775808, 1]"},
       {[](auto& p) { p.a.strides[0] = int64_t{1} << 50; }, GEMM8_BAD_VALUE,
        "a has shape [8, 32] and strides [1125899906842624, 1]"},
       {[](auto& p) { p.a.sizes[1] = p.w.sizes[1] = 131072; }, GEMM8_BAD_VALUE,
        "w is [16, 131072]: with int8, expected K of at most 131071"},
       {[](auto& p) { p.w.data = nullptr; }, GEMM8_BAD_VALUE, "w is [16, 32], but its data is null"},
       {[](auto& p) { p.out.data = moved(p.out.data, 2); }, GEMM8_BAD_VALUE, "out has its data at 0x"},
       {[](auto& p) { p.out.strides[0] = 15; }, GEMM8_BAD_VALUE,
        "out has shape [8, 16] and strides [15, 1], so elements overlap"},
       {[](auto& p) { p.out.strides[1] = 0; }, GEMM8_BAD_VALUE, "out has shape [8, 16] and strides [16, 0], so"},
       {[](auto& p) { p.bias.data = moved(p.out.data, 64); }, GEMM8_BAD_VALUE, "out overlaps bias"},
       {[](auto& p) { p.a.data = moved(p.out.data, 8 * 16 * 4 - 1); }, GEMM8_BAD_VALUE, "out overlaps a"},
       {[](auto& p) { p.w.device = cuda(5); }, GEMM8_BAD_VALUE, "w is on cuda:5, but a is on c"},
       {[](auto& p) { p.a.device = {}; }, GEMM8_BAD_VALUE, "a has device kind 0 and index 0"},
       {[](auto& p) { p.options = 8; }, GEMM8_UNSUPPORTED, "options is 8"},
       {[](auto& p) { p.limits.amax_limit = 1; }, GEMM8_BAD_VALUE, "amax_limit is set, but the call computes no scale"},
       {[](auto& p) { p.kernel = "no-such-kernel"; }, GEMM8_BAD_VALUE, "kernel is 'no-such-kernel', which "}});
  EXPECT_TRUE(product.is_untouched());
  ASSERT_EQ(refusal(gemm8_scaled_mm(&product.args)), "");
  EXPECT_TRUE(product.is_right());
}

TEST_P(Refusal, Linear) {
  SmallProduct product(device(), 8, 16, 32);
  Tensor x = filled(GEMM8_FLOAT32, 8, 32, 1);  // which no GEMM quantizes by itself, so that the call needs a workspace
  product.args.a = x.input_on(device());
  const gemm8_scales static_scales = std::exchange(product.args.scale_a, {});
  expect_refusals<gemm8_product_args>(
      "linear", gemm8_linear, product.args,
      {{[](auto& p) { p.a.type = GEMM8_INT8; }, GEMM8_BAD_TYPE, "a has type int8: expected float32"},
       {[](auto& p) { p.queue.workspace_bytes = workspace_bytes(p) - 1; }, GEMM8_SMALL_WORKSPACE, "workspace has "},
       {[](auto& p) { p.queue.workspace = nullptr; }, GEMM8_BAD_VALUE, "workspace is null"},
       {[](auto& p) { p.w.data = p.queue.workspace; }, GEMM8_BAD_VALUE, "workspace overlaps w"},
       {[](auto& p) { p.limits.amax_limit = -1; }, GEMM8_BAD_VALUE, "amax_limit is -1"},
       {[](auto& p) { p.limits.min_scale = INFINITY; }, GEMM8_BAD_VALUE, "min_scale is inf"},
       {[](auto& p) { p.limits.amax_limit_tensor = p.bias; }, GEMM8_BAD_VALUE,
        "amax_limit_tensor is [16]: expected one element"},
       {[](auto& p) {
          p.limits = {1, 0, p.bias};
        },
        GEMM8_BAD_VALUE, "amax_limit is set, but so is amax_limit_tensor"},
       {[](auto& p) {
          p.scale_a = {{}, 128, 128}, p.options = GEMM8_BATCH_INVARIANT;
        },
        GEMM8_BAD_VALUE, "scale_a is dynamic and by block, so rows depend on each other"}});
  EXPECT_TRUE(product.is_untouched());
  product.args.scale_a = static_scales;
  ASSERT_EQ(refusal(gemm8_linear(&product.args)), "");
  EXPECT_TRUE(product.is_right());
}

TEST_P(Refusal, Quantize) {
  Tensor x = filled(GEMM8_FLOAT16, 4, 200, 1);
  Tensor codes(GEMM8_INT8, 4, 200);
  Tensor scales(GEMM8_FLOAT32, 4, 2);
  QuantizeArgs args;
  args.x = x.input_on(device());
  args.codes = codes.result_on(device());
  args.scales = {scales.result_on(device()), 1, 128};
  static constexpr auto kNormalize = [](gemm8_quantize_args& q) {
    q.producer = GEMM8_PRODUCER_RMS_NORM;
    q.norm_weight = tensor(q.x.data, q.x.type, q.x.device, {200});
  };
  expect_refusals<gemm8_quantize_args>(
      "quantize", gemm8_quantize, args,
      {{[](auto& q) { q.codes.sizes[1] = 199; }, GEMM8_BAD_VALUE, "codes is [4, 199], but x is [4, 200]"},
       {[](auto& q) { q.codes.data = q.x.data; }, GEMM8_BAD_VALUE, "codes overlaps x"},
       {[](auto& q) { q.scales.values.data = q.codes.data; }, GEMM8_BAD_VALUE, "scales overlaps codes"},
       {[](auto& q) { q.scales.values.strides[0] = 0; }, GEMM8_BAD_VALUE, "scales has shape [4, 2] and strides [0, 1]"},
       {[](auto& q) { q.scales.cell_rows = 128; }, GEMM8_BAD_VALUE,
        "scales is [4, 2], but x is [4, 200]: expected [1, 2] for block"},
       {[](auto& q) { q.limits.amax_limit = NAN; }, GEMM8_BAD_VALUE, "amax_limit is nan"},
       {[](auto& q) { q.static_scales = 2; }, GEMM8_BAD_VALUE, "static_scales is 2"},
       {[](auto& q) { q.static_scales = 1, q.limits.min_scale = 1; }, GEMM8_BAD_VALUE, "min_scale is set"},
       {[](auto& q) { q.producer = 3; }, GEMM8_UNSUPPORTED, "producer is 3"},
       {[](auto& q) { q.up = q.x; }, GEMM8_BAD_VALUE, "up is set, but the producer is not SILU_MUL"},
       {[](auto& q) { q.epsilon = 1e-5; }, GEMM8_BAD_VALUE, "epsilon is set"},
       {[](auto& q) { q.producer = GEMM8_PRODUCER_SILU_MUL; }, GEMM8_BAD_TYPE,
        "up is absent, or has no type: expected float16"},
       {[](auto& q) { kNormalize(q), q.epsilon = -1; }, GEMM8_BAD_VALUE, "epsilon is -1"},
       {[](auto& q) { kNormalize(q), q.residual = q.x; }, GEMM8_BAD_VALUE, "residual overlaps x"},
       {[](auto& q) { kNormalize(q), q.scales.cell_rows = 128, q.scales.values.sizes[0] = 1; }, GEMM8_UNSUPPORTED,
        "scales are dynamic and by block"}});
  codes.download();
  EXPECT_EQ(codes.image(), Tensor(GEMM8_INT8, 4, 200).image());
}

TEST_P(Refusal, LookUps) {
  Tensor table = filled(GEMM8_INT8, 5, 8, 1);
  Tensor scale = filled(GEMM8_FLOAT32, 1, 1, 1);
  Tensor ids = filled(GEMM8_INT32, 1, 3, 0);
  Tensor out(GEMM8_FLOAT16, 3, 8);
  EmbeddingArgs args;
  args.table = table.input_on(device());
  args.scales = {scale.input_on(device()), GEMM8_WHOLE, GEMM8_WHOLE};
  args.ids = as_vector(ids.input_on(device()));
  args.out = out.result_on(device());
  expect_refusals<gemm8_embedding_args>(
      "embedding", gemm8_embedding, args,
      {{[](auto& e) { e.ids.type = GEMM8_FLOAT32; }, GEMM8_BAD_TYPE, "ids has type float32: expected int32 or int64"},
       {[](auto& e) { e.ids.sizes[0] = 2; }, GEMM8_BAD_VALUE, "out is [3, 8], but ids is [2] and table is [5, 8]"},
       {[](auto& e) { e.ids.data = e.out.data; }, GEMM8_BAD_VALUE, "out overlaps ids"},
       {[](auto& e) { e.scales = {}; }, GEMM8_BAD_TYPE, "scales is absent"},
       {[](auto& e) { e.table.type = GEMM8_FLOAT16; }, GEMM8_BAD_VALUE, "scales is set, but table holds floats"}});

  const gemm8_dequantize_args too_short{sizeof too_short, {}, args.table, args.scales, args.out};
  EXPECT_TRUE(refused(gemm8_dequantize(&too_short), GEMM8_BAD_VALUE, "dequantize: out is [3, 8], but codes is [5, 8]"));
  out.download();
  EXPECT_EQ(out.image(), Tensor(GEMM8_FLOAT16, 3, 8).image());
}

TEST_P(Refusal, NamesTheFirstIdOutsideTheVocabulary) {
  for (const gemm8_type type : {GEMM8_INT32, GEMM8_INT64}) {
    for (const Layout layout : {Layout::kDense, Layout::kEveryOther, Layout::kReversed}) {
      Tensor ids(type, 1, 300000, layout);
      ids.fill([](int64_t, int64_t position) {
        return position == 299998 ? 10 : position == 299999 ? -1 : position % 10;
      });
      gemm8_tensor list = as_vector(ids.input_on(device()));
      EXPECT_TRUE(
          refused(gemm8_check_ids(&list, 10, nullptr), GEMM8_BAD_VALUE, "check_ids: ids has 10 at position 299998"));
      EXPECT_TRUE(
          refused(gemm8_check_ids(&list, 11, nullptr), GEMM8_BAD_VALUE, "check_ids: ids has -1 at position 299999"));
      list.sizes[0] = 299998;
      EXPECT_EQ(refusal(gemm8_check_ids(&list, 10, nullptr)), "");
    }
  }
}

TEST_P(Refusal, AForcedKernelThatCannotRunSaysWhy) {
  SmallProduct product(device(), 8, 16, 32);
  for (const gemm8_candidate& row : candidates(product.args)) {
    if (row.declined == nullptr) continue;
    product.args.kernel = row.name;
    EXPECT_TRUE(
        refused(gemm8_scaled_mm(&product.args), GEMM8_BAD_VALUE,
                std::string("scaled_mm: kernel is '") + row.name + "', which cannot run this call: " + row.declined));
  }
  EXPECT_TRUE(product.is_untouched());
}

TEST_P(Refusal, ALongerStructPassesUntilItUsesANewField) {
  SmallProduct product(device(), 8, 16, 32);
  struct {
    gemm8_product_args known;
    int64_t appended[3];
  } later{product.args, {0, 0, 1}};
  later.known.size = sizeof later;
  EXPECT_TRUE(refused(gemm8_scaled_mm(&later.known), GEMM8_UNSUPPORTED, "scaled_mm: args sets a field at byte"));
  EXPECT_TRUE(product.is_untouched());
  later.appended[2] = 0;
  ASSERT_EQ(refusal(gemm8_scaled_mm(&later.known)), "");
  EXPECT_TRUE(product.is_right());
}

TEST(Abi, AMissingGpuIsAStatus) {
  SmallProduct product(cpu(), 8, 16, 32);
  ProductArgs& args = product.args;
  for (gemm8_tensor* tensor : {&args.a, &args.w, &args.scale_a.values, &args.scale_w.values, &args.bias, &args.out}) {
    tensor->device = cuda(4000);
  }
  EXPECT_TRUE(refused(gemm8_scaled_mm(&args), GEMM8_NO_DEVICE, "scaled_mm: "));
}

TEST(Abi, NullPointersAreRefused) {
  const SmallProduct product(cpu(), 1, 1, 1);
  const Plan plan;
  size_t bytes = 0;
  for (const gemm8_status status :
       {gemm8_product_workspace(&product.args, nullptr), gemm8_product_workspace(nullptr, &bytes),
        gemm8_product_candidates(&product.args, nullptr, nullptr), gemm8_quantize_workspace(nullptr, &bytes),
        gemm8_dequantize(nullptr), gemm8_check_ids(nullptr, 1, nullptr), gemm8_plan_create(nullptr),
        gemm8_plan_load(nullptr, "plan.json"), gemm8_plan_load(plan.get(), nullptr),
        gemm8_plan_save(plan.get(), nullptr), gemm8_plan_deserialize(plan.get(), nullptr, 1),
        gemm8_plan_serialize(plan.get(), nullptr, &bytes), gemm8_tune(&product.args, nullptr, nullptr),
        gemm8_tune(nullptr, plan.get(), nullptr), gemm8_info(nullptr)}) {
    EXPECT_EQ(status, GEMM8_BAD_VALUE);
  }
  gemm8_plan_destroy(nullptr);
  EXPECT_TRUE(refused(gemm8_set_threads(-1), GEMM8_BAD_VALUE, "set_threads: threads is -1"));
}

// Where the last field of the first release lies. A change here breaks every program that was built before it.
TEST(Abi, FieldsStayWhereTheyAre) {
  EXPECT_EQ(sizeof(gemm8_tensor), 88);
  EXPECT_EQ(sizeof(gemm8_scales), 112);
  EXPECT_EQ(sizeof(gemm8_scale_limits), 96);
  EXPECT_EQ(sizeof(gemm8_queue), 24);
  EXPECT_EQ(offsetof(gemm8_quantize_args, epsilon), 688);
  EXPECT_EQ(offsetof(gemm8_dequantize_args, out), 232);
  EXPECT_EQ(offsetof(gemm8_product_args, plan), 720);
  EXPECT_EQ(offsetof(gemm8_embedding_args, first_id), 408);
  EXPECT_EQ(offsetof(gemm8_candidate, chosen), 32);
  EXPECT_EQ(offsetof(gemm8_tuning, rejected), 52);
}

}  // namespace
}  // namespace gemm8::test
