// What an expert layer must give. The oracle leaves the hidden values unquantized, since how finely they are quantized
// is the library's choice, and works out the variance that rounding them by row would add to each result.
#pragma once

#include "support/stacks.hpp"

namespace gemm8::test {

struct Slot {
  int64_t expert;  // an index into the stacks, or -1
  double weight;
};

// As in gemm8_expert_args, where zero is the default.
struct Formula {
  int32_t function = GEMM8_SILU;
  int32_t gating = GEMM8_GATE_HALVES;
  float limit = 0;
  float alpha = 0;
  float beta = 0;
  bool clamp_after = false;
  float softcap = 0;
  float up_softcap = 0;
};

struct LayerOperands {
  LooseCodes x;
  Grid scale_x;
  Weights w13;
  Weights w2;
  std::vector<std::vector<Slot>> slots;  // for each token
  std::vector<bool> unjudged;            // for each token: whether its result may be anything
  Formula formula;
  double scale_hidden = 0;  // or a static one
};

class ExpectedLayer {
 public:
  ExpectedLayer() = default;
  // A product's sum may be off by about `accumulation` times the root of its terms' squares.
  ExpectedLayer(const LayerOperands& layer, double accumulation);

  // Empty if the errors of each element, of each token and of all together fit the variances, and nothing else was
  // written; else what is wrong.
  std::string mismatches(const Tensor& got) const;

 private:
  void add_expert(const LayerOperands& layer, int64_t expert, double accumulation);

  int64_t tokens_ = 0;
  int64_t hidden_ = 0;
  int64_t distinct_columns_ = 0;  // equal rows of w2 give columns whose errors are one draw
  std::vector<bool> unjudged_;
  std::vector<float> x_;
  std::vector<double> values_;
  std::vector<double> variances_;
};

}  // namespace gemm8::test
