// A plan in memory: which kernel a tuner found fastest for each problem.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <tuple>

#include "core/kernel.hpp"

namespace gemm8::impl {

// It holds names, so that an entry for a later release's types or options is kept, and simply never matches.
struct PlanKey {
  std::string device;
  std::string input;
  std::string output;
  std::string scale_a;
  std::string scale_w;
  // An operator on a stack of weights is named here, so that releases which lack it never match its entries.
  std::set<std::string> options;
  bool aligned = true;  // the rows of a, w and out: other layouts favour other kernels
  int64_t n = 0;
  int64_t k = 0;
  int64_t bucket = 0;
  int64_t groups = 0;  // the weights in the stack
  int64_t top_k = 0;   // an expert layer's slots for each token

  auto fields() const {
    return std::tie(device, input, output, scale_a, scale_w, options, aligned, n, k, groups, top_k, bucket);
  }
  bool operator<(const PlanKey& other) const { return fields() < other.fields(); }
};

// The top of the bucket that M lies in.
// Powers of two up to 8, multiples of 8 up to 64, then four steps to each doubling. Plans on disk depend on this.
int64_t bucket_of(int64_t m);

PlanKey key_of(const GemmProblem& gemm, const Hardware& hardware);
PlanKey key_of(const LinearProblem& problem, const Hardware& hardware);
PlanKey key_of(const GroupedGemm& problem, const Hardware& hardware);
PlanKey key_of(const ExpertLayer& layer, const Hardware& hardware);

struct PlanEntry {
  std::string kernel;
  int64_t m = 1;  // where in the bucket it was timed
  double kernel_us = 0;
  double default_us = 0;
  // A GEMM's entry also serves a `linear` that has none of its own. With this, it gives way to a single launch.
  bool gemm_only = false;
};

using PlanEntries = std::map<PlanKey, PlanEntry>;

class Plan {
 public:
  // Changes with the entries, and is never zero or the same for two plans: what was decided under it can be reused.
  uint64_t stamp() const { return stamp_.load(std::memory_order_acquire); }

  std::optional<PlanEntry> find(const PlanKey& key) const;
  PlanEntries entries() const;

  // Adds all of them, replacing those with the same key.
  void merge(PlanEntries newer);

 private:
  static uint64_t fresh_stamp();

  mutable std::mutex mutex_;
  PlanEntries entries_;
  std::atomic<uint64_t> stamp_ = fresh_stamp();
};

}  // namespace gemm8::impl

struct gemm8_plan : gemm8::impl::Plan {};
