// gemm8_scaled_mm, gemm8_linear and their queries.
#include "api/call.hpp"
#include "api/norm.hpp"
#include "api/options.hpp"
#include "api/stacks.hpp"
#include "api/zero_points.hpp"
#include "compose/tables.hpp"

namespace gemm8::impl {
namespace {

void read_asymmetry(const gemm8_product_args& args, const NamedMatrix& a, const NamedMatrix& w, Operands& operands,
                    GemmProblem& gemm, bool dynamic) {
  const char* name = is_present(args.zero_points) ? "zero_points" : "weight_sums";
  expect_asymmetric_form(name, w.type, gemm.scale_w, false);
  expect_asymmetric_form(name, w.type, gemm.scale_a, dynamic);
  gemm.weight_sums = operands.vector_for("weight_sums", args.weight_sums, only(Type::kInt32), w, w.rows);
  if (dynamic) expect_absent("zero_points", is_present(args.zero_points), "the call computes the scales");
  gemm.zero_points =
      dynamic ? Vector{nullptr, Type::kInt32, 1} : read_zero_points(args.zero_points, a, Access::kRead, operands);
}

// If `a` holds floats, `input` becomes their quantizer.
GemmProblem read_gemm(const gemm8_product_args& args, TypeSet a_types, Operands& operands, Quantization& input) {
  const NamedMatrix a = operands.matrix("a", args.a, a_types);
  const auto [w, weights] =
      read_weights(operands, {"w", "scale_w", "bias"}, args.w, args.scale_w, args.bias, Weights::kMatrix, &a);
  if (a.cols != w.cols) fail(GEMM8_BAD_VALUE, a, ", but ", w, ": expected [M, K] and [N, K] with the same K");
  GemmProblem gemm;
  weights.select(0, gemm);
  input.x = gemm.a = a;
  input.dynamic = is_float(a.type) && !is_present(args.scale_a.values);
  input.scales = gemm.scale_a =
      input.dynamic ? Scales{nullptr, dynamic_granularity("scale_a", args.scale_a, gemm.scale_w.block_scaled())}
                    : operands.scales("scale_a", args.scale_a, a);
  operands.limits(args.limits, input);
  if (is_present(args.zero_points) || is_present(args.weight_sums)) {
    read_asymmetry(args, a, w, operands, gemm, input.dynamic);
    input.zero_points = gemm.zero_points;
  }
  input.norm = read_norm(args.norm, a, operands);
  if (input.norm.is_present()) input.prologue = Prologue::kRmsNorm;

  const NamedMatrix out = operands.matrix("out", args.out, kFloats, Access::kWrite);
  if (out.rows != a.rows || out.cols != w.rows) {
    fail(GEMM8_BAD_VALUE, out, ", but ", a, " and ", w, ": expected [", a.rows, ", ", w.rows, "]");
  }
  gemm.out = out;
  set_options(gemm, args.options, w.type, gemm.block_scaled(), operands.device());
  return gemm;
}

GemmProblem read_scaled_mm(const gemm8_product_args& args, Operands& operands) {
  Quantization unused;
  return read_gemm(args, kCodes, operands, unused);
}

LinearProblem read_linear(const gemm8_product_args& args, Operands& operands) {
  Quantization input;
  const GemmProblem gemm = read_gemm(args, kFloats, operands, input);
  if (input.dynamic && (args.options & GEMM8_BATCH_INVARIANT) != 0) {
    expect_scales_within_rows("scale_a is", input.scales.granularity,
                              ", so rows depend on each other: with batch_invariant, expected");
  }
  if (input.dynamic && input.norm.is_present()) {
    expect_scales_within_rows("scale_a is", input.scales.granularity, ": with a norm, expected", GEMM8_UNSUPPORTED);
  }
  return linear_of(gemm, input);
}

// A query answers for the operator that the type of `a` means, and its refusal is that operator's.
template <class Body>
gemm8_status query(const gemm8_product_args* args, const Body& body, const char* operation = nullptr) {
  if (args != nullptr && args->size >= offsetof(gemm8_product_args, w) && is_float(static_cast<Type>(args->a.type))) {
    return with_call(operation != nullptr ? operation : "linear", args, Purpose::kQuery, read_linear, body);
  }
  return with_call(operation != nullptr ? operation : "scaled_mm", args, Purpose::kQuery, read_scaled_mm, body);
}

}  // namespace
}  // namespace gemm8::impl

using namespace gemm8::impl;

gemm8_status gemm8_scaled_mm(const gemm8_product_args* args) { return run_call("scaled_mm", args, read_scaled_mm); }
gemm8_status gemm8_linear(const gemm8_product_args* args) { return run_call("linear", args, read_linear); }

gemm8_status gemm8_product_workspace(const gemm8_product_args* args, size_t* bytes) {
  return query(args, [&](const auto& call) { call.workspace(bytes); });
}

gemm8_status gemm8_product_workspace_bound(const gemm8_product_args* args, size_t* bytes) {
  return query(args, [&](const auto& call) { call.workspace_bound(bytes); });
}

gemm8_status gemm8_product_candidates(const gemm8_product_args* args, gemm8_candidate_visitor visit, void* user) {
  return query(args, [&](const auto& call) { call.candidates(visit, user); });
}

gemm8_status gemm8_tune(const gemm8_product_args* args, gemm8_plan* plan, gemm8_tuning* tuning) {
  return query(
      args, [&](const auto& call) { call.tune(plan, tuning); }, "tune");
}
