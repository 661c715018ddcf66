// Quantizes a tile's tokens straight into the pipeline's stages, after their norm if they have one.
//
// A team of threads holds a token's row in registers, as fragments. Every warp walks all of the CTA's stages, so that
// none loses count of a barrier's phases, and writes what it has for each.
#pragma once

#include "cuda/ops/quantize/fragment.cuh"
#include "cuda/sm90/kernel/pipeline.cuh"

namespace gemm8::impl::sm90 {

template <Config kConfig, Type kType, bool kNorm>
class QuantizingLoader {
 public:
  __device__ __forceinline__ explicit QuantizingLoader(const Cta<kConfig>& cta)
      : cta_(cta), p_(cta.p), problem_(p_.quantization) {
    const WorkTile tile = TileIterator<kConfig>(cta).current();
    first_ = Fragment::locate(problem_.x, tile.token + token_, thread_ & (team_ - 1));
    if (token_ >= tile.tokens) first_.end = 0;
  }

  __device__ __forceinline__ void run() {
#pragma unroll
    for (int i = 0; i < kHeldFragments; ++i) {
      Fragment::prefetch(problem_.x, spot(i));
      if (kNorm) Fragment::prefetch(Matrix{problem_.norm.weight.data}, spot(i));
      if (kNorm && problem_.norm.adds()) Fragment::prefetch(problem_.norm.residual, spot(i));
    }
    if (!problem_.dynamic && first_.end > 0) gpu::prefetch_to_l2(&problem_.scales.at(first_.row));
    float limit = problem_.amax_limit;
    float min_scale = problem_.min_scale;
    const float* limit_pointer = problem_.amax_limit_pointer;
    asm volatile("" : "+f"(limit), "+f"(min_scale), "+l"(limit_pointer));  // and in the parameters' cache
    gpu::wait_for_earlier_kernels();
    if (steps_left_ <= p_.schedule.lead) gpu::let_next_kernel_start();

    Fragment fragments[kHeldFragments];
#pragma unroll
    for (int i = 0; i < kHeldFragments; ++i) fragments[i].load(problem_.x, spot(i));
    if (limit_pointer != nullptr) limit = *limit_pointer;
    float scale = !kConfig.block_scaled() && !problem_.dynamic && first_.end > 0 ? problem_.scales.at(first_.row) : 1;
    if constexpr (kNorm) normalize(fragments);
    const auto scale_for = [&](uint32_t amax) {
      return dynamic_scale(__uint_as_float(amax), kConfig.format, limit, min_scale);
    };

    if constexpr (!kConfig.block_scaled()) {
      if (problem_.dynamic) scale = scale_for(row_amax(fragments));
      if ((thread_ & (team_ - 1)) == 0) cta_.header().token_scales[token_] = scale;
    }
    gpu::Quotient quotient(scale);
    float2 codes[kHeldFragments][2];
    float scales[kHeldFragments];
#pragma unroll
    for (int i = 0; i < kHeldFragments; ++i) {
      if (k_block_ >= end_of(i)) continue;
      if constexpr (kConfig.block_scaled()) {
        scale = scale_for(gpu::lanes_max(fragments[i].largest(), gpu::kGroupLanes));
        quotient = gpu::Quotient(scale);
      }
      fragments[i].encode(quotient, kConfig.format, [&](int vector, uint2 eight) {
        codes[i][vector] = Fragment::holds(spot(i), vector) ? bit_cast<float2>(eight) : float2{};
      });
      fill_stages(i, codes[i], scales[i] = scale);
    }
    if constexpr (kConfig.passes() == 2) {
      k_block_ = cta_.k_blocks.first;
#pragma unroll
      for (int i = 0; i < kHeldFragments; ++i) fill_stages(i, codes[i], scales[i]);
    }
  }

 private:
  using Fragment = gpu::Fragment<kType>;
  static constexpr int kHeldFragments = held_fragments(kConfig, kNorm);

  __device__ __forceinline__ gpu::Spot spot(int fragment) const {
    return {first_.row, first_.col + fragment * team_ * gpu::kFragmentLength, first_.end};
  }

  // The k-block after the CTA's last that has any of the team's fragments `index`.
  __device__ __forceinline__ int end_of(int index) const {
    return min((index + 1) * (team_ / gpu::kGroupLanes), cta_.k_blocks.first + cta_.k_blocks.count);
  }

  // Of the CTAs that share a token, the first writes its sum.
  __device__ __forceinline__ void normalize(Fragment (&fragments)[kHeldFragments]) const {
    const Norm& norm = problem_.norm;
    const Matrix weight{norm.weight.data};
    Fragment factors[kHeldFragments];
    float squares[kHeldFragments]{};
#pragma unroll
    for (int i = 0; i < kHeldFragments; ++i) {  // there are registers for one fragment's three loads at a time
      if (i > 0 && i * team_ * gpu::kFragmentLength >= problem_.x.cols) break;
      Fragment residual;
      if (norm.adds()) residual.load(norm.residual, spot(i));
      if (i == 0) factors[i].load(weight, spot(i));
      if (norm.adds()) fragments[i].add(residual);
      if (norm.adds() && blockIdx.x == 0 && blockIdx.z == 0) fragments[i].store(norm.sum, spot(i));
      squares[i] = fragments[i].dot(fragments[i]);
    }
    // Swap-AB has no other use for the channels' terms.
    float* scratch = reinterpret_cast<float*>(cta_.header().channels) + token_ * kHeldFragments * team_ / 32;
    const float sum =
        gpu::row_sum(squares, thread_ & (team_ - 1), team_, scratch, [] { sync_named(2, kQuantizingThreads); });
    const float factor = gpu::inverse_rms(problem_, sum);
#pragma unroll
    for (int i = 0; i < kHeldFragments; ++i) {
      if (i > 0 && i * team_ * gpu::kFragmentLength >= problem_.x.cols) break;
      if (i > 0) factors[i].load(weight, spot(i));
      fragments[i].normalize(factor, factors[i], norm.offset);
    }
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
    auto* of_warps = reinterpret_cast<uint32_t*>(cta_.header().token_scales + kConfig.tokens() / 2);
    if (lane() == 0) of_warps[thread_ / 32] = amax;
    sync_named(2, kQuantizingThreads);
    return __reduce_max_sync(~0U, of_warps[(token_ * team_ + (32 * lane() & (team_ - 1))) / 32]);
  }

  // Those up to end_of(index).
  __device__ __forceinline__ void fill_stages(int index, const float2 (&codes)[2], float scale) {
    const int end = end_of(index);
    const int mine = first_.end > 0 ? spot(index).col >> 7 : -1;
    const uint32_t place =
        cta_.stages() + p_.layout.activation + token_ * kBlockK + (8 * (lane() % 8) ^ token_ % 8 * 16);

    const int stages = p_.schedule.stages;
#pragma unroll 1
    while (k_block_ < end) {
      // The first lap needs no waiting, so all of its stages are written at once.
      const bool first_lap = kConfig.passes() * cta_.k_blocks.count - steps_left_ < stages;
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
      steps_left_ -= count;
      if (steps_left_ <= p_.schedule.lead) gpu::let_next_kernel_start();
    }
  }

  const Cta<kConfig>& cta_;
  const FusedParameters& p_;
  const Quantization& problem_;
  int thread_ = static_cast<int>(threadIdx.x) - 32 * (kConfig.consumer_warps() + kConfig.weight_needs().warps);
  int team_ = 1 << p_.team_shift;
  int token_ = thread_ >> p_.team_shift;
  gpu::Spot first_;
  int k_block_ = cta_.k_blocks.first;  // the next to be written
  int steps_left_ = kConfig.passes() * cta_.k_blocks.count;
  PipelineState state_;
};

template <Config kConfig>
requires(kConfig.quantizes()) __device__ __forceinline__ void load_activation(const Cta<kConfig>& cta, int /*index*/) {
  static_assert(32 * kConfig.activation_needs().warps == kQuantizingThreads);
  const auto run = [&]<Type kType>() {
    if (cta.p.quantization.norm.is_present()) return QuantizingLoader<kConfig, kType, true>(cta).run();
    QuantizingLoader<kConfig, kType, false>(cta).run();
  };
  cta.p.quantization.x.type == Type::kBFloat16 ? run.template operator()<Type::kBFloat16>()
                                               : run.template operator()<Type::kFloat16>();
}

}  // namespace gemm8::impl::sm90
