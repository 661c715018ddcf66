// Adds up the parts of a split K. The CTAs of the cluster own the tile's warp tiles of 16 rows in turn. Each warp sends
// its sums from its registers to its warp tile's owner, where the warp of the same number adds them in the order of K.
#pragma once

#include <utility>

#include "cuda/sm90/kernel/mainloop.cuh"

namespace gemm8::impl::sm90 {

template <Config kConfig>
class SplitK {
 public:
  __device__ __forceinline__ explicit SplitK(const Cta<kConfig>& cta) : cta_(cta) {}

  __device__ __forceinline__ void prepare() {
    if (split_ == 1) return;
    const auto [place, owner] = cta_.p.split_divisor.split(cta_.warp);
    owner_ = uniform(owner);
    const int bytes = received_parts(split_) * kConfig.warp_tile_bytes();
    parts_ = cta_.base + cta_.p.layout.parts + place * bytes + 16 * fresh_lane();
    full_ = cta_.spare_barrier(place);
    if (owner_ == cta_.rank.split && elect_one()) {
      init_barrier(full_, 1);
      arrive_expecting(full_, (split_ - 1) * kConfig.warp_tile_bytes());
      publish_barriers();
    }
  }

  // The cluster must have met since it prepared, and since the parts' space fell free. Gives whether this warp owns its
  // warp tile, and so has the whole sums.
  __device__ __forceinline__ bool reduce(Totals<kConfig>& totals) const {
    if (split_ == 1) return true;
    const uint32_t mine = parts_ + (split_ > 2 ? cta_.rank.split * kConfig.warp_tile_bytes() : 0);
    if (owner_ != cta_.rank.split) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        send(in_cta(mine, owner_) + 512 * run, in_cta(full_, owner_), &totals[4 * run]);
      }
      return false;
    }
    if (split_ > 2) {  // two parts give the same bits in either order
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const auto take = [&](int i) { return bit_cast<float>(std::exchange(totals[4 * run + i], 0)); };
        store_shared(mine + 512 * run, float4{take(0), take(1), take(2), take(3)});
      }
    }
    wait_for_phase(full_, 0);
#pragma unroll 1
    for (int part = 0; part < received_parts(split_); ++part) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const auto sums =
            bit_cast<std::array<Total<kConfig>, 4>>(load_shared(parts_ + part * kConfig.warp_tile_bytes() + 512 * run));
        for (int i = 0; i < 4; ++i) totals[4 * run + i] += sums[i];
      }
    }
    return true;
  }

 private:
  static constexpr int kRuns = kConfig.width / 8;

  const Cta<kConfig>& cta_;
  int split_ = cta_.p.schedule.tile.split;
  int owner_ = 0;
  uint32_t parts_ = 0;
  uint32_t full_ = 0;
};

}  // namespace gemm8::impl::sm90
