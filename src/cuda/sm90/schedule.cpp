#include "cuda/sm90/schedule.hpp"

namespace gemm8::impl::sm90 {
namespace {

// Two decode blocks, one of each launch, leave a multiprocessor enough for a quantizer's block between them.
int shared_bytes_for(const Shape& shape, const Hardware& hardware) {
  return shape.swapped() ? (hardware.shared_bytes_per_multiprocessor - 8 * 1024) / 2 : hardware.shared_bytes_per_block;
}

// A slightly shorter decode tile may spread the weight over all multiprocessors. Where they hold two blocks each, that
// leaves the next launch no room, which only pays for the tall shapes.
int even_channels(const Variant& variant, int64_t token_tiles, int64_t n, int clusters) {
  const int most = variant.shape.channels();
  const int64_t waves = ceil_div(token_tiles * ceil_div(n, most), clusters);
  if (variant.split > 2 || waves * variant.split > 2 || waves > variant.shape.warpgroups) return most;
  const auto even = static_cast<int>(round_up(ceil_div(n, waves * clusters / token_tiles), 8));
  return 4 * even >= 3 * most ? even : most;
}

// From the end of one launch's loads to the first of the next launch's, memory would idle for about two microseconds.
// Fetching more than fills that gap only delays the activation, which queues behind it.
void plan_overlap(Schedule& schedule, const Shape& shape, const Product& product, int depth) {
  if (!shape.swapped()) {
    schedule.early = shape.sums == Sums::kGrouped ? std::min(schedule.stages, 2) : schedule.stages;
    schedule.prefetch = product.m() <= 256 ? 2 : 0;
    schedule.lead = 4;
  } else {
    const double stage_bytes = static_cast<double>(product.n()) * schedule.split * kStageDepth;
    const double bytes = product.constant_weight ? 3.2e6 : 4.5e6;
    schedule.early = schedule.stages;
    schedule.prefetch = static_cast<int>(std::min(32.0, std::round(bytes / stage_bytes)));
    // Started sooner, the next launch takes bandwidth from this one and then has nothing left to fetch in the gap.
    schedule.lead = !product.constant_weight ? 1 : depth <= 8 ? depth : 4;
  }
  if (!product.constant_weight) schedule.early = 0;
}

}  // namespace

Schedule schedule_for(const Variant& variant, const Product& product, const Hardware& hardware) {
  const Shape& shape = variant.shape;
  Schedule schedule{};
  schedule.tokens = shape.tokens();
  schedule.channels = shape.channels();
  schedule.split = variant.split;
  schedule.pair = variant.pair;
  schedule.band = 16 / variant.pair;

  const int resident = hardware.clusters[schedule.cluster()];
  if (shape.swapped()) {
    const int64_t token_tiles = ceil_div(product.m(), shape.tokens());
    schedule.tokens = static_cast<int>(ceil_div(product.m(), token_tiles));
    schedule.channels = even_channels(variant, token_tiles, product.n(), resident);
  }

  // The fewest clusters that need no more waves: idle multiprocessors leave their power to the others.
  const auto units = static_cast<int>(count_units(product, schedule));
  const int units_each = shape.swapped() || variant.split > 1 ? 1 : ceil_div(units, resident);
  schedule.clusters = ceil_div(units, units_each);

  const auto depth = static_cast<int>(ceil_div(ceil_div(product.k(), kStageDepth), variant.split));
  const int budget = shared_bytes_for(shape, hardware);
  const int stages_that_might_fit = budget / layout_of(shape, schedule).stage_bytes;
  schedule.stages = static_cast<int>(std::min<int64_t>(std::min(kMaxStages, stages_that_might_fit), int64_t{depth} * units_each));
  while (layout_of(shape, schedule).total > budget) --schedule.stages;

  plan_overlap(schedule, shape, product, depth);
  return schedule;
}

}  // namespace gemm8::impl::sm90
