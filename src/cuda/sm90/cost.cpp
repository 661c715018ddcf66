#include "cuda/sm90/cost.hpp"

namespace gemm8::impl::sm90 {

Schedule schedule_for(const Variant& variant, const Product& product, const Hardware& hardware) {
  const Shape& shape = variant.shape;
  Schedule s{};
  s.tokens = shape.tokens();
  s.channels = shape.channels();
  s.split = variant.split;
  s.shared = variant.shared;
  const int slots = hardware.multiprocessors / s.cluster();
  if (shape.swapped()) {
    const int64_t rows = ceil_div(product.m(), shape.tokens());
    s.tokens = static_cast<int>(round_up(ceil_div(product.m(), rows), s.shared == Operand::kActivation ? 16 : 1));
    const int64_t waves = ceil_div(rows * ceil_div(product.n(), s.channels_per_cluster()), slots);
    if (s.split <= 2) s.channels = static_cast<int>(std::max<int64_t>(s.channels * 3 / 4, round_up(ceil_div(product.n(), waves * slots / rows * s.pair()), 8)));
  }
  s.band = 16 / (s.shared == Operand::kWeight ? 2 : 1);
  const int units = tile_order(product, s).count();
  s.clusters = s.split > 1 || shape.swapped() ? units : ceil_div(units, ceil_div(units, slots));
  const int budget = shape.swapped() ? 110 * 1024 : hardware.shared_bytes_per_block;
  const auto depth = ceil_div(ceil_div(product.k(), kStageDepth), s.split) * ceil_div(units, s.clusters);
  s.stages = static_cast<int>(std::min<int64_t>(kMaxStages, depth));
  while (s.stages > 2 && layout_of(shape, s).total > budget) --s.stages;
  s.prefetch = product.m() <= 128 ? (2 << 20) / (s.clusters * s.cluster() * s.channels_per_load() * kStageDepth) : 0;
  s.lead = 4;
  s.flags = shape.swapped() ? kEager | kPairs | kPromote128 : kDefer;
  if (tile_order(product, s).count() == ceil_div(product.n(), s.channels_per_cluster())) s.flags |= kEvictFirst;
  return s;
}

double microseconds(const Shape& shape, const Schedule& s, const Product& product, const Hardware& hardware) {
  const int units = tile_order(product, s).count();
  const int slots = hardware.clusters[s.cluster()];
  const double waves = ceil_div(units, slots);
  const double depth = ceil_div(ceil_div(product.k(), kStageDepth), s.split);
  const double tensor = shape.warpgroups * std::max(2.0 * shape.width, 64.0 + shape.width) + (shape.sums == Sums::kDirect ? 0 : 80);
  const double cache = (s.tokens_per_load() + s.channels_per_load()) * kStageDepth / 58.0 * (s.pair() > 1 ? 1.2 : 1);
  const double reduce = s.split > 1 ? 600 + 4.0 * s.tokens * s.channels / 20 : 300;
  const double work = waves * (depth * std::max({tensor, cache, 150.0}) + reduce) / 1700;
  const double memory = static_cast<double>(product.n() * product.k()) / (0.88 * hardware.memory_bytes_per_us);
  return std::max(work, memory) + 0.15 * std::min(work, memory) + (shape.swapped() ? 1 : 2.5);
}

}  // namespace gemm8::impl::sm90
