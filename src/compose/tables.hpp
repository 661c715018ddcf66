// The tables of the operators that may take several launches, which are made of a back end's kernels.
#pragma once

#include "core/backend.hpp"

namespace gemm8::impl {

struct ComposedTables {
  explicit ComposedTables(const Backend& backend);

  // Each GEMM kernel behind a quantizer, under its own name; and the kernels that quantize by themselves.
  LinearKernelTable linear;
  // The expert kernels behind a norm and a router, under their own names; and the dense kernels, for an MLP.
  ExpertKernelTable experts;
};

// They last as long as the process.
const ComposedTables& composed_tables(const Backend& backend);

// The problem of `linear`. The input has its x and the type of its codes. Dynamic scales need only their granularity,
// and dynamic zero points their type. This describes the rest, and makes it the GEMM's activation.
LinearProblem linear_of(const GemmProblem& gemm, const Quantization& input);

}  // namespace gemm8::impl
