// Quantizes a tile's tokens straight into the pipeline's stages.
//
// A team of threads holds a token's row in registers, as fragments. Every warp walks all of the CTA's stages, so that
// none loses count of a barrier's phases, and writes what it has for each.
#pragma once

#include "cuda/ops/quantize/fragment.cuh"
#include "cuda/sm90/kernel/pipeline.cuh"
#include "cuda/sm90/linear.hpp"

namespace gemm8::impl::sm90 {

template <Config kConfig, Type kType>
class QuantizingLoader {
 public:
  __device__ __forceinline__ QuantizingLoader(const Cta<kConfig>& cta, const LinearParameters& p)
      : cta_(cta), p_(p), problem_(p.quantization) {
    const WorkTile tile = TileIterator<kConfig>(cta).current();
    first_ = Fragment::locate(problem_.x, tile.token + token_, thread_ & (team_ - 1));
    if (token_ >= tile.tokens) first_.end = 0;
  }

  __device__ __forceinline__ void run() {
#pragma unroll
    for (int i = 0; i < kHeldFragments; ++i) {  // takes the misses in the caches and the page tables beforehand
      if (Fragment::holds(spot(i), 0)) gpu::prefetch_to_l2(Fragment::address(problem_.x, spot(i)));
    }
    float limit = problem_.amax_limit;
    float min_scale = problem_.min_scale;
    const float* limit_pointer = problem_.amax_limit_pointer;
    asm volatile("" : "+f"(limit), "+f"(min_scale), "+l"(limit_pointer));  // and in the parameters' cache
    gpu::wait_for_earlier_kernels();

    Fragment fragments[kHeldFragments];
#pragma unroll
    for (int i = 0; i < kHeldFragments; ++i) fragments[i].load(problem_.x, spot(i));
    if (limit_pointer != nullptr) limit = *limit_pointer;
    if (cta_.k_blocks.count <= p_.schedule.lead) gpu::let_next_kernel_start();
    const auto scale_for = [&](uint32_t amax) {
      return dynamic_scale(__uint_as_float(amax), kConfig.format, limit, min_scale);
    };

    float scale = 1;
    if constexpr (!kConfig.block_scaled()) {
      scale = problem_.dynamic ? scale_for(row_amax(fragments)) : first_.end > 0 ? problem_.scales.at(first_.row) : 1;
      if ((thread_ & (team_ - 1)) == 0) cta_.header().token_scales[token_] = scale;
    }
    gpu::Quotient quotient(scale);
#pragma unroll
    for (int i = 0; i < kHeldFragments; ++i) {
      const int end = min((i + 1) * (team_ / gpu::kGroupLanes), cta_.k_blocks.first + cta_.k_blocks.count);
      if (k_block_ >= end) continue;
      if constexpr (kConfig.block_scaled()) {
        scale = scale_for(gpu::lanes_max(fragments[i].largest(), gpu::kGroupLanes));
        quotient = gpu::Quotient(scale);
      }
      float2 codes[2];
      fragments[i].encode(quotient, kConfig.format, [&](int vector, uint2 eight) {
        codes[vector] = Fragment::holds(spot(i), vector) ? bit_cast<float2>(eight) : float2{};
      });
      fill_stages(end, first_.end > 0 ? spot(i).col >> 7 : -1, codes, scale);
    }
  }

 private:
  using Fragment = gpu::Fragment<kType>;
  static constexpr int kHeldFragments = held_fragments(kConfig);

  __device__ __forceinline__ gpu::Spot spot(int fragment) const {
    return {first_.row, first_.col + fragment * team_ * gpu::kFragmentLength, first_.end};
  }

  __device__ __forceinline__ uint32_t row_amax(const Fragment (&fragments)[kHeldFragments]) const {
    uint32_t amax = fragments[0].largest();
#pragma unroll
    for (int i = 1; i < kHeldFragments; ++i) {
      if (i * team_ * gpu::kFragmentLength < problem_.x.cols) amax = max(amax, fragments[i].largest());
    }
    if (team_ < 32) {
      const uint32_t first = __reduce_max_sync(~0U, lane() < 16 ? amax : 0);
      const uint32_t second = __reduce_max_sync(~0U, lane() < 16 ? 0 : amax);
      return lane() < 16 ? first : second;
    }
    amax = __reduce_max_sync(~0U, amax);
    if (team_ == 32) return amax;
    // With so few tokens, half of their scales' space is free.
    auto* of_warps = reinterpret_cast<uint32_t*>(cta_.header().token_scales + kLinearTokens / 2);
    if (lane() == 0) of_warps[thread_ / 32] = amax;
    sync_named(1, kQuantizingThreads);
    return __reduce_max_sync(~0U, of_warps[(token_ * team_ + (32 * lane() & (team_ - 1))) / 32]);
  }

  // Up to the block `end` of K. This thread's codes belong to the block `mine`.
  __device__ __forceinline__ void fill_stages(int end, int mine, const float2 (&codes)[2], float scale) {
    const uint32_t place =
        cta_.stages() + p_.layout.activation + token_ * kBlockK + (8 * (lane() % 8) ^ token_ % 8 * 16);
    const int last = cta_.k_blocks.first + cta_.k_blocks.count - 1;
    const int stages = p_.schedule.stages;
#pragma unroll 1
    while (k_block_ < end) {
      // The first lap needs no waiting, so all of its stages are written at once.
      const bool first_lap = k_block_ - cta_.k_blocks.first < stages;
      const int count = first_lap ? min(end - k_block_, stages - state_.stage) : 1;
      if (!first_lap) wait_for_phase(cta_.empty(state_.stage), state_.parity ^ 1);
      if (mine >= k_block_ && mine < k_block_ + count) {
        const int stage = state_.stage + mine - k_block_;
        store_shared(place + stage * cta_.stage_bytes(), codes[0].x, codes[0].y);
        store_shared((place ^ 64) + stage * cta_.stage_bytes(), codes[1].x, codes[1].y);
        if (kConfig.block_scaled()) store_shared(cta_.stage_scales(stage, false) + 4 * token_, scale);
        fence_before_tma();
      }
      __syncwarp();
      if (lane() < count) arrive(cta_.full(state_.stage + lane()));
      k_block_ += count;
      state_.stage += count - 1;
      state_.advance(stages);
      if (last - k_block_ < p_.schedule.lead) gpu::let_next_kernel_start();
    }
  }

  const Cta<kConfig>& cta_;
  const LinearParameters& p_;
  const Quantization& problem_;
  int thread_ = static_cast<int>(threadIdx.x) - 32 * (kConfig.consumer_warps() + kConfig.producer_warps());
  int team_ = 1 << p_.team_shift;
  int token_ = thread_ >> p_.team_shift;
  gpu::Spot first_;
  int k_block_ = cta_.k_blocks.first;  // the next to be written
  PipelineState state_;
};

}  // namespace gemm8::impl::sm90
