// What a layer makes of its floats before its first GEMM: an optional norm, and codes.
#pragma once

#include "support/oracle.hpp"

namespace gemm8::test {

enum class Start {
  kPlain,
  kNorm,
  kResidual,  // the sum has memory of its own
  kInPlace,   // the sum replaces the residual
};
inline constexpr Start kNormStarts[] = {Start::kNorm, Start::kResidual, Start::kInPlace};

struct NormCase {
  Start start = Start::kPlain;
  double offset = 0;
  Layout layout = Layout::kDense;  // of the weight, the residual and the sum
};
std::string describe(const NormCase& norm);

class NormOperands {
 public:
  // Describes them in `args`, and returns the bounds of what is quantized. The rows of `x` are an endless matrix's,
  // from `first_token` on.
  Expected make(const NormCase& norm, const Tensor& x, uint64_t seed, int64_t first_token, gemm8_norm& args);

  // Runs gemm8_quantize alone, and turns a call's floats, their scales and its norm into the resulting codes.
  void unfuse(gemm8_tensor& x, gemm8_scales& scales, gemm8_norm& norm, gemm8_type type, Cell cell);

  // Before each call.
  void reset();

  // After it: empty if the sum is right to the bit, and nothing else of these was written.
  std::string mismatches() const;

 private:
  Start start_ = Start::kPlain;
  Tensor weight_;
  Tensor residual_;
  Tensor sum_;
  Tensor h_;
  Tensor codes_;
  Grid scales_;
  mutable std::vector<uint8_t> passed_;  // the image of a right sum: an equal one needs no second look
};

// A norm's last bits are the library's choice, and they may tip a rounding. These are the lowest codes that it may
// give, and how far each real value may lie from theirs.
struct LooseCodes {
  LooseCodes() = default;
  // A dynamic grid gets its values here.
  LooseCodes(const Expected& values, Grid& grid, bool dynamic, gemm8_type type, Layout layout = Layout::kDense);

  Tensor codes;
  std::vector<float> radii;  // by rows
};

}  // namespace gemm8::test
