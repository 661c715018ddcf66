#include "cuda/sm90/cost.hpp"

namespace gemm8::impl::sm90 {

Schedule schedule_for(const Variant& variant, const Product& product, const Hardware& hardware) {
  const Shape& shape = variant.shape;
  Schedule s{};
  s.tokens = shape.tokens();
  s.channels = shape.channels();
  s.split = variant.split;
  s.pair = variant.pair;
  s.band = 16 / s.pair;
  const int slots = hardware.clusters[s.cluster()];
  if (shape.swapped()) {
    const int64_t rows = ceil_div(product.m(), shape.tokens());
    s.tokens = static_cast<int>(ceil_div(product.m(), rows));
    // A slightly shorter tile may spread the weight over all multiprocessors.
    const int64_t waves = ceil_div(rows * ceil_div(product.n(), s.channels), slots);
    const auto even = static_cast<int>(round_up(ceil_div(product.n(), waves * slots / rows), 8));
    if (s.split <= 2 && waves * s.split <= 2 && 4 * even >= 3 * s.channels && (shape.warpgroups == 2 || waves == 1)) s.channels = even;
  }
  const int units = tile_order(product, s).count();
  const bool persistent = !shape.swapped() && s.split == 1;
  s.clusters = persistent ? ceil_div(units, ceil_div(units, slots)) : units;

  const int budget = shape.swapped() ? 110 * 1024 : hardware.shared_bytes_per_block;
  const auto depth = ceil_div(ceil_div(product.k(), kStageDepth), s.split);
  s.stages = static_cast<int>(std::min<int64_t>(kMaxStages, depth * ceil_div(units, s.clusters)));
  while (s.stages > 2 && layout_of(shape, s).total > budget) --s.stages;

  const double wave_bytes = 1.0 * std::min<int64_t>(product.n(), int64_t{s.clusters} * s.channels) * s.split * kStageDepth;
  if (shape.swapped()) {
    s.early = product.constant_weight ? s.stages : 0;
    s.prefetch = static_cast<int>(std::min(32.0, (product.constant_weight ? 3.2e6 : 4.5e6) / wave_bytes + 0.5));
    s.lead = !product.constant_weight ? 1 : depth <= 8 ? 8 : 4;
  } else {
    s.early = product.constant_weight ? std::min(s.stages, 2) : 0;
    s.lead = 4;
  }
  return s;
}

double microseconds(const Shape& shape, const Schedule& s, const Product& product, const Hardware& hardware) {
  const int units = tile_order(product, s).count();
  const double waves = ceil_div(units, hardware.clusters[s.cluster()]);
  const double depth = ceil_div(ceil_div(product.k(), kStageDepth), s.split);
  const double tensor = shape.warpgroups * 2.0 * shape.width + (shape.sums == Sums::kDirect ? 0 : 80);
  const double cache = (s.tokens + s.channels) * 1.6;
  const double reduce = s.split > 1 ? 1000 + s.tokens * s.channels / 5.0 : 500 + s.tokens * s.channels / 25.0;
  const double work = waves * (depth * std::max({tensor, cache, 250.0}) + reduce) / 1700;
  const double memory = static_cast<double>(product.n() * product.k()) / (0.9 * hardware.memory_bytes_per_us);
  return std::max(work, memory) + 0.15 * std::min(work, memory) + (shape.swapped() ? 1 : 2);
}

}  // namespace gemm8::impl::sm90
