// A kernel is one entry of a table. Selection, the tuner, the tests and `gemm8 explain` all walk these entries.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "core/experts.hpp"

struct gemm8_plan;

namespace gemm8::impl {

// Which kernels are a device's default.
enum class Tier : int32_t {
  kTuned,     // ours, which were written for this architecture and measured on it
  kPortable,  // ours, which were not, because the user would not have the library
  kLibrary,   // the vendor's library where it takes the problem, and ours elsewhere
};

// What selection knows of a device. It is plain data, so that tests can describe a card that they lack.
struct Hardware {
  std::string name;
  int capability = 0;  // 90 for Hopper; 0 on the CPU
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;
  int shared_bytes_per_multiprocessor = 0;
  int64_t cache_bytes = 0;  // of the last level
  double memory_bytes_per_us = 0;
  // By cluster size: how many clusters run at once if each block takes a whole multiprocessor. Zero before Hopper.
  std::array<int, 9> clusters{};
  Tier tier = Tier::kTuned;
};

inline constexpr size_t kWorkspaceAlignment = 256;

// The device is current, and the workspace is aligned and as large as was asked for.
struct Context {
  const Hardware& hardware;
  void* stream;
  std::byte* workspace;
  const gemm8_plan* plan = nullptr;  // the call's, for the GEMMs within an operator of several launches

  // For what follows the workspace's first bytes.
  Context after(size_t bytes) const { return {hardware, stream, workspace + bytes, plan}; }
};

// Answers are cached. Of a problem's pointers, they may depend only on the alignment up to 16 bytes: a query's are
// null.
template <class Problem>
class KernelFor {
 public:
  explicit KernelFor(std::string name) : name_(std::move(name)) {}
  KernelFor(const KernelFor&) = delete;
  KernelFor& operator=(const KernelFor&) = delete;
  virtual ~KernelFor() = default;

  const std::string& name() const { return name_; }

  // Null if the kernel can run the problem; else the reason, as a literal. The other methods need a null here.
  virtual const char* declines(const Problem& problem, const Hardware& hardware) const = 0;

  // In microseconds. Infinity keeps a kernel from being the default: only a plan or its name selects it.
  virtual double estimate(const Problem& problem, const Hardware& hardware) const = 0;

  // Whether `declines` may load another library, and ask it about the current device. Such a kernel is the default
  // wherever it accepts on a device of Tier::kLibrary, and nowhere else.
  virtual bool is_external() const { return false; }

  // Whether it was written for other cards or other problems. It is then the default only where no other kernel
  // accepts.
  virtual bool is_fallback(const Problem& /*problem*/, const Hardware& /*hardware*/) const { return false; }

  virtual size_t workspace_bytes(const Problem& /*problem*/, const Hardware& /*hardware*/) const { return 0; }

  // At least workspace_bytes of every problem that it accepts and that differs from this one only by fewer tokens. It
  // may be asked of a problem that it declines. The default is for a kernel whose needs never fall as tokens are added.
  virtual size_t workspace_bound(const Problem& problem, const Hardware& hardware) const {
    return declines(problem, hardware) == nullptr ? workspace_bytes(problem, hardware) : 0;
  }

  virtual void launch(const Problem& problem, const Context& context) const = 0;

  // Whether an expert kernel takes a router with logits, in place of ids and weights.
  virtual bool takes_logits() const { return false; }

 private:
  std::string name_;
};

// For every problem, some entry accepts. Under batch_invariant, all entries that accept on one device give the same
// bits.
template <class Problem>
using TableFor = std::vector<std::unique_ptr<const KernelFor<Problem>>>;

using Kernel = KernelFor<GemmProblem>;
using LinearKernel = KernelFor<LinearProblem>;
using GroupedKernel = KernelFor<GroupedGemm>;
using ExpertKernel = KernelFor<ExpertLayer>;

using KernelTable = TableFor<GemmProblem>;
using LinearKernelTable = TableFor<LinearProblem>;
using GroupedKernelTable = TableFor<GroupedGemm>;
using ExpertKernelTable = TableFor<ExpertLayer>;

}  // namespace gemm8::impl
