// The operators on stacks of weights. Each reads the arguments that gemm8/_native.py lists for it.
#include <algorithm>
#include <array>

#include "products.hpp"

namespace gemm8::python {
namespace {

constexpr Presence kOptional = Presence::kOptional;

// ---- MXFP4 ----

void pack_mxfp4(Call& call) {
  const Array blocks(call, "blocks", kBytes);
  const Array exponents(call, "exponents", kBytes);
  const Array out(call, "out", kBytes);
  const Array out_scale(call, "out_scale", kFloat32);
  expect_one_device(blocks, {&exponents, &out, &out_scale});
  blocks.expect_rank(3, "[E, R, K / 2]");
  exponents.expect_rank(3, "[E, R, K / 32]");
  out.expect_rank(3, "[E, ceil(R / 32), 33 K / 2]");
  out_scale.expect_rank(3, "[E, R, 1]");
  const gemm8_pack_args args{sizeof args,  call.queue(blocks.device()), blocks.tensor(), exponents.tensor(),
                             out.tensor(), out_scale.tensor()};
  call.check(gemm8_pack_mxfp4(&args));
}

// A checkpoint's own bytes and exponents are the likely mistake.
Types scales_for(const Array& weight) {
  return weight.type() == GEMM8_UINT8 ? Types{kFloat32.mask, "float32, from pack_mxfp4"} : kFloat32;
}

// The sides of a stack that its bias has. A packed stack has them only in its scales.
Sizes rows_of(const Array& weight, const Array& scales) {
  if (weight.type() != GEMM8_UINT8) return weight.leading();
  scales.expect_rank(3, "[E, R, 1], from pack_mxfp4");
  return scales.leading();
}

// ---- Grouped and batched products ----

gemm8_grouped_args read_grouped(Call& call, Presence offsets_presence) {
  const Array a(call, "a", kCodes);
  const Array w(call, "w", kExpertCodes);
  const Array scale_a(call, "scale_a", kFloat32);
  const Array scale_w(call, "scale_w", scales_for(w));
  const Array offsets(call, "offsets", kInt32, offsets_presence);
  const Array bias(call, "bias", kFloats, kOptional);
  const Array out(call, "out", kFloats);
  expect_one_device(a, {&w, &offsets, &bias, &out});
  a.expect_rank(offsets ? 2 : 3, offsets ? "[M, K]" : "[B, M, K]");
  w.expect_rank(3, offsets ? "[E, N, K]" : "[B, N, K]");
  offsets.expect_shape({w.sizes().first(1)});
  const bool shares_bias = bias && bias.sizes().size() == 1;
  const Sizes rows = rows_of(w, scale_w);
  bias.expect_shape({rows.last(shares_bias ? 1 : 2)});
  out.expect_shape({a.leading(), rows[1]});

  gemm8_grouped_args args{};
  args.size = sizeof args;
  args.a = a.tensor();
  args.w = w.tensor();
  args.offsets = offsets.tensor();
  args.bias = bias.tensor();
  if (shares_bias) {
    args.bias = {args.bias.data, bias.type(), bias.device(), 2, {rows[0], rows[1]}, {0, args.bias.strides[0]}};
  }
  args.out = out.tensor();
  const auto granularity_a = read_granularity(call, "granularity_a");
  args.scale_a = offsets ? scale_a.over(a, granularity_a) : scale_a.over_stack(a, granularity_a);
  args.scale_w = scale_w.over_stack(w, read_granularity(call, "granularity_w"));
  read_options(call, args);
  return args;
}

void grouped_mm(Call& call) {
  gemm8_grouped_args args = read_grouped(call, Presence::kRequired);
  run(call, args, gemm8_grouped_mm, gemm8_grouped_workspace, gemm8_grouped_tune);
}

void batched_mm(Call& call) {
  gemm8_grouped_args args = read_grouped(call, kOptional);
  run(call, args, gemm8_batched_mm, gemm8_grouped_workspace, gemm8_grouped_tune);
}

void grouped_candidates(Call& call) { list_candidates(call, read_grouped(call, kOptional), gemm8_grouped_candidates); }

// ---- Expert layers ----

int32_t read_function(Call& call) {
  constexpr std::array<std::string_view, 6> kNames{"silu", "gelu_tanh", "gelu", "relu2", "relu", "situ"};
  const std::string_view name = call.text("activation").value_or("None");
  const auto* found = std::ranges::find(kNames, name);
  if (found != kNames.end()) return static_cast<int32_t>(found - kNames.begin());
  call.refuse("ValueError", "activation is \"", name,
              R"(": expected "silu", "gelu_tanh", "gelu", "relu2", "relu" or "situ")");
}

// The fields of gemm8.Activation after its function.
void read_formula(Call& call, gemm8_expert_args& args) {
  const bool gated = call.flag("activation.gated");
  args.limit = call.positive("activation.limit");
  args.alpha = call.positive("activation.alpha");
  args.beta = static_cast<float>(call.number("activation.beta").value_or(0));
  const bool interleaved = call.flag("activation.interleaved");
  if (interleaved && !gated) call.refuse("ValueError", "activation is interleaved, but not gated: expected a gate");
  args.gating = interleaved ? GEMM8_GATE_INTERLEAVED : gated ? GEMM8_GATE_HALVES : GEMM8_UNGATED;
  args.clamp_after = call.flag("activation.clamp_after") ? 1 : 0;
  args.softcap = call.positive("activation.softcap");
  args.up_softcap = call.positive("activation.up_softcap");
}

// In C a zero means "one", so one that Python's caller wrote must not get that far.
int64_t read_count(Call& call, const char* name) {
  const auto value = call.integer(name);
  if (value == 0) call.refuse("ValueError", name, " is 0: expected at least 1");
  return value.value_or(0);
}

// The fields of gemm8.Router, or None for each.
gemm8_router read_router(Call& call, const Array& x) {
  gemm8_router router{};
  router.top_k = read_count(call, "router.top_k");
  const Array logits(call, "router.logits", kFloats, kOptional);
  const Array weight(call, "router.weight", kFloats, kOptional);
  const Array bias(call, "router.bias", kFloats, kOptional);
  const std::string_view scoring = call.text("router.scoring").value_or("softmax");
  if (scoring != "softmax" && scoring != "sigmoid") {
    call.refuse("ValueError", "router.scoring is \"", scoring, R"(": expected "softmax" or "sigmoid")");
  }
  router.scoring = scoring == "softmax" ? GEMM8_SOFTMAX : GEMM8_SIGMOID;
  router.renormalize = call.flag("router.renormalize") ? 1 : 0;
  const Array correction_bias(call, "router.correction_bias", kFloats, kOptional);
  router.groups = read_count(call, "router.groups");
  router.top_groups = read_count(call, "router.top_groups");
  router.scaling_factor = call.positive("router.scaling_factor");
  router.shared_experts = call.integer("router.shared_experts").value_or(0);
  const Array padding(call, "router.padding", kBools, kOptional);
  expect_one_device(x, {&logits, &weight, &bias, &correction_bias, &padding});
  if (router.top_k != 0 && !logits && !weight)
    call.refuse("ValueError", "router has no logits: expected them, or a weight");
  weight.expect_rank(2, "[E, H]");
  bias.expect_rank(1, "[E]");
  correction_bias.expect_rank(1, "[E]");
  router.logits = logits.matrix();
  if (logits && logits.sizes().size() != 2) logits.expect_shape({x.leading(), logits.sizes().back()});
  router.weight = weight.matrix();
  router.bias = bias.vector();
  router.correction_bias = correction_bias.vector();
  router.padding = padding.vector();
  return router;
}

// A query is for whichever the rank of w13 means.
enum class Layer { kMlp, kMoe, kQuery };

gemm8_expert_args read_layer(Call& call, Layer layer, bool fused) {
  const Array x(call, "x", kFloatsOrCodes);
  const Types codes = layer == Layer::kMlp ? kCodes : kExpertCodes;
  const Array w13(call, "w13", codes);
  const Array scale13(call, "scale13", scales_for(w13));
  const Array w2(call, "w2", codes);
  const Array scale2(call, "scale2", scales_for(w2));
  const Array ids(call, "topk_ids", kIds, layer == Layer::kMoe && !fused ? Presence::kRequired : kOptional);
  const Array weights(call, "topk_weights", kFloats, ids ? Presence::kRequired : kOptional);
  const Array map(call, "expert_map", kIds, kOptional);
  const Array scale_x(call, "scale_x", kFloat32, is_float(x) ? kOptional : Presence::kRequired);
  const Array bias13(call, "bias13", kFloats, kOptional);
  const Array bias2(call, "bias2", kFloats, kOptional);
  const Array out(call, "out", kFloats);
  expect_one_device(x, {&w13, &w2, &ids, &weights, &map, &bias13, &bias2, &out});
  const bool routed = layer == Layer::kQuery ? ids || w13.sizes().size() == 3 : layer == Layer::kMoe;
  w13.expect_rank(routed ? 3 : 2, routed ? "[E, 2 I, H]" : "[2 I, H]");
  w2.expect_rank(routed ? 3 : 2, routed ? "[E, H, I]" : "[H, I]");
  map.expect_rank(1, "one dimension");
  bias13.expect_shape({rows_of(w13, scale13)});
  bias2.expect_shape({rows_of(w2, scale2)});

  gemm8_expert_args args{};
  args.size = sizeof args;
  args.x = x.matrix();
  out.expect_shape({x.sizes()});
  args.out = out.matrix();
  args.w13 = w13.tensor();
  args.w2 = w2.tensor();
  args.bias13 = bias13.tensor();
  args.bias2 = bias2.tensor();
  args.topk_ids = ids.matrix();
  if (ids) {
    if (ids.sizes().size() != 2) ids.expect_shape({x.leading(), ids.sizes().back()});
    weights.expect_shape({ids.sizes()});
  }
  args.topk_weights = weights.matrix();
  args.expert_map = map.tensor();
  args.first_expert = call.integer("first_expert").value_or(0);
  args.activation = read_function(call);

  const auto granularity_a = read_granularity(call, "granularity_a");
  const auto granularity_w = read_granularity(call, "granularity_w");
  if (scale_x) {
    args.scale_x = scale_x.over(x, granularity_a);
  } else if (granularity_a) {
    args.scale_x = cells(*granularity_a);
  }
  args.scale13 = routed ? scale13.over_stack(w13, granularity_w) : scale13.over(w13, granularity_w);
  args.scale2 = routed ? scale2.over_stack(w2, granularity_w) : scale2.over(w2, granularity_w);
  read_options(call, args);
  if (!fused) return args;

  read_formula(call, args);
  if (layer != Layer::kMoe) {
    const Array scale_hidden(call, "scale_hidden", kFloat32, kOptional);
    scale_hidden.expect_device_of(x);
    args.scale_hidden = scale_hidden.vector();
  }
  if (layer != Layer::kMlp) args.router = read_router(call, x);
  args.norm = read_norm(call, x);
  return args;
}

void run_layer(Call& call, Layer layer, bool fused) {
  gemm8_expert_args args = read_layer(call, layer, fused);
  run(call, args, layer == Layer::kMoe ? gemm8_moe : gemm8_mlp, gemm8_expert_workspace, gemm8_expert_tune);
}

void moe(Call& call) { run_layer(call, Layer::kMoe, false); }
void mlp(Call& call) { run_layer(call, Layer::kMlp, false); }
void fused_moe(Call& call) { run_layer(call, Layer::kMoe, true); }
void fused_mlp(Call& call) { run_layer(call, Layer::kMlp, true); }

void expert_candidates(Call& call) {
  list_candidates(call, read_layer(call, Layer::kQuery, true), gemm8_expert_candidates);
}

}  // namespace

GEMM8_PYTHON_EXPORT(pack_mxfp4)
GEMM8_PYTHON_EXPORT(grouped_mm)
GEMM8_PYTHON_EXPORT(batched_mm)
GEMM8_PYTHON_EXPORT(grouped_candidates)
GEMM8_PYTHON_EXPORT(moe)
GEMM8_PYTHON_EXPORT(mlp)
GEMM8_PYTHON_EXPORT(fused_moe)
GEMM8_PYTHON_EXPORT(fused_mlp)
GEMM8_PYTHON_EXPORT(expert_candidates)

}  // namespace gemm8::python
