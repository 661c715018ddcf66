// The ping-pong kernel, for many tokens of INT8 or fast accumulation. It has the cooperative kernel's warps, but its
// consumer warpgroups take whole tiles in turn, so one runs its epilogue while the other multiplies.
#pragma once

#include "cuda/sm90/kernel/gemm_cooperative.cuh"

namespace gemm8::impl::sm90 {

// They meet once for each tile: when its owner has started its last stage, and the other is done with the staging
// space.
template <Config kConfig>
__device__ __forceinline__ void consume_in_turn(const Cta<kConfig>& cta) {
  TmaEpilogue<kConfig> epilogue(cta);
  TileIterator<kConfig> tiles(cta);
  Consumer<kConfig> consumer(cta);
  const int warpgroup = cta.warp / 4;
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
        zero_points.request(cta, tile);
        zero_points.start(halves[0], 0);
        zero_points.start(halves[1], 1);
        if (!is_first) wait_at(owner ^ 1);
      }
      consumer.pingpong(halves, [&] {
        wait_for_phase(cta.terms_full(), warpgroup);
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

template <class C>
__global__ void __launch_bounds__(384, 1) gemm_pingpong(const __grid_constant__ typename C::Parameters p) {
  const Cta<C::kConfig> cta{p};
  run_persistent(cta, [&] { consume_in_turn(cta); });
}

}  // namespace gemm8::impl::sm90
