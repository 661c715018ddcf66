#include "api/expert_call.hpp"

#include "api/options.hpp"
#include "core/names.hpp"
#include "runtime/plan_file.hpp"

namespace gemm8::impl {

ExpertCall::ExpertCall(const gemm8_expert_args* args, bool routed, Purpose purpose)
    : args_(size_checked("args", args)), operands_(purpose), device_(read(routed)) {}

gemm8_device ExpertCall::read(bool routed) {
  const NamedMatrix x = operands_.matrix("x", args_.x, kFloats | kCodes);
  layer_.x = x;
  read_experts(x, routed);
  read_input_scales(x);
  if (routed) {
    read_routing(x);
  } else {
    const char* reason = "a gated MLP has no routing";
    expect_absent("topk_ids", is_present(args_.topk_ids), reason);
    expect_absent("topk_weights", is_present(args_.topk_weights), reason);
    expect_absent("expert_map", is_present(args_.expert_map), reason);
    expect_absent("first_expert", args_.first_expert != 0, reason);
  }
  layer_.out = operands_.matrix_like("out", args_.out, kFloats, x, Access::kWrite);

  if (args_.activation != GEMM8_SILU && args_.activation != GEMM8_GELU_TANH) {
    fail(GEMM8_UNSUPPORTED, "activation is ", args_.activation, ": expected GEMM8_SILU or GEMM8_GELU_TANH");
  }
  layer_.activation = args_.activation == GEMM8_SILU ? Activation::kSilu : Activation::kGeluTanh;
  const bool block_scaled =
      layer_.scale_x.block_scaled() || layer_.w13.scales.block_scaled() || layer_.w2.scales.block_scaled();
  set_options(layer_, args_.options, layer_.w13.w.type, block_scaled, operands_.device());
  // Even with exact sums, kernels may differ in how finely they quantize the hidden values.
  layer_.batch_invariant = (args_.options & GEMM8_BATCH_INVARIANT) != 0;
  return operands_.device();
}

void ExpertCall::read_experts(const NamedMatrix& x, bool routed) {
  const auto [w13, first] =
      read_weights(operands_, {"w13", "scale13", "bias13"}, args_.w13, args_.scale13, args_.bias13, routed);
  if (is_code(x.type) && x.type != w13.type) {
    fail(GEMM8_BAD_TYPE, "x has type ", name_of(x.type), ", but w13 has ", name_of(w13.type), ": expected the same");
  }
  if (w13.cols != x.cols || w13.rows == 0 || w13.rows % 2 != 0) {
    fail(GEMM8_BAD_VALUE, w13, ", but ", x, ": expected [", routed ? "E, " : "", "2 I, ", x.cols,
         "] with I of at least 1");
  }
  const auto [w2, second] =
      read_weights(operands_, {"w2", "scale2", "bias2"}, args_.w2, args_.scale2, args_.bias2, routed);
  if (w2.type != w13.type) {
    fail(GEMM8_BAD_TYPE, "w2 has type ", name_of(w2.type), ", but w13 has ", name_of(w13.type), ": expected the same");
  }
  if (w2.count != w13.count || w2.rows != w13.cols || w2.cols != w13.rows / 2) {
    fail(GEMM8_BAD_VALUE, w2, ", but ", w13, ": expected [", routed ? concat(w13.count, ", ") : "", w13.cols, ", ",
         w13.rows / 2, "]");
  }
  layer_.w13 = first;
  layer_.w2 = second;
  layer_.routing.experts = w13.count;
}

void ExpertCall::read_input_scales(const NamedMatrix& x) {
  const gemm8_scales& scales = args_.scale_x;
  layer_.dynamic = is_float(x.type) && !is_present(scales.values);
  if (!layer_.dynamic) {
    layer_.scale_x = operands_.scales("scale_x", scales, x);
    return;
  }
  const Granularity granularity = dynamic_granularity("scale_x", scales, layer_.w13.scales);
  if (granularity != Granularity::kRow && granularity != Granularity::kGroup) {
    fail(GEMM8_BAD_VALUE, "scale_x is dynamic and by ", name_of(granularity),
         ", so tokens would depend on each other: expected row or group scales, or static ones");
  }
  layer_.scale_x.granularity = granularity;
}

void ExpertCall::read_routing(const NamedMatrix& x) {
  Routing& routing = layer_.routing;
  const NamedMatrix ids = operands_.matrix("topk_ids", args_.topk_ids, kIds);
  if (ids.rows != x.rows || ids.cols == 0) {
    fail(GEMM8_BAD_VALUE, ids, ", but ", x, ": expected [", x.rows, ", k] with k of at least 1");
  }
  if (ids.rows * ids.cols > kMaxSide) fail(GEMM8_BAD_VALUE, ids, ": expected at most ", kMaxSide, " ids");
  routing.ids = ids;
  routing.weights = operands_.matrix_like("topk_weights", args_.topk_weights, kFloats, ids);
  if (args_.first_expert < 0) fail(GEMM8_BAD_VALUE, "first_expert is ", args_.first_expert, ": expected 0 or more");
  routing.first_expert = args_.first_expert;
  if (!is_present(args_.expert_map)) return;
  expect_absent("first_expert", args_.first_expert != 0, "so is expert_map");
  routing.expert_map = operands_.vector("expert_map", args_.expert_map, kIds);
  routing.mapped_ids = args_.expert_map.sizes[0];
}

ChoiceFor<ExpertLayer> ExpertCall::choose() const {
  return select(layer_, table(), device_.hardware, args_.kernel, args_.plan != nullptr ? args_.plan : startup_plan());
}

void ExpertCall::run() {
  const auto choice = choose();
  if (!is_empty()) {
    std::byte* workspace = operands_.workspace(args_.queue, choice.workspace_bytes);
    choice.kernel->launch(layer_, {device_.hardware, args_.queue.stream, workspace});
  } else if (layer_.tokens() > 0 && layer_.hidden() > 0) {
    // A shard without experts adds zeros, which is what a table without rows gives for any id.
    Lookup zeros;
    zeros.ids = {layer_.routing.ids.data, layer_.routing.ids.type, 0};
    zeros.table = zeros.out = layer_.out;
    zeros.table.rows = 0;
    device_.backend.look_up(zeros, {device_.hardware, args_.queue.stream, nullptr});
  }
}

}  // namespace gemm8::impl
