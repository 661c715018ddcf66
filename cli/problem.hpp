// A product or a layer as the command line describes it.
#pragma once

#include <gemm8/gemm8.hpp>
#include <map>
#include <optional>

namespace gemm8::cli {

inline constexpr int64_t kMxfp4Group = 32;  // weights that share an exponent

struct Granularities {
  Cell a;
  Cell w;
};

// NOLINTBEGIN(bugprone-throwing-static-initialization): the parser takes its choices as maps
inline const std::map<std::string, gemm8_type> kInputs{
    {"fp8", GEMM8_FLOAT8_E4M3}, {"int8", GEMM8_INT8}, {"mxfp4", GEMM8_UINT8}};
inline const std::map<std::string, gemm8_type> kOutputs{{"bf16", GEMM8_BFLOAT16},   {"fp16", GEMM8_FLOAT16},
                                                        {"fp32", GEMM8_FLOAT32},    {"bfloat16", GEMM8_BFLOAT16},
                                                        {"float16", GEMM8_FLOAT16}, {"float32", GEMM8_FLOAT32}};
inline const std::map<std::string, Granularities> kScales{{"tensor", {kTensor, kTensor}},
                                                          {"token", {kRow, kTensor}},
                                                          {"channel", {kTensor, kRow}},
                                                          {"token-channel", {kRow, kRow}},
                                                          {"block", {kGroup, kBlock}}};
// NOLINTEND(bugprone-throwing-static-initialization)

struct Problem {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  std::string input = "fp8";  // "mxfp4" is the weights' type alone, and has scales of its own
  std::string output = "bf16";
  std::string scales = "token-channel";
  bool bias = false;
  bool fast_accum = false;
  bool constant_weight = false;
  bool batch_invariant = false;
  std::string kernel;  // empty: the library chooses
  std::string plan_path;
  bool norm = false;  // a linear layer, an MLP or an expert layer starts from the residual stream
  // At most one of these five is set. For a layer, N is the width between its two products, and K that of a token.
  bool linear = false;
  int64_t groups = 0;
  int64_t batch = 0;
  int64_t experts = 0;
  bool mlp = false;
  int64_t top_k = 1;
  bool gated = true;        // only the tuner takes a layer without a gate
  int64_t all_experts = 0;  // if above `experts`, tokens choose among so many, and other ranks hold the rest

  // Row-major tensors with null pointers, which is enough for a query or the tuner. It points into `kernel`.
  ProductArgs args(gemm8_device device) const;
  GroupedArgs grouped_args(gemm8_device device) const;
  ExpertArgs layer_args(gemm8_device device) const;

  // Calls `work` with the one of those three that describes the problem.
  template <class Work>
  auto with_args(gemm8_device device, const Work& work) const {
    check_operator();
    if (is_layer()) return work(layer_args(device));
    return is_dense() ? work(args(device)) : work(grouped_args(device));
  }

  void check_operator() const;
  bool is_mxfp4() const { return input == "mxfp4"; }
  std::string scales_name() const { return is_mxfp4() ? "group" : scales; }
  bool is_layer() const { return experts > 0 || mlp; }
  bool is_dense() const { return !is_layer() && groups == 0 && batch == 0; }
  const char* operator_name() const;
  int64_t outputs() const;
  double multiply_adds() const;

  std::optional<Plan> load_plan() const;

  std::string shape() const;    // 16 x 4096 x 4096
  std::string summary() const;  // fp8 to bf16, token-channel scales, bias
};

}  // namespace gemm8::cli
