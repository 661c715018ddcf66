#include "runtime/plan.hpp"

#include <bit>

namespace gemm8::impl {

int64_t bucket_of(int64_t m) {
  const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(m)));
  return power <= 8 ? power : round_up(m, std::max<int64_t>(power / 8, 8));
}

PlanKey key_of(const Product& product, const Hardware& hardware) {
  return {.device = hardware.name,
          .input = product.w.type,
          .output = product.out.type,
          .scale_a = product.scale_a.granularity,
          .scale_w = product.scale_w.granularity,
          .fast_accum = product.fast_accum,
          .constant_weight = product.constant_weight,
          .batch_invariant = product.batch_invariant,
          .aligned = product.a.has_aligned_rows() && product.w.has_aligned_rows() && product.out.has_aligned_rows(),
          .n = product.n(),
          .k = product.k(),
          .m = bucket_of(product.m())};
}

std::optional<PlanEntry> Plan::find(const PlanKey& key) const {
  const std::lock_guard lock(mutex_);
  const auto entry = entries_.find(key);
  return entry != entries_.end() ? std::optional(entry->second) : std::nullopt;
}

PlanEntries Plan::entries() const {
  const std::lock_guard lock(mutex_);
  return entries_;
}

// Moving nodes allocates nothing, so this cannot stop half way.
void Plan::merge(PlanEntries newer) {
  const std::lock_guard lock(mutex_);
  for (const auto& entry : newer) entries_.erase(entry.first);
  entries_.merge(newer);
  stamp_.store(fresh_stamp(), std::memory_order_release);
}

uint64_t Plan::fresh_stamp() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

const Plan* startup_plan() { return nullptr; }

}  // namespace gemm8::impl
