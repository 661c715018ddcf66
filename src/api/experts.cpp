// gemm8_moe, gemm8_mlp and their queries.
#include "api/call.hpp"
#include "api/norm.hpp"
#include "api/options.hpp"
#include "api/routing.hpp"
#include "api/stacks.hpp"

namespace gemm8::impl {
namespace {

// Zero stands for `usual`.
float parameter_of(const char* name, float value, float usual, bool applies, const char* otherwise) {
  if (value == 0) return usual;
  expect_absent(name, !applies, otherwise);
  if (!(value > 0 && (value < INFINITY || value == usual))) {
    fail(GEMM8_BAD_VALUE, name, " is ", value, ": expected a positive, finite number");
  }
  return value;
}

Activation read_activation(const gemm8_expert_args& args) {
  if (args.activation < GEMM8_SILU || args.activation > GEMM8_SITU) {
    fail(GEMM8_UNSUPPORTED, "activation is ", args.activation, ": expected GEMM8_SILU to GEMM8_SITU");
  }
  if (args.gating < GEMM8_GATE_HALVES || args.gating > GEMM8_UNGATED) {
    fail(GEMM8_UNSUPPORTED, "gating is ", args.gating, ": expected GEMM8_GATE_HALVES to GEMM8_UNGATED");
  }
  Activation activation{static_cast<Function>(args.activation), static_cast<Gating>(args.gating),
                        flag_of("clamp_after", args.clamp_after)};
  const bool situ = activation.function == Function::kSitu;
  const bool clamps = activation.gated() && !situ;
  const char* unclamped = situ ? "the function is situ" : "there is no gate";
  activation.limit = parameter_of("limit", args.limit, INFINITY, clamps, unclamped);
  expect_absent("beta", args.beta != 0 && !clamps, unclamped);
  if (!std::isfinite(args.beta)) fail(GEMM8_BAD_VALUE, "beta is ", args.beta, ": expected a finite number");
  activation.beta = args.beta;
  activation.alpha = parameter_of("alpha", args.alpha, 1, args.alpha == 1 || args.activation == GEMM8_SILU,
                                  "the function is not silu");
  activation.softcap = parameter_of("softcap", args.softcap, 0, situ, "the function is not situ");
  activation.up_softcap = parameter_of("up_softcap", args.up_softcap, 0, situ && activation.gated(),
                                       situ ? "there is no gate" : "the function is not situ");
  return activation;
}

void read_experts(const gemm8_expert_args& args, const NamedMatrix& x, bool routed, Operands& operands,
                  ExpertLayer& layer) {
  const Weights kind = routed ? Weights::kExperts : Weights::kMatrix;
  const int parts = layer.activation.gated() ? 2 : 1;
  const auto [w13, first] =
      read_weights(operands, {"w13", "scale13", "bias13"}, args.w13, args.scale13, args.bias13, kind, &x);
  if (w13.cols != x.cols || w13.rows == 0 || w13.rows % parts != 0) {
    fail(GEMM8_BAD_VALUE, w13, ", but ", x, ": expected [", routed ? "E, " : "", parts == 2 ? "2 I, " : "I, ", x.cols,
         "] with I of at least 1");
  }
  const auto [w2, second] = read_weights(operands, {"w2", "scale2", "bias2"}, args.w2, args.scale2, args.bias2, kind);
  expect_type_of(w2, w13);
  if (w2.count != w13.count || w2.rows != w13.cols || w2.cols != w13.rows / parts) {
    fail(GEMM8_BAD_VALUE, w2, ", but ", w13, ": expected [", routed ? concat(w13.count, ", ") : "", w13.cols, ", ",
         w13.rows / parts, "]");
  }
  layer.w13 = first;
  layer.w2 = second;
  layer.routing.experts = w13.count;
}

ExpertLayer read_layer(const gemm8_expert_args& args, Operands& operands, bool routed) {
  ExpertLayer layer;
  const NamedMatrix x = operands.matrix("x", args.x, kFloats | kCodes);
  layer.x = x;
  layer.activation = read_activation(args);
  read_experts(args, x, routed, operands, layer);
  const bool packed = layer.w13.w.type == Type::kMxfp4;
  layer.dynamic = is_float(x.type) && !is_present(args.scale_x.values);
  if (layer.dynamic) {
    layer.scale_x.granularity = dynamic_granularity("scale_x", args.scale_x, packed || layer.w13.scales.block_scaled());
    expect_scales_within_rows("scale_x is", layer.scale_x.granularity,
                              ", so tokens would depend on each other: expected");
  } else {
    layer.scale_x = operands.scales("scale_x", args.scale_x, x);
  }
  layer.norm = read_norm(args.norm, x, operands);
  if (routed) {
    read_routing(args, x, operands, layer);
    expect_absent("scale_hidden", is_present(args.scale_hidden), "experts quantize their hidden values dynamically");
  } else {
    expect_no_routing(args);
    if (is_present(args.scale_hidden)) layer.scale_hidden = operands.scalar("scale_hidden", args.scale_hidden);
  }
  layer.out = operands.matrix_like("out", args.out, kFloats, x, Access::kWrite);

  const bool block_scaled =
      packed || layer.scale_x.block_scaled() || layer.w13.scales.block_scaled() || layer.w2.scales.block_scaled();
  set_options(layer, args.options, layer.w13.w.type, block_scaled, operands.device());
  // Even with exact sums, kernels may differ in how finely they quantize the hidden values.
  layer.batch_invariant = (args.options & GEMM8_BATCH_INVARIANT) != 0;
  return layer;
}

auto reader(bool routed) {
  return [routed](const gemm8_expert_args& args, Operands& operands) { return read_layer(args, operands, routed); };
}

// A query answers for the operator that the rank of w13 means, and its refusal is that operator's.
template <class Body>
gemm8_status query(const gemm8_expert_args* args, const Body& body) {
  const bool routed = args == nullptr || args->size < offsetof(gemm8_expert_args, scale13) || args->w13.rank != 2;
  return with_call(routed ? "moe" : "mlp", args, Purpose::kQuery, reader(routed), body);
}

}  // namespace
}  // namespace gemm8::impl

using namespace gemm8::impl;

gemm8_status gemm8_moe(const gemm8_expert_args* args) { return run_call("moe", args, reader(true)); }
gemm8_status gemm8_mlp(const gemm8_expert_args* args) { return run_call("mlp", args, reader(false)); }

gemm8_status gemm8_expert_workspace(const gemm8_expert_args* args, size_t* bytes) {
  return query(args, [&](const auto& call) { call.workspace(bytes); });
}

gemm8_status gemm8_expert_workspace_bound(const gemm8_expert_args* args, size_t* bytes) {
  return query(args, [&](const auto& call) { call.workspace_bound(bytes); });
}

gemm8_status gemm8_expert_candidates(const gemm8_expert_args* args, gemm8_candidate_visitor visit, void* user) {
  return query(args, [&](const auto& call) { call.candidates(visit, user); });
}

gemm8_status gemm8_expert_tune(const gemm8_expert_args* args, gemm8_plan* plan, gemm8_tuning* tuning) {
  return query(args, [&](const auto& call) { call.tune(plan, tuning); });
}
