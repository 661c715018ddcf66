// The ping-pong kernel, for many tokens of INT8 or fast accumulation. It has the cooperative kernel's warps, but its
// consumer warpgroups take whole tiles in turn, so one runs its epilogue while the other multiplies.
#pragma once

#include "cuda/sm90/gemm_cooperative.cuh"

namespace gemm8::impl::sm90 {

// They meet once for each tile: when its owner has started its last stage, and the other is done with the staging
// space.
template <Config kConfig>
__device__ __forceinline__ void consume_in_turn(const Block<kConfig>& block) {
  TmaEpilogue<kConfig> epilogue(block);
  Tiles<kConfig> tiles(block);
  Consumer<kConfig> consumer(block);
  const int warpgroup = block.warp / 4;
  gpu::wait_for_earlier_kernels();
  if (tiles.none()) return;
  int owner = 0;
  bool is_first = true;
  // They come from different code, so each waits at a barrier of its own. Two pairs of these are used in turn.
  const auto signal = [&] { arrive_named(2 + 2 * owner + (warpgroup ^ 1), 256); };
  const auto wait_at = [&](int pair) { sync_named(2 + 2 * pair + warpgroup, 256); };
  do {
    if (owner == warpgroup) {
      const WorkTile tile = tiles.current();
      Totals<kConfig> halves[2];
      if constexpr (kConfig.zero_points) {  // before this warpgroup's turn
        ZeroPoints<kConfig> zero_points;
        zero_points.request(block, tile);
        zero_points.start(halves[0], 0);
        zero_points.start(halves[1], 1);
        if (!is_first) wait_at(owner ^ 1);
      }
      consumer.pingpong(halves, [&] {
        wait_for_phase(block.terms_full(), warpgroup);
        signal();
        wait_at(owner);
      });
      epilogue.store_halves(halves, kConfig.grouped() ? tiles.current() : tile);
    } else {
      consumer.skip_tile();
      signal();
      if (!kConfig.zero_points || tiles.is_last()) wait_at(owner);
    }
    owner ^= 1;
    is_first = false;
  } while (tiles.advance());
}

template <Type kFormat, int kWidth, Form kForm, bool kZeroPoints = false>
__global__ void __launch_bounds__(384, 1) gemm_pingpong(const __grid_constant__ ParametersOf<kForm> p) {
  const Block<Config{Family::kPingpong, kFormat, Accumulation::kDirect, 2, kWidth, kForm, kZeroPoints}> block{p};
  run_persistent(block, [&] { consume_in_turn(block); });
}

}  // namespace gemm8::impl::sm90
