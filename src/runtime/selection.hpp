// Which row of a kernel table runs a problem: the one that was named, else the plan's, else the tier's default.
// Nothing here reads a tensor, and an empty problem is answered for as if it had one row and one channel.
#pragma once

#include "core/kernel.hpp"
#include "gemm8/gemm8.h"
#include "runtime/plan.hpp"

namespace gemm8::impl {

template <class Problem>
struct ChoiceFor {
  const KernelFor<Problem>* kernel = nullptr;
  size_t workspace_bytes = 0;
  int32_t origin = GEMM8_NOT_CHOSEN;
};
using Choice = ChoiceFor<GemmProblem>;

// `name` and `plan` may be null. Each thread remembers its recent answers by the addresses of `table` and `hardware`,
// which must therefore stay as they are for as long as the thread lives.
template <class Problem>
ChoiceFor<Problem> select(const Problem& problem, const TableFor<Problem>& table, const Hardware& hardware,
                          const char* name, const Plan* plan);

// The most workspace that a row needs for this problem, or with fewer tokens. Another library's rows count only if they
// may be selected: by the device's tier, or because a name or a plan has `steered` the choice.
template <class Problem>
size_t workspace_bound(const Problem& problem, const TableFor<Problem>& table, const Hardware& hardware, bool steered);

template <class Problem>
struct CandidateFor {
  const KernelFor<Problem>* kernel;
  const char* declined;
  double estimate;
  size_t workspace_bytes;
};
using Candidate = CandidateFor<GemmProblem>;

// Every row: the default, the others that accept by their estimates and with fallbacks last, then the rest.
template <class Problem>
std::vector<CandidateFor<Problem>> rank(const Problem& problem, const TableFor<Problem>& table,
                                        const Hardware& hardware);

}  // namespace gemm8::impl
