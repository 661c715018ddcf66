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
  if (variant.shape.realigns()) return most;  // its warps write whole tiles
  if (variant.split > 2 || waves * variant.split > 2 || waves > variant.shape.warpgroups) return most;
  const auto even = static_cast<int>(round_up(ceil_div(n, waves * clusters / token_tiles), 8));
  return 4 * even >= 3 * most ? even : most;
}

// From the end of one launch's loads to the first of the next launch's, memory would idle for about two microseconds.
// Fetching more than fills that gap only delays the activation, which queues behind it.
constexpr double kPrefetchBytes = 4.2e6;

// Memory serves requests in order. If the next launch asks for its ring before this one has asked for its last stages,
// this one ends late, and the other has nothing left to fetch in the gap. A launch takes under a microsecond to ask.
int lead_for(const Product& product, const Hardware& hardware, double blocks_each, double stage_bytes) {
  // Where a quantizer comes before this product, one is likely to hold up the next.
  const double launches = (product.constant_weight ? 0.78 : 0.55) + (product.follows_quantizer ? 0.8 : 0);
  // Over a long weight the blocks drift apart, and the next launch waits for the slowest.
  const double drift = 0.08 * std::clamp(static_cast<double>(product.n() * product.k()) - 30e6, 0.0, 90e6);
  // Blocks beyond one a multiprocessor hold the next launch back by themselves.
  const double bytes = launches * std::clamp(blocks_each, 1.0, 2.0) * hardware.memory_bytes_per_us + drift;
  return static_cast<int>(std::clamp(bytes / stage_bytes - 0.3, 0.0, 1e6));
}

// Asked for at once, the rings queue up for microseconds, and the earlier kernels' last loads and stores wait behind
// them. Asked for as fast as memory can deliver, they arrive no later. Blocks that start late must not be held back.
int pace_for(const Product& product, const Hardware& hardware, double blocks_each, double stage_bytes) {
  constexpr double kSustainedShare = 0.93;
  if (!product.constant_weight || blocks_each > (product.follows_quantizer ? 2 : 1)) return 0;
  return static_cast<int>(1000 * stage_bytes / (kSustainedShare * hardware.memory_bytes_per_us));
}

// A block that finds no idle multiprocessor starts just before its activation can be read, which more would delay.
constexpr int kLateStartBytes = 32 << 10;

void plan_overlap(Schedule& schedule, const Shape& shape, const Product& product, const Hardware& hardware) {
  const double blocks_each = 1.0 * schedule.clusters * schedule.cluster() / hardware.multiprocessors;
  schedule.early = product.constant_weight ? schedule.stages : 0;
  if (shape.swapped()) {
    const double stage_bytes = static_cast<double>(product.n()) * schedule.split * kStageDepth;
    schedule.prefetch = static_cast<int>(std::lround(std::min(32.0, kPrefetchBytes / stage_bytes)));
    schedule.pace = pace_for(product, hardware, blocks_each, stage_bytes);
    schedule.lead = lead_for(product, hardware, blocks_each, stage_bytes);
    return;
  }
  if (blocks_each > 0.875 && schedule.split == 1) {
    schedule.early = std::min(schedule.early, kLateStartBytes / (schedule.channels * kStageDepth));
  }
  // Group scales come by a slower path, and a whole ring of weights ahead of them delays the first stage.
  if (shape.sums == Sums::kGrouped) schedule.early = std::min(schedule.early, 2);
  schedule.prefetch = product.m() <= 256 ? 2 : 0;
  schedule.lead = schedule.stages;
}

// Neighbouring blocks that load the same tile share the cost. As a rule that is the weight, which comes from memory.
// But in one wave of narrow tiles the activation is the greater load, if the weight is multicast or small.
int band_for(const Schedule& schedule, const Shape& shape, const Product& product) {
  const bool one_wave = !shape.swapped() && units_of(shape, schedule, product).count() == schedule.clusters;
  const bool cheap_weight = schedule.pair > 1 || product.n() <= 2 * product.m();
  return one_wave && schedule.channels < schedule.tokens && cheap_weight ? 1 : 16 / schedule.pair;
}

}  // namespace

Schedule schedule_for(const Variant& variant, const Product& product, const Hardware& hardware) {
  const Shape& shape = variant.shape;
  Schedule schedule{};
  schedule.split = variant.split;
  schedule.pair = variant.pair;

  const int resident = hardware.clusters[schedule.cluster()];
  // Tokens are shared out evenly, so that few rows lie past the edge. A warp that stores its own takes 16.
  const int64_t token_tiles = round_up(ceil_div(product.m(), shape.tokens()), variant.pair);
  const int granule = shape.reduces(variant.split) ? 1 : shape.shifts() ? shape.tokens() : 16;
  schedule.tokens = static_cast<int>(round_up(ceil_div(product.m(), token_tiles), granule));
  schedule.channels = shape.swapped() ? even_channels(variant, token_tiles, product.n(), resident) : shape.channels();

  // The fewest clusters that need no more waves: idle multiprocessors leave their power to the others.
  const auto units = static_cast<int>(units_of(shape, schedule, product).count());
  const int units_each = shape.reduces(variant.split) ? 1 : ceil_div(units, resident);
  schedule.clusters = ceil_div(units, units_each);
  schedule.band = band_for(schedule, shape, product);

  const auto depth = static_cast<int>(ceil_div(ceil_div(product.k(), kStageDepth), variant.split));
  const int budget = shared_bytes_for(shape, hardware);
  const int stages_that_might_fit = budget / layout_of(shape, schedule).stage_bytes;
  schedule.stages =
      static_cast<int>(std::min<int64_t>(std::min(kMaxStages, stages_that_might_fit), int64_t{depth} * units_each));
  while (layout_of(shape, schedule).total > budget) --schedule.stages;

  plan_overlap(schedule, shape, product, hardware);
  return schedule;
}

Tiling tiling_of(const Shape& shape, const Schedule& schedule, const Product& product) {
  const Units units = units_of(shape, schedule, product);
  const auto rows = static_cast<int>(units.rows);
  // Under a split, a token's place in its tile decides the order of its additions, and so its bits.
  const int64_t token = schedule.split > 1 ? product.m() : std::max<int64_t>(product.m() - schedule.tokens, 0);
  // Stores stay aligned, and no staged scale comes to span two blocks of the weight.
  const int granule = std::max(16, shape.sums == Sums::kGrouped ? shape.scale_span() : 1);
  const int64_t channel = shape.shifts() ? (units.cols - 1) * schedule.channels
                                         : round_up(std::max<int64_t>(product.n() - schedule.channels, 0), granule);
  return {{rows, static_cast<int>(units.cols), std::min(schedule.band, rows)},
          {static_cast<int>(token), static_cast<int>(channel)}};
}

Shifting shifting_of(const Shape& shape, const Schedule& schedule, const Product& product) {
  const int64_t sets = units_of(shape, schedule, product).rows * schedule.pair / 4;
  return {static_cast<int>(4 * sets), static_cast<int>(std::min(sets * kSetTokens, product.m()) - kSetTokens),
          static_cast<int>(reinterpret_cast<uintptr_t>(product.out.data) % 16 / 2),
          static_cast<int>(product.out.row_stride)};
}

}  // namespace gemm8::impl::sm90
