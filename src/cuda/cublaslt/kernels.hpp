#pragma once

#include "cuda/cublaslt/matmul.hpp"

namespace gemm8::impl::cublaslt {

using Ask = Verdict (*)(const GemmProblem& gemm, Form form);

// Adds two rows, or none in a build whose toolkit lacks cuBLASLt's header. A test may answer in the library's place.
void add_kernels(KernelTable& table, Ask stand_in = nullptr);

// Turns the sums of a plain GEMM, which have aligned rows of a multiple of 4 channels, into the GEMM's results.
void launch_epilogue(const GemmProblem& gemm, const Matrix& sums, const Context& context);

}  // namespace gemm8::impl::cublaslt
