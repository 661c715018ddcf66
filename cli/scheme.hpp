// The quantization scheme that a checkpoint states.
#pragma once

#include "checkpoint.hpp"
#include "problem.hpp"

namespace gemm8::cli {

// `kind` with the codes, scales and result type that the checkpoint states. Of several schemes, the first counts.
// The scales are empty for a scheme that the command lacks.
Problem kind_of(const Config& config, Problem kind);

}  // namespace gemm8::cli
