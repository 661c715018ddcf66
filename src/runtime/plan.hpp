// A plan in memory: which kernel a tuner found fastest for each problem.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include "core/kernel.hpp"

namespace gemm8::impl {

struct PlanKey {
  std::string device;
  Type input = Type::kAbsent;
  Type output = Type::kAbsent;
  Granularity scale_a = Granularity::kTensor;
  Granularity scale_w = Granularity::kTensor;
  bool fast_accum = false;
  bool constant_weight = false;
  bool batch_invariant = false;
  bool aligned = true;  // the rows of a, w and out: other layouts favour other kernels
  int64_t n = 0;
  int64_t k = 0;
  int64_t m = 0;  // the top of its bucket

  auto operator<=>(const PlanKey&) const = default;
};

// Powers of two up to 8, multiples of 8 up to 64, then four steps to each doubling. Plans on disk depend on this.
int64_t bucket_of(int64_t m);

PlanKey key_of(const Product& product, const Hardware& hardware);

struct PlanEntry {
  std::string kernel;
  double kernel_us = 0;  // both times are for the reader only
  double default_us = 0;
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

// The plan in the file that GEMM8_PLAN names, or null.
const Plan* startup_plan();

}  // namespace gemm8::impl

struct gemm8_plan : gemm8::impl::Plan {};
