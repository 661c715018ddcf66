// What selection and the tuner need to know of each kind of problem.
#pragma once

#include <algorithm>

#include "core/kernel.hpp"

namespace gemm8::impl {

// The size that changes from call to call, and that plans put in buckets.
inline int64_t tokens_of(const GemmProblem& gemm) { return gemm.m(); }
inline int64_t tokens_of(const LinearProblem& problem) { return problem.gemm.m(); }
inline int64_t tokens_of(const GroupedGemm& problem) { return problem.first.m(); }
inline int64_t tokens_of(const ExpertLayer& layer) { return layer.tokens(); }

// The matrices that have a row for each token. Some may be absent.
inline auto token_matrices(GemmProblem& gemm) { return std::array{&gemm.a, &gemm.out}; }
inline auto token_matrices(GroupedGemm& problem) { return token_matrices(problem.first); }
inline auto token_matrices(LinearProblem& problem) {
  Quantization& input = problem.input;
  return std::array{&problem.gemm.a, &problem.gemm.out, &input.x, &input.codes, &input.norm.residual, &input.norm.sum};
}
inline auto token_matrices(ExpertLayer& layer) {
  return std::array{&layer.x,
                    &layer.out,
                    &layer.routing.ids,
                    &layer.routing.weights,
                    &layer.router.logits,
                    &layer.norm.residual,
                    &layer.norm.sum};
}

template <class Problem>
void set_tokens(Problem& problem, int64_t tokens) {
  for (Matrix* matrix : token_matrices(problem)) {
    if (matrix->type != Type::kAbsent) matrix->rows = tokens;
  }
}

inline uint64_t misalignment(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16; }

// These leave of a pointer only its alignment, and give an empty problem one of whatever it lacks. Kernels then see
// the same for a query as for its call, so that the two cannot be answered differently.
template <class T>
void reduce(T*& data) {
  data = reinterpret_cast<T*>(kWorkspaceAlignment + misalignment(data));  // NOLINT(performance-no-int-to-ptr)
}

inline void reduce(Vector& vector) {
  if (vector.type != Type::kAbsent) reduce(vector.data);
}

inline void reduce(Matrix& matrix) {
  if (matrix.type == Type::kAbsent) return;
  reduce(matrix.data);
  matrix.rows = std::max<int64_t>(matrix.rows, 1);
}

inline void reduce(GemmProblem& gemm) {
  for (Matrix* matrix : {&gemm.a, &gemm.w, &gemm.out}) reduce(*matrix);
  for (Vector* vector : {&gemm.bias, &gemm.zero_points, &gemm.weight_sums}) reduce(*vector);
  reduce(gemm.scale_a.data);
  reduce(gemm.scale_w.data);
  gemm.out.cols = gemm.w.rows;
}

inline void reduce(Norm& norm) {
  reduce(norm.weight);
  reduce(norm.residual);
  reduce(norm.sum);
}

inline void reduce(LinearProblem& problem) {
  Quantization& input = problem.input;
  reduce(problem.gemm);
  reduce(input.x);
  reduce(input.norm);
  input.codes = problem.gemm.a;
  input.scales = problem.gemm.scale_a;
  input.zero_points = problem.gemm.zero_points;
}

inline void reduce(GroupedGemm& problem) {
  reduce(problem.first);
  reduce(problem.offsets);
  problem.groups = std::max<int64_t>(problem.groups, 1);
}

inline void reduce(ExpertLayer& layer) {
  Routing& routing = layer.routing;
  Router& router = layer.router;
  for (Matrix* matrix : {&layer.x, &layer.w13.w, &layer.w2.w, &routing.ids, &routing.weights, &layer.out,
                         &router.logits, &router.weight}) {
    reduce(*matrix);
  }
  for (Vector* vector :
       {&layer.w13.bias, &layer.w2.bias, &routing.expert_map, &router.bias, &router.correction_bias, &router.padding}) {
    reduce(*vector);
  }
  reduce(layer.norm);
  if (!layer.dynamic) reduce(layer.scale_x.data);
  reduce(layer.w13.scales.data);
  reduce(layer.w2.scales.data);
  layer.x.cols = layer.out.cols = layer.w13.w.cols = layer.w2.w.rows;
  routing.experts = std::max<int64_t>(routing.experts, 1);
}

template <class Problem>
Problem reduced(Problem problem) {
  reduce(problem);
  return problem;
}

}  // namespace gemm8::impl
