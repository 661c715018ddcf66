#include "cuda/sm90/cost.hpp"

namespace gemm8::impl::sm90 {

Schedule schedule_for(const Variant& variant, const Product& product, const Hardware& hardware) {
  const Shape& shape = variant.shape;
  Schedule s{shape.tokens(), shape.channels(), variant.split, variant.multicast};
  const int slots = hardware.multiprocessors / s.cluster();
  if (shape.swapped()) {
    const int64_t rows = ceil_div(product.m(), shape.tokens());
    s.tokens = static_cast<int>(round_up(ceil_div(product.m(), rows), s.multicast == Multicast::kActivation ? 16 : 1));
    const int64_t waves = ceil_div(rows * ceil_div(product.n(), s.channels_per_cluster()), slots);
    s.channels = static_cast<int>(round_up(ceil_div(product.n(), waves * slots / rows * s.pair()), 8));
  }
  s.band = 16 / (s.multicast == Multicast::kWeight ? 2 : 1);
  const int units = tile_order(product, s).count();
  s.clusters = s.split > 1 ? units : ceil_div(units, ceil_div(units, slots));
  const int budget = shape.swapped() ? 110 * 1024 : hardware.shared_bytes_per_block;
  const auto depth = ceil_div(ceil_div(product.k(), kStageDepth), s.split) * ceil_div(units, s.clusters);
  s.half_staging = shape.holds_results();
  s.stages = static_cast<int>(std::min<int64_t>(kMaxStages, depth));
  while (s.stages > 2 && layout_of(shape, s, s.clusters < units).total > budget) --s.stages;
  s.prefetch = product.m() <= 256 ? (8 << 20) / (s.clusters * s.cluster() * s.channels_per_load() * kStageDepth) : 0;
  s.lead = 4;
  s.flags = shape.swapped() ? kEager | kPairs : kOrdered;
  if (tile_order(product, s).count() == ceil_div(product.n(), s.channels_per_cluster())) s.flags |= kEvictFirst;
  return s;
}

double microseconds(const Shape& shape, const Schedule& s, const Product& product, const Hardware& hardware) {
  const int units = tile_order(product, s).count();
  const int slots = shape.swapped() ? hardware.multiprocessors / s.cluster() : hardware.clusters[s.cluster()];
  const double waves = ceil_div(units, slots);
  const double depth = ceil_div(ceil_div(product.k(), kStageDepth), s.split);
  const double tensor = shape.warpgroups * std::max(2.0 * shape.width, 64.0 + shape.width) + (shape.sums == Sums::kDirect ? 0 : 80);
  const double cache = (s.tokens_per_load() + s.channels_per_load()) * kStageDepth / 42.0;
  const double reduce = s.split > 1 ? 600 + 4.0 * s.tokens * s.channels / 20 : 300;
  const double work = waves * (depth * std::max({tensor, cache, 150.0}) + reduce) / 1700;
  const double memory = static_cast<double>(product.n() * product.k()) / (0.88 * hardware.memory_bytes_per_us);
  return std::max(work, memory) + 0.15 * std::min(work, memory) + (shape.swapped() ? 1 : 2.5);
}

}  // namespace gemm8::impl::sm90
