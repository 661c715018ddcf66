// Which row of a kernel table runs a product: the one that was named, else the plan's, else the lowest estimate.
// Nothing here reads a tensor, and an empty product is answered for as if it had one row and one channel.
#pragma once

#include "core/kernel.hpp"
#include "gemm8/gemm8.h"
#include "runtime/plan.hpp"

namespace gemm8::impl {

struct Choice {
  const Kernel* kernel = nullptr;
  size_t workspace_bytes = 0;
  int32_t origin = GEMM8_NOT_CHOSEN;
};

// `name` and `plan` may be null. Each thread remembers its recent answers by the addresses of `table` and `hardware`,
// which must therefore stay as they are for as long as the thread lives.
Choice select(const Product& product, const KernelTable& table, const Hardware& hardware, const char* name,
              const Plan* plan);

// The most workspace that a row needs for this product, or with fewer tokens. Another library's rows count only if they
// may be selected: by the device's tier, or because a name or a plan has `steered` the choice.
size_t workspace_bound(const Product& product, const KernelTable& table, const Hardware& hardware, bool steered);

struct Candidate {
  const Kernel* kernel;
  const char* declined;
  double estimate;
  size_t workspace_bytes;
};

// Every row: those that accept by their estimates, then the rest.
std::vector<Candidate> rank(const Product& product, const KernelTable& table, const Hardware& hardware);

}  // namespace gemm8::impl
