// Deals a grouped GEMM's tiles to one persistent CTA, in one warp.
//
// CTAs with many tiles take them from a counter. Dealt in a fixed order they drift apart, until those that share an
// operand no longer meet in L2. A tile takes three calls, `claim`, `look_up` and `tile`, so that the CTA need not
// wait for the counter or the table.
#pragma once

#include "cuda/device/tile_scheduler.hpp"

namespace gemm8::impl::gpu {

class DynamicScheduler {
 public:
  // It looks up the CTA's first tile. With under `fewest_waves`, all are dealt in order.
  __device__ __forceinline__ DynamicScheduler(const GroupedScheduler& scheduler, int cluster, int clusters,
                                              unsigned fewest_waves)
      : scheduler_(scheduler),
        unit_(cluster),
        step_(clusters),
        count_(scheduler.count()),
        band_(scheduler.band_of(cluster)) {
    const auto count = static_cast<unsigned>(count_);
    const unsigned waves = ceil_div(count, static_cast<unsigned>(clusters));
    counts_ = scheduler.counter != nullptr && waves >= fewest_waves;
    // Or else the fewest clusters that need no more waves, so that all end together.
    if (!counts_ && waves > 1) step_ = ceil_div(count, waves);
    if (unit_ >= step_) count_ = 0;
  }

  __device__ __forceinline__ void claim() {
    if (counts_ && unit_ < count_ && threadIdx.x % 32 == 0) {
      asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], 0x7fffffff;" : "=r"(claimed_) : "l"(scheduler_.counter));
    }
  }

  // Moves on to the next tile. So many waves are dealt in order, before the first claim is used.
  __device__ __forceinline__ void look_up(int fixed_waves) {
    const bool fixed = !counts_ || unit_ < (fixed_waves - 1) * step_;
    unit_ = fixed ? unit_ + step_ : fixed_waves * step_ + __shfl_sync(~0U, claimed_, 0);
    if (unit_ < count_) band_ = scheduler_.band_of(unit_);
  }

  // Packed; or a negative first word.
  __device__ __forceinline__ std::array<int, 2> tile(ClusterRank rank) const {
    if (unit_ >= count_) return {-1, 0};
    return scheduler_.packed(scheduler_.at(unit_, band_, rank));
  }

 private:
  const GroupedScheduler& scheduler_;
  int unit_;
  int step_;
  int count_;
  Band band_;
  bool counts_;
  int claimed_ = 0;
};

}  // namespace gemm8::impl::gpu
