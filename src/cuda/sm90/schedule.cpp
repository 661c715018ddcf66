#include "cuda/sm90/schedule.hpp"

#include <cmath>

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
constexpr double kPrefetchBytes = 4.2e6;

// A launch that starts too soon takes bandwidth from this one, and then has nothing left to fetch in the gap. So it
// starts when what is left to read takes about three microseconds, and not long before the last load.
int lead_for(const Schedule& schedule, const Product& product, const Hardware& hardware, double stage_bytes) {
  const double bandwidth = hardware.memory_bytes_per_us;
  // Blocks beyond one a multiprocessor hold the next launch back by themselves.
  const double blocks = std::clamp(1.0 * schedule.clusters * schedule.split / hardware.multiprocessors, 1.0, 2.0);
  const double by_time = (product.constant_weight ? 3.7 : 3.1) * blocks * bandwidth / stage_bytes;
  const double by_ring = product.constant_weight ? schedule.stages * (0.7 + bandwidth / 6e6) : schedule.stages + 1;
  return static_cast<int>(std::lround(std::min(by_time, by_ring))) - schedule.stages;
}

void plan_overlap(Schedule& schedule, const Shape& shape, const Product& product, const Hardware& hardware) {
  schedule.early = product.constant_weight ? schedule.stages : 0;
  if (shape.swapped()) {
    const double stage_bytes = static_cast<double>(product.n()) * schedule.split * kStageDepth;
    schedule.prefetch = static_cast<int>(std::lround(std::min(32.0, kPrefetchBytes / stage_bytes)));
    schedule.lead = lead_for(schedule, product, hardware, stage_bytes);
  } else {
    // Group scales come by a slower path, and a whole ring of weights ahead of them delays the first stage.
    if (shape.sums == Sums::kGrouped) schedule.early = std::min(schedule.early, 2);
    schedule.prefetch = product.m() <= 256 ? 2 : 0;
    schedule.lead = schedule.stages;
  }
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
  schedule.stages =
      static_cast<int>(std::min<int64_t>(std::min(kMaxStages, stages_that_might_fit), int64_t{depth} * units_each));
  while (layout_of(shape, schedule).total > budget) --schedule.stages;

  plan_overlap(schedule, shape, product, hardware);
  return schedule;
}

}  // namespace gemm8::impl::sm90
