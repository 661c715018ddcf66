// Walks over every number and pointer of a problem. Structured bindings must name all of a struct's members, so a new
// member stops the build here until it is walked too: nothing that is keyed by a walk can leave one out.
#pragma once

#include <concepts>
#include <type_traits>

#include "core/experts.hpp"

namespace gemm8::impl {

template <class T, class Struct>
concept MaybeConst = std::same_as<std::remove_const_t<T>, Struct>;

template <class Visit, class Scalar>
requires std::is_scalar_v<Scalar>
constexpr void for_each_field(Visit& visit, Scalar& scalar) { visit(scalar); }

template <class Visit, MaybeConst<Vector> T>
constexpr void for_each_field(Visit& visit, T& vector) {
  auto& [data, type, stride] = vector;
  visit(data), visit(type), visit(stride);
}

template <class Visit, MaybeConst<Matrix> T>
constexpr void for_each_field(Visit& visit, T& matrix) {
  auto& [data, type, rows, cols, row_stride, col_stride] = matrix;
  visit(data), visit(type), visit(rows), visit(cols), visit(row_stride), visit(col_stride);
}

template <class Visit, MaybeConst<Scales> T>
constexpr void for_each_field(Visit& visit, T& scales) {
  auto& [data, granularity, row_stride, group_stride] = scales;
  visit(data), visit(granularity), visit(row_stride), visit(group_stride);
}

template <class Visit, class... Members>
constexpr void for_each_field_of(Visit& visit, Members&... members) {
  (for_each_field(visit, members), ...);
}

template <class Visit, MaybeConst<GemmProblem> T>
constexpr void for_each_field(Visit& visit, T& gemm) {
  auto& [a, w, out, scale_a, scale_w, bias, zero_points, weight_sums, fast_accum, constant_weight, batch_invariant,
         follows] = gemm;
  for_each_field_of(visit, a, w, out, scale_a, scale_w, bias, zero_points, weight_sums, fast_accum, constant_weight,
                    batch_invariant, follows);
}

template <class Visit>
constexpr void for_each_field(Visit& visit, const Activation& activation) {
  const auto& [function, gating, clamps_after, limit, alpha, beta, softcap, up_softcap] = activation;
  for_each_field_of(visit, function, gating, clamps_after, limit, alpha, beta, softcap, up_softcap);
}

template <class Visit>
constexpr void for_each_field(Visit& visit, const Norm& norm) {
  const auto& [weight, residual, sum, epsilon, offset, in_place] = norm;
  for_each_field_of(visit, weight, residual, sum, epsilon, offset, in_place);
}

// The quantizer's results are the GEMM's activation, and no gate or activation is ever selected for.
template <class Visit>
constexpr void for_each_field(Visit& visit, const LinearProblem& problem) {
  [[maybe_unused]] const auto& [gemm, input, hidden] = problem;
  [[maybe_unused]] const auto& [x, codes, scales, zero_points, dynamic, amax_limit, amax_limit_pointer, min_scale,
                                prologue, norm, normalized, activation, up] = input;
  for_each_field_of(visit, gemm, x, dynamic, amax_limit, min_scale, prologue, norm);
  visit(amax_limit_pointer != nullptr);
}

template <class Visit, MaybeConst<GroupStrides> T>
constexpr void for_each_field(Visit& visit, T& strides) {
  auto& [a, scale_a, out, w, scale_w, bias] = strides;
  for_each_field_of(visit, a, scale_a, out, w, scale_w, bias);
}

template <class Visit, MaybeConst<GroupedGemm> T>
constexpr void for_each_field(Visit& visit, T& problem) {
  auto& [first, groups, strides, offsets] = problem;
  for_each_field_of(visit, first, groups, strides, offsets);
}

template <class Visit, MaybeConst<WeightStack> T>
constexpr void for_each_field(Visit& visit, T& stack) {
  auto& [w, scales, bias, w_stride, scale_stride, bias_stride] = stack;
  for_each_field_of(visit, w, scales, bias, w_stride, scale_stride, bias_stride);
}

template <class Visit, MaybeConst<Routing> T>
constexpr void for_each_field(Visit& visit, T& routing) {
  auto& [ids, weights, experts, first_expert, expert_map, mapped_ids] = routing;
  for_each_field_of(visit, ids, weights, experts, first_expert, expert_map, mapped_ids);
}

template <class Visit>
constexpr void for_each_field(Visit& visit, const Router& router) {
  const auto& [logits, weight, bias, correction_bias, padding, top_k, groups, top_groups, shared_experts, scoring,
               renormalize, scaling_factor] = router;
  for_each_field_of(visit, logits, weight, bias, correction_bias, padding, top_k, groups, top_groups, shared_experts,
                    scoring, renormalize, scaling_factor);
}

template <class Visit>
constexpr void for_each_field(Visit& visit, const ExpertLayer& layer) {
  const auto& [x, scale_x, dynamic, norm, w13, w2, routing, router, activation, scale_hidden, out, fast_accum,
               constant_weight, batch_invariant] = layer;
  for_each_field_of(visit, x, scale_x, dynamic, norm, w13, w2, routing, router, activation, out, fast_accum,
                    constant_weight, batch_invariant);
  visit(scale_hidden != nullptr);
}

}  // namespace gemm8::impl
