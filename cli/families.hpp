// The weights that a config.json implies, for when the checkpoint's own tensors are not at hand.
#pragma once

#include "checkpoint.hpp"

namespace gemm8::cli {

struct ImpliedWeights {
  std::vector<StoredTensor> tensors;        // under the names that a checkpoint would give them
  std::vector<std::string> unknown_layers;  // kinds of layer that the config names, but whose weights it does not imply
};

ImpliedWeights implied_weights(const Config& config);

}  // namespace gemm8::cli
