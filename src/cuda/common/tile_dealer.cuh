// Deals a grouped product's tiles to one persistent block, in one warp.
//
// Blocks with many tiles take them from a counter. Dealt in a fixed order they drift apart, until those that share a
// weight tile no longer meet in L2. The counter and the table are each read a tile ahead, so nothing waits for them.
#pragma once

#include "cuda/common/tile_scheduler.hpp"

namespace gemm8::impl::gpu {

class TileDealer {
 public:
  __device__ __forceinline__ TileDealer(const GroupedScheduler& scheduler, int cluster, int clusters)
      : scheduler_(scheduler),
        unit_(cluster),
        step_(clusters),
        count_(scheduler.count()),
        band_(scheduler.band_of(cluster)) {
    const auto count = static_cast<unsigned>(count_);
    const unsigned waves = ceil_div(count, static_cast<unsigned>(clusters));
    counts_ = scheduler.counter != nullptr && waves >= kFewestWaves;
    // Or else the fewest clusters that need no more waves, so that all end together.
    if (!counts_ && waves > 1) step_ = ceil_div(count, waves);
    if (unit_ >= step_) count_ = 0;
    claimed_ = unit_ - step_;
  }

  // The next tile, packed; or a negative first word.
  __device__ __forceinline__ std::array<int, 2> next(ClusterRank rank) {
    if (unit_ >= count_) return {-1, 0};
    const std::array<int, 2> tile = scheduler_.packed(scheduler_.at(unit_, band_, rank));
    unit_ = counts_ ? 2 * step_ + __shfl_sync(~0U, claimed_, 0) : unit_ + step_;
    if (unit_ < count_) {
      band_ = scheduler_.band_of(unit_);
      if (counts_ && threadIdx.x % 32 == 0) {
        asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], 0x7fffffff;"
                     : "=r"(claimed_)
                     : "l"(scheduler_.counter));
      }
    }
    return tile;
  }

 private:
  static constexpr unsigned kFewestWaves = 8;  // with fewer, one tile more on some block costs too much

  const GroupedScheduler& scheduler_;
  int unit_;
  int step_;
  int count_;
  Band band_;
  bool counts_;
  int claimed_;  // the unit after this one, less two waves
};

}  // namespace gemm8::impl::gpu
