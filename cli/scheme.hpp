// The quantization scheme that a checkpoint states.
#pragma once

#include "checkpoint.hpp"
#include "problem.hpp"

namespace gemm8::cli {

struct Scheme {
  Problem kind;                // of its 8-bit weights. The scales are empty if the command lacks their scheme.
  bool mxfp4_experts = false;  // its experts are MXFP4, whatever the other weights are
  std::string lacking{};       // the name of a 4-bit format that the command lacks

  // Whether the command knows the experts' scheme, and lacks that of all the other weights.
  bool experts_alone() const { return mxfp4_experts && kind.scales.empty(); }
};

// `kind` with the codes, scales and result type that the checkpoint states. Of several 8-bit schemes, the first counts.
Scheme scheme_of(const Config& config, Problem kind);

}  // namespace gemm8::cli
