// Adds up the parts of a split K. The blocks of the cluster own the tile's strips of 16 rows in turn. Each warp sends
// its sums from its registers to its strip's owner, where the warp of the same number adds them in the order of K.
#pragma once

#include <utility>

#include "cuda/sm90/mainloop.cuh"

namespace gemm8::impl::sm90 {

template <Config kConfig>
class SplitK {
 public:
  __device__ __forceinline__ explicit SplitK(const Block<kConfig>& block) : block_(block) {}

  __device__ __forceinline__ void prepare() {
    if (split_ == 1) return;
    const auto [place, owner] = block_.p.split_divisor.split(block_.warp);
    owner_ = uniform(owner);
    const int bytes = received_parts(split_) * kConfig.strip_bytes();
    parts_ = block_.base + block_.p.layout.parts + place * bytes + 16 * fresh_lane();
    full_ = block_.spare_barrier(place);
    if (owner_ == block_.rank.split && elect_one()) {
      init_barrier(full_, 1);
      arrive_expecting(full_, (split_ - 1) * kConfig.strip_bytes());
      publish_barriers();
    }
  }

  // The cluster must have met since it prepared, and since the parts' space fell free. Gives whether this warp owns its
  // strip, and so has the whole sums.
  __device__ __forceinline__ bool reduce(Totals<kConfig>& totals) const {
    if (split_ == 1) return true;
    const uint32_t mine = parts_ + (split_ > 2 ? block_.rank.split * kConfig.strip_bytes() : 0);
    if (owner_ != block_.rank.split) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        send(in_block(mine, owner_) + 512 * run, in_block(full_, owner_), &totals[4 * run]);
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
            bit_cast<std::array<Total<kConfig>, 4>>(load_shared(parts_ + part * kConfig.strip_bytes() + 512 * run));
        for (int i = 0; i < 4; ++i) totals[4 * run + i] += sums[i];
      }
    }
    return true;
  }

 private:
  static constexpr int kRuns = kConfig.width / 8;

  const Block<kConfig>& block_;
  int split_ = block_.p.schedule.tile.split;
  int owner_ = 0;
  uint32_t parts_ = 0;
  uint32_t full_ = 0;
};

}  // namespace gemm8::impl::sm90
