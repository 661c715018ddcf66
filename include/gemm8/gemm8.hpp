// The C++ face of gemm8.h, for C++17 and later: the same argument structs, ready to fill in, with exceptions for
// statuses and an owner for plans.
#ifndef GEMM8_GEMM8_HPP_
#define GEMM8_GEMM8_HPP_

#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "gemm8/gemm8.h"

namespace gemm8 {

class Error : public std::runtime_error {
 public:
  Error(gemm8_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  gemm8_status status() const { return status_; }

 private:
  gemm8_status status_;
};

inline void check(gemm8_status status) {
  if (status != GEMM8_OK) throw Error(status, gemm8_last_error());
}

// ---- Tensors and scales. They describe memory, and own none. ----

constexpr gemm8_device cpu() { return {GEMM8_CPU, 0}; }
constexpr gemm8_device cuda(int32_t index = 0) { return {GEMM8_CUDA, index}; }

// Row-major, unless `strides` says otherwise.
inline gemm8_tensor tensor(const void* data, gemm8_type type, gemm8_device device, std::initializer_list<int64_t> sizes,
                           std::initializer_list<int64_t> strides = {}) {
  if (sizes.size() > GEMM8_MAX_RANK || (strides.size() != 0 && strides.size() != sizes.size())) {
    throw Error(GEMM8_BAD_VALUE, "tensor: there are " + std::to_string(sizes.size()) + " sizes and " +
                                     std::to_string(strides.size()) +
                                     " strides: expected at most 4 sizes, with as many strides or none");
  }
  gemm8_tensor result{const_cast<void*>(data), type, device, static_cast<int32_t>(sizes.size()), {}, {}};
  uint64_t dense = 1;  // unsigned: sizes that overflow are for the operator to refuse
  for (size_t axis = sizes.size(); axis-- > 0;) {
    result.sizes[axis] = sizes.begin()[axis];
    result.strides[axis] = strides.size() != 0 ? strides.begin()[axis] : static_cast<int64_t>(dense);
    dense *= static_cast<uint64_t>(result.sizes[axis]);
  }
  return result;
}

struct Cell {
  int64_t rows;
  int64_t cols;
};

inline constexpr Cell kTensor{GEMM8_WHOLE, GEMM8_WHOLE};
inline constexpr Cell kRow{1, GEMM8_WHOLE};
inline constexpr Cell kGroup{1, 128};
inline constexpr Cell kBlock{128, 128};

// A row-major grid of float32 scales over `matrix`, on its device. For a stack, one grid after another.
inline gemm8_scales scales(const float* data, Cell cell, const gemm8_tensor& matrix) {
  const auto cells = [](int64_t side, int64_t step) { return step > 0 ? side / step + (side % step > 0 ? 1 : 0) : 1; };
  const bool stacked = matrix.rank == 3;
  const int64_t rows = cells(matrix.sizes[stacked ? 1 : 0], cell.rows);
  const int64_t cols = cells(matrix.sizes[stacked ? 2 : 1], cell.cols);
  return {stacked ? tensor(data, GEMM8_FLOAT32, matrix.device, {matrix.sizes[0], rows, cols})
                  : tensor(data, GEMM8_FLOAT32, matrix.device, {rows, cols}),
          cell.rows, cell.cols, GEMM8_SCALES_STRIDED};
}

// ---- Operators ----

// An argument struct, zeroed and with its size set.
template <class Struct>
struct Sized : Struct {
  Sized() : Struct{} { this->size = sizeof(Struct); }
};

using QuantizeArgs = Sized<gemm8_quantize_args>;
using DequantizeArgs = Sized<gemm8_dequantize_args>;
using PackArgs = Sized<gemm8_pack_args>;
using ProductArgs = Sized<gemm8_product_args>;
using GroupedArgs = Sized<gemm8_grouped_args>;
using ExpertArgs = Sized<gemm8_expert_args>;
using EmbeddingArgs = Sized<gemm8_embedding_args>;

inline void quantize(const gemm8_quantize_args& args) { check(gemm8_quantize(&args)); }
inline void dequantize(const gemm8_dequantize_args& args) { check(gemm8_dequantize(&args)); }
inline void pack_mxfp4(const gemm8_pack_args& args) { check(gemm8_pack_mxfp4(&args)); }
inline void scaled_mm(const gemm8_product_args& args) { check(gemm8_scaled_mm(&args)); }
inline void linear(const gemm8_product_args& args) { check(gemm8_linear(&args)); }
inline void grouped_mm(const gemm8_grouped_args& args) { check(gemm8_grouped_mm(&args)); }
inline void batched_mm(const gemm8_grouped_args& args) { check(gemm8_batched_mm(&args)); }
inline void moe(const gemm8_expert_args& args) { check(gemm8_moe(&args)); }
inline void mlp(const gemm8_expert_args& args) { check(gemm8_mlp(&args)); }
inline void embedding(const gemm8_embedding_args& args) { check(gemm8_embedding(&args)); }

inline void check_ids(const gemm8_tensor& ids, int64_t vocabulary, void* stream = nullptr) {
  check(gemm8_check_ids(&ids, vocabulary, stream));
}

namespace detail {

template <class Args>
size_t bytes(gemm8_status (*query)(const Args*, size_t*), const Args& args) {
  size_t answer = 0;
  check(query(&args, &answer));
  return answer;
}

template <class Args>
std::vector<gemm8_candidate> list(gemm8_status (*query)(const Args*, gemm8_candidate_visitor, void*),
                                  const Args& args) {
  std::vector<gemm8_candidate> found;
  const auto append = [](const gemm8_candidate* candidate, void* user) {
    static_cast<std::vector<gemm8_candidate>*>(user)->push_back(*candidate);
  };
  check(query(&args, append, &found));
  return found;
}

}  // namespace detail

inline size_t workspace_bytes(const gemm8_quantize_args& args) { return detail::bytes(gemm8_quantize_workspace, args); }
inline size_t workspace_bytes(const gemm8_product_args& args) { return detail::bytes(gemm8_product_workspace, args); }
inline size_t workspace_bytes(const gemm8_grouped_args& args) { return detail::bytes(gemm8_grouped_workspace, args); }
inline size_t workspace_bytes(const gemm8_expert_args& args) { return detail::bytes(gemm8_expert_workspace, args); }

// For every number of tokens up to that of `args`.
inline size_t workspace_bound(const gemm8_product_args& args) {
  return detail::bytes(gemm8_product_workspace_bound, args);
}
inline size_t workspace_bound(const gemm8_grouped_args& args) {
  return detail::bytes(gemm8_grouped_workspace_bound, args);
}
inline size_t workspace_bound(const gemm8_expert_args& args) {
  return detail::bytes(gemm8_expert_workspace_bound, args);
}

inline std::vector<gemm8_candidate> candidates(const gemm8_product_args& args) {
  return detail::list(gemm8_product_candidates, args);
}
inline std::vector<gemm8_candidate> candidates(const gemm8_grouped_args& args) {
  return detail::list(gemm8_grouped_candidates, args);
}
inline std::vector<gemm8_candidate> candidates(const gemm8_expert_args& args) {
  return detail::list(gemm8_expert_candidates, args);
}

// ---- Plans ----

// A call uses one through `args.plan = plan.get()`.
class Plan {
 public:
  Plan() {
    gemm8_plan* plan = nullptr;
    check(gemm8_plan_create(&plan));
    plan_.reset(plan);
  }

  static Plan load(const std::string& path) {
    Plan plan;
    check(gemm8_plan_load(plan.get(), path.c_str()));
    return plan;
  }

  static Plan deserialize(std::string_view text) {
    Plan plan;
    check(gemm8_plan_deserialize(plan.get(), text.data(), text.size()));
    return plan;
  }

  void save(const std::string& path) const { check(gemm8_plan_save(get(), path.c_str())); }

  std::string serialize() const {
    const char* text = nullptr;
    size_t bytes = 0;
    check(gemm8_plan_serialize(get(), &text, &bytes));
    return {text, bytes};
  }

  gemm8_tuning tune(const gemm8_product_args& args, double budget_seconds = 0) {
    return tune_with(gemm8_tune, args, budget_seconds);
  }
  gemm8_tuning tune(const gemm8_grouped_args& args, double budget_seconds = 0) {
    return tune_with(gemm8_grouped_tune, args, budget_seconds);
  }
  gemm8_tuning tune(const gemm8_expert_args& args, double budget_seconds = 0) {
    return tune_with(gemm8_expert_tune, args, budget_seconds);
  }

  gemm8_plan* get() const { return plan_.get(); }

 private:
  template <class Args>
  gemm8_tuning tune_with(gemm8_status (*tuner)(const Args*, gemm8_plan*, gemm8_tuning*), const Args& args,
                         double budget_seconds) {
    Sized<gemm8_tuning> tuning;
    tuning.budget_seconds = budget_seconds;
    check(tuner(&args, plan_.get(), &tuning));
    return tuning;
  }

  std::unique_ptr<gemm8_plan, void (*)(gemm8_plan*)> plan_{nullptr, gemm8_plan_destroy};
};

// ---- The library ----

inline std::string_view version() { return gemm8_version(); }

inline std::string info() {
  const char* json = nullptr;
  check(gemm8_info(&json));
  return json;
}

inline std::string_view gpu_tier(int32_t index = 0) {
  const char* tier = nullptr;
  check(gemm8_gpu_tier(index, &tier));
  return tier;
}

inline void set_threads(int32_t threads) { check(gemm8_set_threads(threads)); }
inline int32_t threads() { return gemm8_threads(); }

}  // namespace gemm8

#endif  // GEMM8_GEMM8_HPP_
