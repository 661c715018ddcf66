// gemm8_grouped_mm, gemm8_batched_mm and their queries.
#include "api/call.hpp"
#include "api/options.hpp"
#include "api/stacks.hpp"

namespace gemm8::impl {
namespace {

void check_offsets(const GroupedGemm& problem) {
  for (int64_t group = 0, start = 0; group < problem.groups; ++group) {
    const int64_t end = problem.offsets.int32_at(group);
    if (end < start || end > problem.first.m()) {
      fail(GEMM8_BAD_VALUE, "offsets has ", end, " at position ", group, ": expected a group's end, from ", start,
           " to ", problem.first.m());
    }
    start = end;
  }
}

GroupedGemm read_grouped(const gemm8_grouped_args& args, Operands& operands, bool batched) {
  const NamedStack a = operands.stack("a", args.a, kCodes, batched);
  const auto [w, weights] = read_weights(operands, {"w", "scale_w", "bias"}, args.w, args.scale_w, args.bias,
                                         batched ? Weights::kBatch : Weights::kExperts, &a);
  if (a.cols != w.cols || (batched && a.count != w.count)) {
    fail(GEMM8_BAD_VALUE, a, ", but ", w, ": expected ", batched ? "[B, M, K] and [B, N, K]" : "[M, K] and [E, N, K]");
  }
  const StackedScales scale_a = operands.stacked_scales("scale_a", args.scale_a, a);
  GroupedGemm problem;
  if (batched) {
    expect_absent("offsets", is_present(args.offsets), "the product is batched");
  } else {
    problem.offsets = operands.vector("offsets", args.offsets, only(Type::kInt32));
    if (args.offsets.sizes[0] != w.count) {
      fail(GEMM8_BAD_VALUE, "offsets is [", args.offsets.sizes[0], "], but ", w, ": expected [", w.count, "]");
    }
  }
  const NamedStack out = operands.stack("out", args.out, kFloats, batched, Access::kWrite);
  if (out.count != a.count || out.rows != a.rows || out.cols != w.rows) {
    fail(GEMM8_BAD_VALUE, out, ", but ", a, " and ", w, ": expected [", batched ? concat(a.count, ", ") : "", a.rows,
         ", ", w.rows, "]");
  }

  GemmProblem& first = problem.first;
  first.a = a;
  first.scale_a = scale_a;
  first.out = out;
  weights.select(0, first);
  set_options(first, args.options, w.type, first.block_scaled(), operands.device());
  problem.groups = w.count;
  problem.strides = {.a = batched ? a.stride : 0,
                     .scale_a = scale_a.stride,
                     .out = batched ? out.stride : 0,
                     .w = weights.w_stride,
                     .scale_w = weights.scale_stride,
                     .bias = weights.bias_stride};
  if (!batched && operands.are_readable()) check_offsets(problem);
  return problem;
}

auto reader(bool batched) {
  return
      [batched](const gemm8_grouped_args& args, Operands& operands) { return read_grouped(args, operands, batched); };
}

// A query answers for the operator that the rank of `a` means, and its refusal is that operator's.
template <class Body>
gemm8_status query(const gemm8_grouped_args* args, const Body& body) {
  const bool batched = args != nullptr && args->size >= offsetof(gemm8_grouped_args, w) && args->a.rank == 3;
  return with_call(batched ? "batched_mm" : "grouped_mm", args, Purpose::kQuery, reader(batched), body);
}

}  // namespace
}  // namespace gemm8::impl

using namespace gemm8::impl;

gemm8_status gemm8_grouped_mm(const gemm8_grouped_args* args) { return run_call("grouped_mm", args, reader(false)); }
gemm8_status gemm8_batched_mm(const gemm8_grouped_args* args) { return run_call("batched_mm", args, reader(true)); }

gemm8_status gemm8_grouped_workspace(const gemm8_grouped_args* args, size_t* bytes) {
  return query(args, [&](const auto& call) { call.workspace(bytes); });
}

gemm8_status gemm8_grouped_workspace_bound(const gemm8_grouped_args* args, size_t* bytes) {
  return query(args, [&](const auto& call) { call.workspace_bound(bytes); });
}

gemm8_status gemm8_grouped_candidates(const gemm8_grouped_args* args, gemm8_candidate_visitor visit, void* user) {
  return query(args, [&](const auto& call) { call.candidates(visit, user); });
}

gemm8_status gemm8_grouped_tune(const gemm8_grouped_args* args, gemm8_plan* plan, gemm8_tuning* tuning) {
  return query(args, [&](const auto& call) { call.tune(plan, tuning); });
}
