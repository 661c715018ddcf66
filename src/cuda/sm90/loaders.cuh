// The warps that feed the consumers. Each operand has its own: one warp could not issue both operands' loads as fast
// as a narrow tile uses them up, and only the activation's has to wait for the kernel before.
#pragma once

#include "cuda/sm90/block.cuh"

namespace gemm8::impl::sm90 {

// Loads one operand's tiles by TMA, and its group scales by plain copies, which take any strides.
template <Shape kShape, Operand kOperand>
class Loader {
 public:
  __device__ __forceinline__ explicit Loader(const Block<kShape>& block)
      : block_(block),
        p_(block.p),
        map_(kIsWeight ? p_.weight : p_.activation),
        scales_(kIsWeight ? p_.product.scale_w : p_.product.scale_a),
        rows_(kIsWeight ? p_.schedule.channels : p_.schedule.tokens),
        half_(kIsWeight ? block.pair_rank * (rows_ / 2) : 0) {}

  __device__ __forceinline__ void aim_at(Tile tile) {
    const int first = kIsWeight ? tile.channel : tile.token;
    row_ = first + half_;
    col_ = block_.depth.first * kStageDepth;
    if constexpr (kShape.sums == Sums::kGrouped) {
      const int last = static_cast<int>(kIsWeight ? p_.product.n() : p_.product.m()) - 1;
#pragma unroll
      for (int i = 0; i < kScalesPerLane; ++i) {
        scale_[i] = &scales_.at(min(first + (32 * i + lane()) * kSpan, last), block_.depth.first);
      }
    }
  }

  __device__ __forceinline__ void load(int stages) {
    (kIsWeight && block_.paired()) ? load<true>(stages) : load<false>(stages);
  }

  // Fetches the stages that come next into L2. That is safe even while another kernel writes them.
  __device__ __forceinline__ void prefetch(int stages) const {
#pragma unroll 1
    for (int step = 0; step < stages; ++step) {
      if (elect_one()) prefetch_box(map_, col_ + step * kStageDepth, row_);
    }
  }

  __device__ __forceinline__ void wait_until_all_is_read() {
#pragma unroll 1
    for (int step = 0; step < p_.schedule.stages; ++step, cursor_.advance(p_.schedule.stages)) {
      wait_for_phase(block_.empty(cursor_.stage), cursor_.parity ^ 1);
    }
  }

 private:
  static constexpr bool kIsWeight = kOperand == Operand::kWeight;
  static constexpr int kSpan = kIsWeight ? kShape.scale_span() : 1;
  static constexpr int kScales = kShape.staged_scales(kOperand);
  static constexpr int kScalesPerLane = ceil_div(kScales, 32);

  template <bool kMulticast>
  __device__ __forceinline__ void load(int stages) {
    const uint32_t ring = block_.ring() + (kIsWeight ? 0 : p_.layout.activation) + half_ * kStageDepth;
    const int bytes = rows_ * kStageDepth;  // whoever loads them, and those past an edge too
#pragma unroll 1
    for (int step = 0; step < stages; ++step, col_ += kStageDepth, cursor_.advance(p_.schedule.stages)) {
      const uint32_t to = ring + cursor_.stage * block_.stage_bytes();
      const uint32_t full = block_.full(cursor_.stage);
      wait_for_phase(block_.empty(cursor_.stage), cursor_.parity ^ 1);
      if (elect_one()) {
        arrive_expecting(full, bytes);
        if constexpr (kMulticast) {
          multicast_box(to, map_, col_, row_, full, p_.weight_policy);
        } else {
          load_box(to, map_, col_, row_, full, kIsWeight ? p_.weight_policy : kEvictNormal);
        }
      }
      if constexpr (kShape.sums == Sums::kGrouped) copy_scales(full);
    }
  }

  __device__ __forceinline__ void copy_scales(uint32_t full) {
    const uint32_t to = block_.stage_scales(cursor_.stage) + 4 * (kIsWeight == kShape.swapped() ? 0 : kShape.height());
#pragma unroll
    for (int i = 0; i < kScalesPerLane; ++i) {
      if (32 * i + lane() < kScales) copy_float(to + 4 * (32 * i + lane()), scale_[i]);
      scale_[i] += scales_.group_stride;
    }
    if (lane() < kScales) arrive_when_copied(full);
  }

  const Block<kShape>& block_;
  const Parameters& p_;
  const CUtensorMap& map_;
  const Scales& scales_;
  int rows_;
  int half_;  // of a multicast tile, this block loads the rows from here on
  Cursor cursor_;
  int row_ = 0;
  int col_ = 0;
  const float* scale_[kScalesPerLane];
};

// Memory would idle while the kernel before this one ends, so the weight starts to flow at once.
template <Shape kShape>
__device__ __forceinline__ void load_weight(const Block<kShape>& block) {
  const Parameters& p = block.p;
  const int depth = block.depth.count;
  Loader<kShape, Operand::kWeight> loader(block);
  int unit = block.first_unit();
  loader.aim_at(block.tile(unit));
  int loaded = min(p.schedule.early, depth);
  loader.load(loaded);
  loader.prefetch(min(p.schedule.prefetch, depth - loaded));
  gpu::wait_for_earlier_kernels();
  for (;; loaded = 0) {
    loader.load(depth - loaded);
    if (!block.next_unit(unit)) break;
    loader.aim_at(block.tile(unit));
  }
  // The other block of a pair signals this one's barriers, and must not find it gone.
  if (block.paired()) loader.wait_until_all_is_read();
}

template <Shape kShape>
__device__ __forceinline__ void load_activation(const Block<kShape>& block) {
  const Schedule& schedule = block.p.schedule;
  Loader<kShape, Operand::kActivation> loader(block);
  int unit = block.first_unit();
  loader.aim_at(block.tile(unit));
  gpu::wait_for_earlier_kernels();
  while (block.next_unit(unit)) {
    loader.load(block.depth.count);
    loader.aim_at(block.tile(unit));
  }
  const int lead = min(schedule.lead, block.depth.count);
  loader.load(block.depth.count - lead);
  gpu::let_next_kernel_start();
  loader.load(lead);
}

}  // namespace gemm8::impl::sm90
