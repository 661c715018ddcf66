// A router's operands, and the experts that it must pick. It shares no code with the library.
#pragma once

#include "support/oracle.hpp"

namespace gemm8::test {

enum class Logits {
  kNone,  // the layer has ids
  kOrdinary,
  kTied,  // a few values only, and minus infinity
  kWithNan,
  kFromWeight,
};

struct RouterCase {
  Logits logits = Logits::kNone;
  int64_t experts = 0;              // zero for the stacks' own, less the shared ones
  gemm8_type type = GEMM8_FLOAT32;  // of the logits or the weight
  gemm8_type bias = GEMM8_ABSENT;
  gemm8_type correction_bias = GEMM8_ABSENT;
  bool sigmoid = false;
  bool renormalize = true;
  int64_t groups = 1;
  int64_t top_groups = 1;
  int64_t shared_experts = 0;
  double scaling_factor = 1;
  bool padding = false;
  Layout layout = Layout::kDense;
};
std::string describe(const RouterCase& router);

struct Picks {
  std::vector<std::pair<int64_t, double>> winners;  // ids and weights
  bool certain = true;                              // else rounding may decide between two experts
};

class RouterOperands {
 public:
  // Describes them in `args`. `x` bounds the input of a router with a weight, whose `experts` is not zero here.
  std::vector<Picks> make(const RouterCase& router, int64_t top_k, const Expected& x, uint64_t seed,
                          int64_t first_token, gemm8_router& args);

 private:
  Tensor values_;  // the logits or the weight
  Tensor bias_;
  Tensor correction_bias_;
  Tensor padding_;
};

}  // namespace gemm8::test
