// cuBLASLt itself: loading it, asking it whether it takes a GEMM, and running that.
#pragma once

#include "core/kernel.hpp"

namespace gemm8::impl::cublaslt {

inline constexpr size_t kMaxWorkspaceBytes = size_t{30} << 20;

enum class Form {
  kScaled,  // the whole GEMM, with its scales and bias
  kPlain,   // only a . w^T, into an `out` of int32 or float32
};

struct Verdict {
  const char* declined = nullptr;
  size_t workspace_bytes = 0;
};

// Asks about the current device. The first question loads the library.
Verdict ask(const GemmProblem& gemm, Form form);

void multiply(const GemmProblem& gemm, Form form, const Context& context);

}  // namespace gemm8::impl::cublaslt
