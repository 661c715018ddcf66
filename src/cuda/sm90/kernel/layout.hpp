// What is chosen for each launch of a Hopper kernel, and the shared memory that follows from it.
#pragma once

#include "cuda/device/tile_scheduler.hpp"
#include "cuda/sm90/kernel/config.hpp"

namespace gemm8::impl::sm90 {

struct Schedule {
  gpu::TileShape tile;  // it may fill wgmma's shape only in part: the rest of the result is garbage, and is dropped
  int clusters;
  int spares;       // clusters after those, which have no tile and only rehearse
  int pair = 1;     // 2 if independent CTAs start as clusters of two, so that their tile is in one half of L2
  int band;         // of the tile order
  bool reads_once;  // a weight tile's readers all run together, so L2 should keep the activation and the results
  int stages;
  // Before the previous kernel has ended, so many stages of the weight are loaded, and so many more fetched into L2.
  int early;
  int prefetch;
  int pace;  // at least so many nanoseconds apart
  int lead;  // the next kernel may start when this many stages are left to load

  int least_bytes;  // of shared memory

  constexpr int cluster() const { return tile.multicast * tile.split; }
};

// Where TMA cannot store the results, two store warps copy them. That takes as long as a dozen stages, so with a short
// K each consumer warp copies so many of its 16 rows itself.
GEMM8_HOST_DEVICE int rows_copied_by_consumers(int64_t k_blocks) { return k_blocks < 12 ? 8 : 0; }

inline constexpr int kSubtileBytes = 16 * 128;  // a warp's 16 rows of results, 128 bytes of each

// Of each warp tile that a CTA of a split owns.
GEMM8_HOST_DEVICE int received_parts(int split) { return split > 2 ? split : split - 1; }

// Byte offsets into a CTA's shared memory, which holds: the barriers and the epilogue's terms; any raw lines; the
// stages, each a weight tile and then an activation tile; space for results, or a split's parts; and each stage's CTA
// scales.
struct Layout {
  int stage_bytes;
  int activation;  // within a stage
  int parts;
  int results;
  int results_per_warp;  // where each warp stages its own
  int stage_scales;
  int total;
};

constexpr Layout layout_of(const Config& config, const Schedule& schedule) {
  Layout layout{};
  const int weight_bytes = round_up(stage_bytes_of(config.format, config.channels()), 1024);
  layout.activation = config.persistent() ? weight_bytes : schedule.tile.channels * kBlockK;
  layout.stage_bytes =
      layout.activation + (config.swapped() ? round_up(schedule.tile.tokens, 8) : config.tokens()) * kBlockK;
  const int stages_end = config.stages_offset() + schedule.stages * layout.stage_bytes;

  // Small parts have space of their own, so that they are sent without waiting for their owner's mainloop to end.
  const int split = schedule.tile.split;
  const int part_bytes =
      config.sorts_sums() ? 0
                          : ceil_div(config.consumer_warps(), split) * received_parts(split) * config.warp_tile_bytes();
  const bool apart = !config.has_one_tile(split) || (config.swapped() && !config.sorts_sums() && part_bytes <= 8192);
  layout.parts = apart ? stages_end : config.stages_offset();
  layout.results = layout.parts + part_bytes;
  int result_bytes = config.sorts_sums() ? 4 * config.sorted_rows() * config.sums_pitch() : 0;
  if (!config.swapped()) {
    layout.results_per_warp = config.holds_results() ? 2 * kSubtileBytes : round_up(32 * config.width, 1024);
    result_bytes = (config.activates() ? 0 : config.shares_staging() ? 4 : 8) * layout.results_per_warp;
  }
  layout.stage_scales = std::max(stages_end, layout.results + result_bytes);

  // wgmma reads its whole shape, however little of it was loaded.
  const int read_bytes = std::max(weight_bytes, layout.activation + config.tokens() * kBlockK);
  layout.total = std::max({layout.stage_scales + schedule.stages * config.stage_scale_bytes(),
                           stages_end - layout.stage_bytes + read_bytes, schedule.least_bytes});
  return layout;
}

}  // namespace gemm8::impl::sm90
