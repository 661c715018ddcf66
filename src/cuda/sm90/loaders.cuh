// The warps that feed the consumers. Each operand has its own: one warp could not issue both operands' loads as fast
// as a narrow tile uses them up, and only the activation's has to wait for the kernel before. That makes it the one to
// hurry, so the weight's loader announces the bytes of both.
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
        rows_(kIsWeight ? p_.schedule.channels + kShape.spare_channels() : p_.schedule.tokens),
        half_(kIsWeight ? block.pair_rank * (rows_ / 2) : 0) {}

  __device__ __forceinline__ void aim_at(Tile tile) {
    row_ = (!kIsWeight ? tile.token : kShape.shifts() ? Shifting::origin(tile) : tile.channel) + half_;
    spread_ = !kIsWeight && kShape.shifts() && p_.shifting.spreads(tile);
    col_ = block_.depth.first * kStageDepth;
    if constexpr (kShape.sums == Sums::kGrouped) {
      const int last = static_cast<int>(kIsWeight ? p_.product.n() : p_.product.m()) - 1;
#pragma unroll
      for (int i = 0; i < kScalesPerLane; ++i) {
        const int index = 32 * i + lane();
        int row = kIsWeight ? tile.channel + index * kSpan : block_.token_at(tile, index);
        if (kIsWeight && kShape.shifts()) row = max(row - kSpan, 0);
        scale_[i] = &scales_.at(min(row, last), block_.depth.first);
      }
    }
  }

  // With kFirstLap, the stages have not been used yet.
  template <bool kFirstLap = false>
  __device__ __forceinline__ void load(int stages) {
    if (kIsWeight && block_.paired()) return issue<Box::kMulticast, kFirstLap>(stages);
    spread_ ? issue<Box::kSpread, kFirstLap>(stages) : issue<Box::kPlain, kFirstLap>(stages);
  }

  // Fetches the stages that come next into L2. That is safe even while another kernel writes them.
  __device__ __forceinline__ void prefetch(int stages) {
#pragma unroll 1
    for (int step = 0; step < stages; ++step) {
      keep_pace();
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
  enum class Box { kPlain, kMulticast, kSpread };

  static constexpr bool kIsWeight = kOperand == Operand::kWeight;
  static constexpr bool kUsesTma = !kIsWeight || !kShape.realigns();  // or else it loads only the scales
  static constexpr int kSpan = kIsWeight ? kShape.scale_span() : 1;
  static constexpr int kScales = kShape.staged_scales(kOperand);
  static constexpr int kScalesPerLane = ceil_div(kScales, 32);

  // Until the first stage is complete, which shows that the kernels before have ended.
  __device__ __forceinline__ void keep_pace() {
    if constexpr (kIsWeight && kUsesTma && kShape.swapped()) {
      if (p_.schedule.pace == 0) return;
      while (static_cast<int>(nanoseconds() - due_) < 0 && !has_completed(block_.full(0), 0)) {
      }
      due_ += p_.schedule.pace;
    }
  }

  template <Box kBox, bool kFirstLap>
  __device__ __forceinline__ void issue(int stages) {
    const uint32_t ring = block_.ring() + (kIsWeight ? 0 : p_.layout.activation) + half_ * kStageDepth;
    // Of both operands, whoever loads them, and those past an edge too.
    const int bytes =
        (p_.schedule.tokens + (kShape.realigns() ? 0 : p_.schedule.channels + kShape.spare_channels())) * kStageDepth;
#pragma unroll 1
    for (int step = 0; step < stages; ++step, col_ += kStageDepth, cursor_.advance(p_.schedule.stages)) {
      const uint32_t to = ring + cursor_.stage * block_.stage_bytes();
      const uint32_t full = block_.full(cursor_.stage);
      if (!kFirstLap) wait_for_phase(block_.empty(cursor_.stage), cursor_.parity ^ 1);
      if (kFirstLap) keep_pace();
      if (kUsesTma && elect_one()) {
        if (kIsWeight || kShape.realigns()) arrive_expecting(full, bytes);
        if constexpr (kBox == Box::kMulticast) {
          multicast_box(to, map_, col_, row_, full, p_.weight_policy);
        } else if constexpr (kBox == Box::kSpread) {
          load_spread_box(to, p_.spread_activation, col_, row_, full);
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
  bool spread_ = false;
  uint32_t due_ = kIsWeight && kShape.swapped() ? nanoseconds() : 0;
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
  loader.template load<true>(loaded);
  if (!kShape.realigns()) loader.prefetch(min(p.schedule.prefetch, depth - loaded));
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
  bool more = block.next_unit(unit);
  int left = block.depth.count;
  gpu::wait_for_earlier_kernels();
  if (!more && left <= schedule.lead) gpu::let_next_kernel_start();
  const int first_lap = min(schedule.stages, left);
  loader.template load<true>(first_lap);
  left -= first_lap;
  for (; more; more = block.next_unit(unit)) {
    loader.load(left);
    loader.aim_at(block.tile(unit));
    left = block.depth.count;
  }
  const int lead = min(schedule.lead, left);
  loader.load(left - lead);
  gpu::let_next_kernel_start();
  loader.load(lead);
}

}  // namespace gemm8::impl::sm90
