// The operators on stacks of weights, and their queries.
#include "api/expert_call.hpp"
#include "api/grouped_call.hpp"
#include "api/queries.hpp"

using namespace gemm8::impl;

namespace {

// A query answers for the operator that the rank of an operand means, and its refusal is that operator's.
bool is_batched(const gemm8_grouped_args* args) {
  return args != nullptr && args->size >= offsetof(gemm8_grouped_args, w) && args->a.rank == 3;
}

bool is_routed(const gemm8_expert_args* args) {
  return args == nullptr || args->size < offsetof(gemm8_expert_args, scale13) || args->w13.rank != 2;
}

template <class Body>
gemm8_status query(const gemm8_grouped_args* args, const Body& body) {
  const bool batched = is_batched(args);
  return guarded(batched ? "batched_mm" : "grouped_mm", [&] { body(GroupedCall(args, batched, Purpose::kQuery)); });
}

template <class Body>
gemm8_status query(const gemm8_expert_args* args, const Body& body) {
  const bool routed = is_routed(args);
  return guarded(routed ? "moe" : "mlp", [&] { body(ExpertCall(args, routed, Purpose::kQuery)); });
}

template <class Args>
gemm8_status query_workspace(const Args* args, size_t* bytes) {
  return query(
      args, [&](const auto& call) { *non_null("bytes", bytes) = call.workspace_bytes(call.choose().workspace_bytes); });
}

template <class Args>
gemm8_status query_bound(const Args* args, size_t* bytes) {
  return query(args, [&](const auto& call) {
    const size_t bound = workspace_bound(call.problem(), call.table(), call.device().hardware, true);
    *non_null("bytes", bytes) = call.workspace_bytes(bound);
  });
}

}  // namespace

gemm8_status gemm8_grouped_mm(const gemm8_grouped_args* args) {
  return guarded("grouped_mm", [&] { GroupedCall(args, false, Purpose::kRun).run(); });
}

gemm8_status gemm8_batched_mm(const gemm8_grouped_args* args) {
  return guarded("batched_mm", [&] { GroupedCall(args, true, Purpose::kRun).run(); });
}

gemm8_status gemm8_grouped_workspace(const gemm8_grouped_args* args, size_t* bytes) {
  return query_workspace(args, bytes);
}

gemm8_status gemm8_grouped_workspace_bound(const gemm8_grouped_args* args, size_t* bytes) {
  return query_bound(args, bytes);
}

gemm8_status gemm8_grouped_candidates(const gemm8_grouped_args* args, gemm8_candidate_visitor visit, void* user) {
  return query(args, [&](const GroupedCall& call) { visit_candidates(call, visit, user); });
}

gemm8_status gemm8_grouped_tune(const gemm8_grouped_args* args, gemm8_plan* plan, gemm8_tuning* tuning) {
  return query(args, [&](const GroupedCall& call) { tune_call(call, *args, plan, tuning); });
}

gemm8_status gemm8_moe(const gemm8_expert_args* args) {
  return guarded("moe", [&] { ExpertCall(args, true, Purpose::kRun).run(); });
}

gemm8_status gemm8_mlp(const gemm8_expert_args* args) {
  return guarded("mlp", [&] { ExpertCall(args, false, Purpose::kRun).run(); });
}

gemm8_status gemm8_expert_workspace(const gemm8_expert_args* args, size_t* bytes) {
  return query_workspace(args, bytes);
}

gemm8_status gemm8_expert_workspace_bound(const gemm8_expert_args* args, size_t* bytes) {
  return query_bound(args, bytes);
}

gemm8_status gemm8_expert_candidates(const gemm8_expert_args* args, gemm8_candidate_visitor visit, void* user) {
  return query(args, [&](const ExpertCall& call) { visit_candidates(call, visit, user); });
}

gemm8_status gemm8_expert_tune(const gemm8_expert_args* args, gemm8_plan* plan, gemm8_tuning* tuning) {
  return query(args, [&](const ExpertCall& call) { tune_call(call, *args, plan, tuning); });
}
