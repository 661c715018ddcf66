// One expert layer or gated MLP, with its data and its expected result, for any number of kernels to run.
#pragma once

#include "support/expert_oracle.hpp"
#include "support/router_case.hpp"

namespace gemm8::test {

enum class Ids {
  kUniform,  // over the held experts; a token may name one twice
  kSkewed,   // the first experts get most
  kOne,      // every slot names the last expert
  kShard,    // over three times as many as are held
  kGarbage,  // half are negative, huge, or held only in their low 32 bits
  kNone,     // no id is held
};

enum class Input { kDynamic, kStatic, kCodes };

struct ExpertCase {
  int64_t tokens = 1;
  int64_t experts = 1;
  int64_t top_k = 1;  // zero makes it a gated MLP
  int64_t hidden = 1;
  int64_t inner = 1;
  gemm8_type type = GEMM8_FLOAT8_E4M3;
  Cell cell_x = kPerRow;
  Cell cell13 = kPerRow;
  Cell cell2 = kPerRow;
  Input input = Input::kDynamic;
  gemm8_type x = GEMM8_BFLOAT16;
  gemm8_type out = GEMM8_BFLOAT16;
  gemm8_type bias13 = GEMM8_ABSENT;
  gemm8_type bias2 = GEMM8_ABSENT;
  Formula formula;
  bool scale_hidden = false;  // a static one, at which the largest hidden values saturate
  NormCase norm;
  uint64_t options = 0;
  bool nan_tokens = false;

  RouterCase router;
  Ids ids = Ids::kUniform;  // a slot whose id is not held has a NaN for its weight
  gemm8_type id_type = GEMM8_INT32;
  gemm8_type weight_type = GEMM8_FLOAT32;
  int64_t first_expert = 0;
  gemm8_type map = GEMM8_ABSENT;

  Layout layout_x = Layout::kDense;
  Layout layout_scale_x = Layout::kDense;
  Layout layout_routing = Layout::kDense;
  Layout layout_out = Layout::kDense;
  WeightLayout layout13;
  WeightLayout layout2;

  uint64_t seed = 0;
  int64_t first_token = 0;  // the tokens and their routing are these rows of endless ones
};

// Every function and gating. Gates and up values have a deviation of about 1.5, so many reach these limits.
inline constexpr Formula kFormulas[] = {
    {},
    {.function = GEMM8_GELU_TANH},
    {.function = GEMM8_GELU},
    {.function = GEMM8_RELU2},
    {.function = GEMM8_RELU, .limit = 1},
    {.limit = 1},
    {.limit = 0.5F, .clamp_after = true},
    {.alpha = 3},
    {.beta = 1},
    {.gating = GEMM8_GATE_INTERLEAVED},
    {.gating = GEMM8_GATE_INTERLEAVED, .limit = 1.25F, .alpha = 1.702F, .beta = 1},
    {.gating = GEMM8_UNGATED},
    {.function = GEMM8_GELU_TANH, .gating = GEMM8_UNGATED},
    {.function = GEMM8_GELU, .gating = GEMM8_UNGATED},
    {.function = GEMM8_RELU2, .gating = GEMM8_UNGATED},
    {.function = GEMM8_RELU, .gating = GEMM8_UNGATED},
    {.function = GEMM8_SITU, .softcap = 0.8F},
    {.function = GEMM8_SITU, .softcap = 2, .up_softcap = 1},
};

// The four schemes that checkpoints come in: FP8 by block, channel and tensor, and INT8 by channel.
std::vector<ExpertCase> in_each_scheme(const ExpertCase& layer);

// The layer with MXFP4 weights, and activations by group.
ExpertCase with_mxfp4(ExpertCase layer);

class ExpertRun : public StackRun<gemm8_expert_args> {
 public:
  ExpertRun(DeviceTest& test, const ExpertCase& layer);

  // Checks each kernel against the oracle, and against gemm8_quantize and itself on the codes.
  void check_all_and_unfused();

  // The share of the tokens whose experts rounding may decide.
  double unjudged() const;

 private:
  Expected make_input(const ExpertCase& layer);
  void make_shard(const ExpertCase& layer, int64_t ids);
  void make_routing(const ExpertCase& layer);
  void make_router(const ExpertCase& layer, const Expected& x);
  std::string mismatches() const override { return expected_.mismatches(out_); }

  LayerOperands operands_;
  Tensor x_;
  Tensor ids_;
  Tensor weights_;
  Tensor map_;
  Tensor scale_hidden_;
  RouterOperands router_;
  ExpectedLayer expected_;
};

}  // namespace gemm8::test
