#include "cuda/sm90/schedule.hpp"

#include <cmath>

namespace gemm8::impl::sm90 {
namespace {

// A slightly shorter swap-AB tile may spread the weight over all multiprocessors. Where they hold two CTAs each, that
// leaves the next launch no room, which only pays for the tall shapes.
int even_channels(const Variant& variant, int64_t token_tiles, int64_t n, int clusters) {
  const int most = variant.config.channels();
  const int64_t waves = ceil_div(token_tiles * ceil_div(n, most), clusters);
  if (variant.config.realigns()) return most;  // its warps write whole tiles
  if (variant.split > 2 || waves * variant.split > 2 || waves > variant.config.warpgroups) return most;
  const auto even = static_cast<int>(round_up(ceil_div(n, waves * clusters / token_tiles), 8));
  return 4 * even >= 3 * most ? even : most;
}

// From the end of one launch's loads to the first of the next launch's, memory would idle for about two microseconds.
// Fetching more than fills that gap only delays the activation, which queues behind it.
constexpr double kPrefetchBytes = 4.2e6;

// Memory serves requests in order. If the next launch asks for its first stages before this one has asked for its last
// stages, this one ends late, and the other has nothing left to fetch in the gap. A launch takes under a microsecond to
// ask.
int lead_for(const GemmProblem& gemm, const Hardware& hardware, double ctas_each, double stage_bytes) {
  // Where a quantizer comes before this GEMM, one is likely to hold up the next.
  const double launches = (gemm.constant_weight ? 0.78 : 0.55) + (gemm.follows != Follows::kAnything ? 0.8 : 0);
  // Over a long weight the CTAs drift apart, and the next launch waits for the slowest.
  const double drift = 0.08 * std::clamp(static_cast<double>(gemm.n() * gemm.k()) - 30e6, 0.0, 90e6);
  // CTAs beyond one a multiprocessor hold the next launch back by themselves.
  const double bytes = launches * std::clamp(ctas_each, 1.0, 2.0) * hardware.memory_bytes_per_us + drift;
  return static_cast<int>(std::clamp(bytes / stage_bytes - 0.3, 0.0, 1e6));
}

// Asked for at once, those stages queue up for microseconds, and the earlier kernels' last loads and stores wait behind
// them. Asked for as fast as memory can deliver, they arrive no later. CTAs that start late must not be held back.
int pace_for(const GemmProblem& gemm, const Hardware& hardware, double ctas_each, double stage_bytes) {
  constexpr double kSustainedShare = 0.93;
  if (!gemm.constant_weight || ctas_each > (gemm.follows != Follows::kAnything ? 2 : 1)) return 0;
  return static_cast<int>(1000 * stage_bytes / (kSustainedShare * hardware.memory_bytes_per_us));
}

// A CTA that finds no idle multiprocessor starts just before its activation can be read, which more would delay.
constexpr int kLateStartBytes = 32 << 10;

void plan_overlap(Schedule& schedule, const Config& config, const GemmProblem& gemm, const Hardware& hardware) {
  const double ctas_each = 1.0 * schedule.clusters * schedule.cluster() / hardware.multiprocessors;
  schedule.early = gemm.constant_weight ? schedule.stages : 0;
  if (config.swapped()) {
    const double stage_bytes = static_cast<double>(tiled_channels(gemm)) * schedule.tile.split * kBlockK;
    schedule.prefetch = static_cast<int>(std::lround(std::min(32.0, kPrefetchBytes / stage_bytes)));
    schedule.pace = pace_for(gemm, hardware, ctas_each, stage_bytes);
    schedule.lead = lead_for(gemm, hardware, ctas_each, stage_bytes);
    return;
  }
  if (ctas_each > 0.875 && schedule.tile.split == 1) {
    schedule.early = std::min(schedule.early, kLateStartBytes / (schedule.tile.channels * kBlockK));
  }
  // Block scales come by a slower path, and a whole pipeline of weights ahead of them delays the first stage.
  if (config.block_scaled()) schedule.early = std::min(schedule.early, 2);
  schedule.prefetch = gemm.m() <= 256 ? 2 : 0;
  schedule.lead = schedule.stages;
}

// Neighbouring CTAs that load the same tile share the cost. As a rule that is the weight, which comes from memory.
// But in one wave of narrow tiles the activation is the greater load, if the weight is multicast or small.
int band_for(const Schedule& schedule, const Config& config, const GemmProblem& gemm) {
  const bool one_wave = !config.swapped() && units_of(schedule, gemm) == schedule.clusters;
  const bool cheap_weight = schedule.tile.multicast > 1 || 2 * gemm.n() <= 3 * gemm.m();
  return one_wave && schedule.tile.channels < schedule.tile.tokens && cheap_weight ? 1 : 16 / schedule.tile.multicast;
}

}  // namespace

Schedule schedule_for(const Variant& variant, const GemmProblem& gemm, const Hardware& hardware, int most_tokens) {
  const Config& config = variant.config;
  Schedule schedule{};
  schedule.tile.split = variant.split;
  schedule.tile.multicast = variant.multicast;

  const int resident = hardware.clusters[schedule.cluster()];
  // Tokens are shared out evenly, so that few rows lie past the edge. A warp that stores its own takes 16.
  const int64_t token_tiles =
      round_up(ceil_div(gemm.m(), most_tokens > 0 ? most_tokens : config.tokens()), variant.multicast);
  const int granule = config.swapped() ? 1 : 16;
  schedule.tile.tokens = static_cast<int>(round_up(ceil_div(gemm.m(), token_tiles), granule));
  schedule.tile.channels = config.activates() ? kScaleBlock
                           : config.swapped() ? even_channels(variant, token_tiles, gemm.n(), resident)
                                              : config.channels();

  // The fewest clusters that need no more waves: idle multiprocessors leave their power to the others.
  const auto units = static_cast<int>(units_of(schedule, gemm));
  const int units_each = config.has_one_tile(variant.split) ? 1 : ceil_div(units, resident);
  schedule.clusters = ceil_div(units, units_each);
  if (units_each > 1 && variant.multicast == 1) schedule.clusters = std::min(round_up(schedule.clusters, 2), resident);
  schedule.band = band_for(schedule, config, gemm);
  const bool large = gemm.n() * gemm.k() >= 4 << 20;  // a smaller weight may stay in L2 from call to call
  const bool can_pair = config.swapped() ? token_tiles == 2 && large : token_tiles > 1 && schedule.clusters % 2 == 0;
  schedule.pair = pair_if(can_pair, schedule, hardware);
  if (config.activates() && !config.swapped()) {
    schedule.spares = (resident - schedule.clusters) / schedule.pair * schedule.pair;
  }
  const bool together =
      config.swapped() ? schedule.pair > 1 : variant.split == 1 && (token_tiles <= 6 || units_each == 1);
  schedule.reads_once = token_tiles == variant.multicast || (large && together);

  // A CTA goes wherever there is room beside the launch before, so two may share a multiprocessor while others idle.
  // One that takes just over half of the shared memory rules that out. The GEMMs on either side of it take less.
  const bool spreads =
      config.swapped() && (gemm.follows == Follows::kNorm || config.activates()) && schedule.clusters <= resident;
  schedule.least_bytes = spreads ? hardware.shared_bytes_per_multiprocessor / 2 : 0;
  fit_stages(schedule, config, ceil_div(ceil_div(gemm.k(), kBlockK), variant.split) * config.passes() * units_each,
             spreads            ? schedule.least_bytes
             : config.swapped() ? half_multiprocessor_bytes(hardware)
                                : hardware.shared_bytes_per_block);
  plan_overlap(schedule, config, gemm, hardware);
  return schedule;
}

void fit_stages(Schedule& schedule, const Config& config, int64_t wanted, int budget) {
  const int most = std::min(config.max_stages(), budget / layout_of(config, schedule).stage_bytes);
  schedule.stages = static_cast<int>(std::min<int64_t>(most, wanted));
  while (layout_of(config, schedule).total > budget) --schedule.stages;
}

gpu::DenseScheduler scheduler_for(const Config& config, const Schedule& schedule, const GemmProblem& gemm) {
  const gpu::TileShape& tile = schedule.tile;
  const auto m = static_cast<int>(gemm.m());
  const auto n = static_cast<int>(tiled_channels(gemm));
  const int rows = ceil_div(m, tile.cluster_tokens());
  // Stores stay aligned, and no staged scale comes to span two blocks of the weight.
  const int granule = std::max(config.activates() ? kScaleBlock : 16, config.block_scaled() ? config.scale_span() : 1);
  return {.shape = tile,
          .k_blocks = {static_cast<int>(ceil_div(gemm.k(), kBlockK)), tile.split},
          .order = {rows, ceil_div(n, tile.channels), std::min(schedule.band, rows)},
          .tokens = m,
          .last_token = std::max(m - tile.tokens, 0),
          .last_channel = round_up(std::max(n - tile.channels, 0), granule)};
}

}  // namespace gemm8::impl::sm90
