// Loads an operand's tiles by TMA, and its block scales by cp.async. That takes any strides, and unlike TMA it cannot
// overtake a consumer's last reads of the scales.
//
// Each operand has a warp of its own: one could not issue both operands' loads as fast as a narrow tile uses them up,
// and only the activation's has to wait for the kernel before. That makes it the one to hurry, so the weight's warp
// announces the bytes of both.
#pragma once

#include "cuda/sm90/kernel/pipeline.cuh"

namespace gemm8::impl::sm90 {

template <Config kConfig, Operand kOperand>
class TmaLoader {
 public:
  __device__ __forceinline__ explicit TmaLoader(const Cta<kConfig>& cta)
      : cta_(cta),
        p_(cta.p),
        map_(kIsWeight ? p_.weight : p_.activation),
        scales_(kIsWeight ? p_.gemm.scale_w : p_.gemm.scale_a),
        half_(kIsWeight ? cta.rank.multicast * (kConfig.channels() / 2) : 0) {}

  __device__ __forceinline__ void aim_at(const WorkTile& tile, int pass = 0) {
    const GroupStrides offsets = cta_.offsets(tile);
    corner_ = {tile.k_blocks.first * kBlockK,
               kIsWeight ? cta_.unclamped_weight_row(tile, half_ + kScaleBlock * pass) : tile.token,
               (kIsWeight ? offsets.w : offsets.a) != 0 ? tile.group : 0};
    tokens_ = kConfig.activation != ActivationLoader::kTma ? 0
              : !kConfig.grouped()                         ? p_.schedule.tile.tokens
              : tile.tokens > 64                           ? 128
                                                           : 64;
#pragma unroll
    for (int i = 0; i < ceil_div(kScales, 32); ++i) {
      const int index = 32 * i + lane();
      const int row = kIsWeight ? cta_.weight_row(tile, index * kConfig.scale_span() + kScaleBlock * pass)
                                : cta_.activation_row(tile, index);
      scale_[i] = &scales_.at(row, tile.k_blocks.first) + (kIsWeight ? offsets.scale_w : offsets.scale_a);
      if (kIsWeight && cta_.scales_channels_last()) scale_[i] = &unit_scale;
    }
  }

  // With kFirstLap, the stages have not been used yet, and the activation's loader waits for earlier kernels. Outside
  // its loop, the compiler would move that wait above a hundred instructions of set-up.
  template <bool kFirstLap = false>
  __device__ __forceinline__ void load(int stages) {
    kIsWeight&& cta_.multicasts() ? issue<true, kFirstLap>(stages) : issue<false, kFirstLap>(stages);
  }

  // Fetches the stages that come next into L2. That is safe even while another kernel writes them.
  __device__ __forceinline__ void prefetch(int stages) {
#pragma unroll 1
    for (int step = 0; step < stages; ++step) {
      keep_pace();
      if (elect_one()) prefetch_box<kSides>(map_, {corner_.col + step * kBlockK, corner_.row, corner_.group});
    }
  }

  // The other CTA of a multicast signals this one's barriers, and must not find it gone.
  __device__ __forceinline__ void finish() {
#pragma unroll 1
    for (int step = 0; kIsWeight && cta_.multicasts() && step < p_.schedule.stages;
         ++step, state_.advance(p_.schedule.stages)) {
      wait_for_phase(cta_.empty(state_.stage), state_.parity ^ 1);
    }
    if (kScales > 0) wait_for_copies();
  }

 private:
  static constexpr bool kIsWeight = kOperand == Operand::kWeight;
  static constexpr bool kUsesTma = !kIsWeight || !kConfig.realigns();  // or else it loads only the scales

  static constexpr bool kPaced = kIsWeight && kUsesTma && !kConfig.persistent();
  static constexpr int kScales = kConfig.staged_scales(kOperand);
  static_assert(kScales < 32 || kScales % 32 == 0, "a lane copies in every round of copy_scales, or in none");
  static constexpr int kSides = kIsWeight && kConfig.widens() ? 4 : kConfig.grouped() ? 3 : 2;

  // Until the first stage is complete, which shows that the kernels before have ended.
  __device__ __forceinline__ void keep_pace() {
    if constexpr (kPaced) {
      if (p_.schedule.pace == 0) return;
      while (static_cast<int>(nanoseconds() - due_) < 0 && !has_completed(cta_.full(0), 0)) {
      }
      due_ += p_.schedule.pace;
    }
  }

  template <bool kMulticast, bool kFirstLap>
  __device__ __forceinline__ void issue(int stages) {
    const uint32_t first = cta_.stages() + (kIsWeight ? 0 : p_.layout.activation) + half_ * kBlockK;
    // Of both operands, whoever loads them, and those past an edge too.
    const int weight_bytes =
        kConfig.widens() ? stage_bytes_of(kConfig.format, kConfig.channels()) : p_.layout.activation;
    const int bytes = tokens_ * kBlockK + (kConfig.realigns() ? 0 : weight_bytes);
    const uint64_t policy = kIsWeight ? p_.weight_policy : kEvictNormal;
#pragma unroll 1
    for (int step = 0; step < stages; ++step, corner_.col += kBlockK, state_.advance(p_.schedule.stages)) {
      const uint32_t to = first + state_.stage * cta_.stage_bytes();
      const uint32_t full = cta_.full(state_.stage);
      if (!kFirstLap) wait_for_phase(cta_.empty(state_.stage), state_.parity ^ 1);
      if (kFirstLap) keep_pace();
      if (kFirstLap && !kIsWeight && step == 0) gpu::wait_for_earlier_kernels();
      if (kUsesTma && elect_one()) {
        if (kIsWeight || kConfig.realigns()) arrive_expecting(full, bytes);
        load_box<kSides, kMulticast>(to, map_, corner_, full, policy);
        if constexpr (kIsWeight && kConfig.activates() && kConfig.passes() == 1 && !kMulticast) {
          load_box<kSides>(to + stage_bytes_of(kConfig.format, kScaleBlock), map_, corner_.below(p_.hidden.second_half),
                           full, policy);
        } else if (!kIsWeight && kConfig.grouped() && tokens_ > 64) {
          load_box<kSides>(to + 64 * kBlockK, map_, corner_.below(64), full, policy);
        }
      }
      if constexpr (kScales > 0) copy_scales(full);
    }
  }

  // Only swap-AB gains by having no branch here. A persistent CTA's weight would run ahead of its activation.
  __device__ __forceinline__ void copy_scales(uint32_t full) {
    const uint32_t to = first_scale_ + state_.stage * kConfig.stage_scale_bytes();
    const bool copies = lane() < kScales && (!kIsWeight || (lane() & cta_.scale_mask()) == 0);
#pragma unroll
    for (int i = 0; i < ceil_div(kScales, 32); ++i) {
      if (kConfig.swapped()) copy_float_if(copies, to + 4 * 32 * i, scale_[i]);
      if (!kConfig.swapped() && copies) copy_float(to + 4 * 32 * i, scale_[i]);
      scale_[i] += scales_.group_stride;
    }
    if (kConfig.swapped() || copies) arrive_when_copied(full);
  }

  const Cta<kConfig>& cta_;
  const Parameters<kConfig>& p_;
  const CUtensorMap& map_;
  const Scales& scales_;
  int half_;  // of a multicast tile, this CTA loads the rows from here on
  PipelineState state_;
  Corner corner_{};
  int tokens_ = 0;  // that TMA loads
  uint32_t due_ = kPaced ? nanoseconds() : 0;
  uint32_t first_scale_ = kScales > 0 ? cta_.stage_scales(0, kIsWeight == kConfig.swapped()) + 4 * fresh_lane() : 0;
  const float* scale_[std::max(ceil_div(kScales, 32), 1)];
};

// Memory would idle while the kernel before this one ends, so the weight starts to flow at once.
template <Config kConfig>
requires(!kConfig.grouped()) __device__ __forceinline__ void load_weight(const Cta<kConfig>& cta) {
  const Schedule& schedule = cta.p.schedule;
  const int k_blocks = cta.k_blocks.count;
  TileIterator<kConfig> tiles(cta);
  if (tiles.none()) return;
  TmaLoader<kConfig, Operand::kWeight> loader(cta);
  loader.aim_at(tiles.current());
  int loaded = min(schedule.early, k_blocks);
  loader.template load<true>(loaded);
  if (!kConfig.realigns()) loader.prefetch(min(schedule.prefetch, k_blocks - loaded));
  gpu::wait_for_earlier_kernels();
  for (;; loaded = 0) {
    loader.load(k_blocks - loaded);
    if constexpr (kConfig.passes() == 2) {
      loader.aim_at(tiles.current(), 1);
      loader.load(k_blocks);
    }
    if (!tiles.advance()) break;
    loader.aim_at(tiles.current());
  }
  loader.finish();
}

// It also lets the next kernel start, shortly before its last loads.
template <Config kConfig>
requires(kConfig.activation == ActivationLoader::kTma) __device__ __forceinline__
    void load_activation(const Cta<kConfig>& cta, int /*index*/) {
  const Schedule& schedule = cta.p.schedule;
  TileIterator<kConfig> tiles(cta);
  if (tiles.none()) return;
  TmaLoader<kConfig, Operand::kActivation> loader(cta);
  loader.aim_at(tiles.current());
  bool more = tiles.advance();
  int left = cta.k_blocks.count;
  // What follows an expert layer's second GEMM reads the table early.
  const auto let_next_start = [] { kConfig.grouped() ? gpu::let_next_kernel_read() : gpu::let_next_kernel_start(); };
  if (!more && kConfig.passes() * left <= schedule.lead) {
    gpu::wait_for_earlier_kernels();
    let_next_start();
  }
  const int first_lap = min(schedule.stages, left);
  loader.template load<true>(first_lap);
  left -= first_lap;
  for (; more; more = tiles.advance()) {
    loader.load(left);
    loader.aim_at(tiles.current());
    left = cta.k_blocks.count;
  }
  if constexpr (kConfig.passes() == 2) {
    loader.load(left);
    loader.aim_at(tiles.current());
    left = cta.k_blocks.count;
  }
  const int lead = min(schedule.lead, left);
  loader.load(left - lead);
  let_next_start();
  loader.load(lead);
  loader.finish();
}

}  // namespace gemm8::impl::sm90
