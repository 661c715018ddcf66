#include "runtime/plan.hpp"

#include <bit>

#include "core/error.hpp"
#include "core/experts.hpp"
#include "core/names.hpp"

namespace gemm8::impl {

int64_t bucket_of(int64_t m) {
  const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(m)));
  return power <= 8 ? power : round_up(m, std::max<int64_t>(power / 8, 8));
}

PlanKey key_of(const GemmProblem& gemm, const Hardware& hardware) {
  // Every member is named, so that a new one stops the build until it is in the key, or here among those that all
  // calls share an entry across: the epilogue's vectors, and the hint.
  [[maybe_unused]] const auto& [a, w, out, scale_a, scale_w, bias, zero_points, weight_sums, fast_accum,
                                constant_weight, batch_invariant, follows] = gemm;
  std::set<std::string> options;
  if (fast_accum) options.emplace("fast_accum");
  if (constant_weight) options.emplace("constant_weight");
  if (batch_invariant) options.emplace("batch_invariant");
  return {.device = hardware.name,
          .input = a.type == w.type ? name_of(w.type) : concat(name_of(a.type), " x ", name_of(w.type)),
          .output = name_of(out.type),
          .scale_a = name_of(scale_a.granularity),
          .scale_w = name_of(scale_w.granularity),
          .options = std::move(options),
          .aligned = a.has_aligned_rows() && w.has_aligned_rows() && out.has_aligned_rows(),
          .n = gemm.n(),
          .k = gemm.k(),
          .bucket = bucket_of(gemm.m())};
}

PlanKey key_of(const LinearProblem& problem, const Hardware& hardware) {
  GemmProblem gemm = problem.gemm;
  gemm.a = problem.input.x;
  PlanKey key = key_of(gemm, hardware);
  if (problem.input.norm.is_present()) key.options.emplace("rms_norm");
  return key;
}

PlanKey key_of(const GroupedGemm& problem, const Hardware& hardware) {
  [[maybe_unused]] const auto& [first, groups, strides, offsets] = problem;
  PlanKey key = key_of(first, hardware);
  key.options.emplace(problem.batched() ? "batched_mm" : "grouped_mm");
  key.aligned = key.aligned && (strides.a | strides.w | strides.out * bytes_of(first.out.type)) % 16 == 0;
  key.groups = groups;
  return key;
}

// That of its first GEMM, and what the rest adds. All functions cost about the same, and so does what comes before any
// kernel of a routed layer.
PlanKey key_of(const ExpertLayer& layer, const Hardware& hardware) {
  [[maybe_unused]] const auto& [x, scale_x, dynamic, norm, w13, w2, routing, router, activation, scale_hidden, out,
                                fast_accum, constant_weight, batch_invariant] = layer;
  GemmProblem first;
  first.a = x;
  first.scale_a = scale_x;
  first.out = out;
  first.w = w13.w;
  first.scale_w = w13.scales;
  first.fast_accum = fast_accum;
  first.constant_weight = constant_weight;
  first.batch_invariant = batch_invariant;
  PlanKey key = key_of(first, hardware);
  if (w2.scales.granularity != w13.scales.granularity) key.scale_w += concat(", ", name_of(w2.scales.granularity));
  key.aligned = key.aligned && w2.w.has_aligned_rows() && (w13.w_stride | w2.w_stride) % 16 == 0;
  const bool routed = routing.ids.type != Type::kAbsent;
  key.options.emplace(routed ? "moe" : "mlp");
  if (!activation.gated()) key.options.emplace("ungated");
  if (scale_hidden != nullptr) key.options.emplace("scale_hidden");
  if (!routed && norm.is_present()) key.options.emplace("rms_norm");
  if (routed) {
    key.groups = routing.experts;
    key.top_k = routing.slots();
  }
  return key;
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

}  // namespace gemm8::impl
