// The operators on stacks of weights. Each reads the arguments that gemm8/_native.py lists for it.
#include "products.hpp"

namespace gemm8::python {
namespace {

constexpr Presence kOptional = Presence::kOptional;

// ---- Grouped and batched products ----

gemm8_grouped_args read_grouped(Call& call, Presence offsets_presence) {
  const Array a(call, "a", kCodes);
  const Array w(call, "w", kCodes);
  const Array scale_a(call, "scale_a", kFloat32);
  const Array scale_w(call, "scale_w", kFloat32);
  const Array offsets(call, "offsets", kInt32, offsets_presence);
  const Array bias(call, "bias", kFloats, kOptional);
  const Array out(call, "out", kFloats);
  expect_one_device(a, {&w, &offsets, &bias, &out});
  a.expect_rank(offsets ? 2 : 3, offsets ? "[M, K]" : "[B, M, K]");
  w.expect_rank(3, offsets ? "[E, N, K]" : "[B, N, K]");
  offsets.expect_shape({w.sizes().first(1)});
  const bool shares_bias = bias && bias.sizes().size() == 1;
  bias.expect_shape({w.leading().last(shares_bias ? 1 : 2)});
  out.expect_shape({a.leading(), w.sizes()[1]});

  gemm8_grouped_args args{};
  args.size = sizeof args;
  args.a = a.tensor();
  args.w = w.tensor();
  args.offsets = offsets.tensor();
  args.bias = bias.tensor();
  if (shares_bias) {
    args.bias = {args.bias.data,           bias.type(), bias.device(), 2, {w.sizes()[0], w.sizes()[1]},
                 {0, args.bias.strides[0]}};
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

int32_t read_activation(Call& call) {
  const std::string_view name = call.text("activation").value_or("None");
  if (name == "silu") return GEMM8_SILU;
  if (name == "gelu_tanh") return GEMM8_GELU_TANH;
  call.refuse("ValueError", "activation is \"", name, R"(": expected "silu" or "gelu_tanh")");
}

gemm8_expert_args read_layer(Call& call, Presence ids_presence) {
  const Array x(call, "x", kFloatsOrCodes);
  const Array w13(call, "w13", kCodes);
  const Array scale13(call, "scale13", kFloat32);
  const Array w2(call, "w2", kCodes);
  const Array scale2(call, "scale2", kFloat32);
  const Array ids(call, "topk_ids", kIds, ids_presence);
  const Array weights(call, "topk_weights", kFloats, ids ? Presence::kRequired : kOptional);
  const Array map(call, "expert_map", kIds, kOptional);
  const Array scale_x(call, "scale_x", kFloat32, is_float(x) ? kOptional : Presence::kRequired);
  const Array bias13(call, "bias13", kFloats, kOptional);
  const Array bias2(call, "bias2", kFloats, kOptional);
  const Array out(call, "out", kFloats);
  expect_one_device(x, {&w13, &w2, &ids, &weights, &map, &bias13, &bias2, &out});
  w13.expect_rank(ids ? 3 : 2, ids ? "[E, 2 I, H]" : "[2 I, H]");
  w2.expect_rank(ids ? 3 : 2, ids ? "[E, H, I]" : "[H, I]");
  map.expect_rank(1, "one dimension");
  bias13.expect_shape({w13.leading()});
  bias2.expect_shape({w2.leading()});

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
  args.activation = read_activation(call);

  const auto granularity_a = read_granularity(call, "granularity_a");
  const auto granularity_w = read_granularity(call, "granularity_w");
  if (scale_x) {
    args.scale_x = scale_x.over(x, granularity_a);
  } else if (granularity_a) {
    args.scale_x = cells(*granularity_a);
  }
  args.scale13 = ids ? scale13.over_stack(w13, granularity_w) : scale13.over(w13, granularity_w);
  args.scale2 = ids ? scale2.over_stack(w2, granularity_w) : scale2.over(w2, granularity_w);
  read_options(call, args);
  return args;
}

void moe(Call& call) {
  gemm8_expert_args args = read_layer(call, Presence::kRequired);
  run(call, args, gemm8_moe, gemm8_expert_workspace, gemm8_expert_tune);
}

void mlp(Call& call) {
  gemm8_expert_args args = read_layer(call, kOptional);
  run(call, args, gemm8_mlp, gemm8_expert_workspace, gemm8_expert_tune);
}

void expert_candidates(Call& call) { list_candidates(call, read_layer(call, kOptional), gemm8_expert_candidates); }

}  // namespace

GEMM8_PYTHON_EXPORT(grouped_mm)
GEMM8_PYTHON_EXPORT(batched_mm)
GEMM8_PYTHON_EXPORT(grouped_candidates)
GEMM8_PYTHON_EXPORT(moe)
GEMM8_PYTHON_EXPORT(mlp)
GEMM8_PYTHON_EXPORT(expert_candidates)

}  // namespace gemm8::python
