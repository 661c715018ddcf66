// What selection and the tuner need to know of each kind of problem.
#pragma once

#include <algorithm>

#include "core/backend.hpp"
#include "core/experts.hpp"

namespace gemm8::impl {

inline const KernelTable& table_for(const GemmProblem& /*gemm*/, const Backend& backend) { return backend.kernels(); }
inline const GroupedKernelTable& table_for(const GroupedGemm& /*problem*/, const Backend& backend) {
  return backend.grouped_kernels();
}
inline const ExpertKernelTable& table_for(const ExpertLayer& /*layer*/, const Backend& backend) {
  return backend.expert_kernels();
}

// The size that changes from call to call, and that plans put in buckets.
inline int64_t tokens_of(const GemmProblem& gemm) { return gemm.m(); }
inline int64_t tokens_of(const GroupedGemm& problem) { return problem.first.m(); }
inline int64_t tokens_of(const ExpertLayer& layer) { return layer.tokens(); }

inline void set_tokens(GemmProblem& gemm, int64_t tokens) { gemm.a.rows = gemm.out.rows = tokens; }
inline void set_tokens(GroupedGemm& problem, int64_t tokens) { set_tokens(problem.first, tokens); }
inline void set_tokens(ExpertLayer& layer, int64_t tokens) {
  layer.x.rows = layer.out.rows = tokens;
  if (layer.routing.ids.type != Type::kAbsent) layer.routing.ids.rows = layer.routing.weights.rows = tokens;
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

inline void reduce(GroupedGemm& problem) {
  reduce(problem.first);
  reduce(problem.offsets);
  problem.groups = std::max<int64_t>(problem.groups, 1);
}

inline void reduce(ExpertLayer& layer) {
  Routing& routing = layer.routing;
  for (Matrix* matrix : {&layer.x, &layer.w13.w, &layer.w2.w, &routing.ids, &routing.weights, &layer.out}) {
    reduce(*matrix);
  }
  for (Vector* vector : {&layer.w13.bias, &layer.w2.bias, &routing.expert_map}) reduce(*vector);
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
