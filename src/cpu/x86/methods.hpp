// The two ways to multiply. Each runs on any instruction set's routines.
#pragma once

#include "cpu/x86/routines.hpp"

namespace gemm8::impl::cpu {

// What one core takes, in cycles. Only the ratios matter: they choose between kernels.
struct Costs {
  double multiply;  // a vector of words
  double streamed;  // the same in the single pass, which loads more for each
  double widen;     // a cell
};

struct Method {
  const char* name;
  bool is_batch_invariant;
  const char* (*declines)(const GemmProblem& gemm, const Routines& routines);
  double (*cycles)(const GemmProblem& gemm, const Routines& routines, Costs costs);
  size_t (*workspace_bytes)(const GemmProblem& gemm, const Routines& routines);
  size_t (*workspace_bound)(const GemmProblem& gemm, const Routines& routines);
  // `microseconds` is the estimate for one thread.
  void (*run)(const GemmProblem& gemm, const Routines& routines, double microseconds, Word* workspace);
};

extern const Method kStream;
extern const Method kTiled;

}  // namespace gemm8::impl::cpu
