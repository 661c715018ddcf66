// The epilogue of swap-AB, whose time is all latency: each warp stores its 16 channels straight from its registers.
#pragma once

#include "cuda/sm90/kernel/epilogue_terms.cuh"
#include "cuda/sm90/kernel/mainloop.cuh"

namespace gemm8::impl::sm90 {

template <Config kConfig>
class SwapEpilogue {
 public:
  // Whether there are registers to prepare the epilogue before the mainloop.
  static constexpr bool kEarly = kConfig.width * kConfig.warpgroups <= 128;

  __device__ __forceinline__ SwapEpilogue(const Cta<kConfig>& cta, const WorkTile& tile)
      : cta_(cta), gemm_(cta.p.gemm), tile_(tile) {}

  // The compiler may not put this off, since there is time before the mainloop and none after.
  __device__ __forceinline__ void aim() {
    const int member = fresh_lane();
    const int quad = 16 * cta_.warp + 8 * (member % 2) + 2 * (member & 2);
    quads_ = static_cast<uint16_t*>(gemm_.out.data) + (tile_.token + member / 4) * gemm_.out.row_stride +
             tile_.channel + quad;
    tokens_ = quad < channels() ? tile_.tokens - member / 4 : 0;
    asm volatile("" : "+l"(quads_), "+r"(tokens_));
  }

  // The terms then wait in registers.
  __device__ __forceinline__ void request() {
    const Vector& bias = gemm_.bias;
    for (int i = 0; i < 2; ++i) {
      const int64_t row = cta_.weight_row(tile_, 16 * cta_.warp + lane() / 4 + 8 * i);
      if (!kConfig.block_scaled()) channels_.scale[i] = gemm_.scale_w.data[row * gemm_.scale_w.row_stride];
      if (bias.data != nullptr) bias_[i] = gpu::load_float_bits(bias.data, bias.type, row * bias.stride);
    }
    if (kConfig.block_scaled() || kConfig.quantizes()) return;
    const Scales& scales = gemm_.scale_a;
    token_scales_.request([&](int i) { return scales.data[cta_.activation_row(tile_, i) * scales.row_stride]; });
  }

  __device__ __forceinline__ void store(const Totals<kConfig>& totals) {
    if (!kEarly) request();
    if (kConfig.quantizes()) token_scales_.request([&](int i) { return cta_.header().token_scales[i % 16]; });
    for (int i = 0; i < 2; ++i) channels_.bias[i] = gpu::from_float_bits(bias_[i], gemm_.bias.type);
    fence_operands(channels_.bias);
    if (!cta_.p.stores_quads || gemm_.out.type == Type::kFloat32) [[unlikely]] {
      return store_elements(totals);
    }
    if (!kEarly) aim();
    store_quads(totals);
  }

 private:
  __device__ __forceinline__ int channels() const {
    return min(cta_.p.schedule.tile.channels, static_cast<int>(gemm_.n()) - tile_.channel);
  }

  __device__ __forceinline__ std::array<float, 4> work_out(const Totals<kConfig>& totals, int run) const {
    std::array<float, 4> results;
    for (int col = 0; col < 2; ++col) {
      const float scale = kConfig.block_scaled() ? 1 : token_scales_.at(run, col);
      for (int row = 0; row < 2; ++row) {
        results[2 * row + col] = result_of<kConfig>(totals[4 * run + 2 * row + col], scale, channels_, row);
      }
    }
    return results;
  }

  __device__ __forceinline__ uint32_t packed(float low, float high) const {
    return gemm_.out.type == Type::kBFloat16 ? gpu::narrow<Type::kBFloat16>(low, high).bits
                                             : gpu::narrow<Type::kFloat16>(low, high).bits;
  }

  // Four lanes write a token's 32 bytes. Several runs take each step together, since every step has a latency.
  __device__ __forceinline__ void store_quads(const Totals<kConfig>& totals) const {
    constexpr int kBatch = std::min(kConfig.width / 8, kEarly ? 8 : 4);
    const bool odd = lane() % 2 != 0;
    uint16_t* to = quads_;
#pragma unroll
    for (int first = 0; first < kConfig.width / 8; first += kBatch) {
      uint32_t low[kBatch], high[kBatch], other[kBatch];
      for (int i = 0; i < kBatch; ++i) {
        const std::array<float, 4> results = work_out(totals, first + i);
        low[i] = packed(results[0], results[1]);
        high[i] = packed(results[2], results[3]);
      }
      for (int i = 0; i < kBatch; ++i) low[i] = transposed(low[i]), high[i] = transposed(high[i]);
      for (int i = 0; i < kBatch; ++i) other[i] = __shfl_xor_sync(~0U, odd ? low[i] : high[i], 1);
      for (int i = 0; i < kBatch; ++i, to += step_) {
        if (8 * (first + i) < tokens_) store_global(to, odd ? other[i] : low[i], odd ? high[i] : other[i]);
      }
    }
  }

  // For a result of any type, strides and alignment.
  __device__ __forceinline__ void store_elements(const Totals<kConfig>& totals) const {
    const int member = fresh_lane();
    const Matrix& out = gemm_.out;
    const int channel = 16 * cta_.warp + member / 4;
    int64_t first = out.offset(tile_.token + member % 4 * 2, tile_.channel + channel);
#pragma unroll
    for (int run = 0; run < kConfig.width / 8; ++run, first += 8 * out.row_stride) {
      const std::array<float, 4> results = work_out(totals, run);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool inside = 8 * run + member % 4 * 2 + i % 2 < tile_.tokens && channel + i / 2 * 8 < channels();
        const int64_t offset = first + out.offset(i % 2, i / 2 * 8);
        if (inside && out.type == Type::kFloat32) static_cast<float*>(out.data)[offset] = results[i];
        if (inside && out.type != Type::kFloat32) static_cast<uint16_t*>(out.data)[offset] = packed(results[i], 0);
      }
    }
  }

  const Cta<kConfig>& cta_;
  const GemmProblem& gemm_;
  WorkTile tile_;
  uint16_t* quads_;  // where this lane's first quad goes
  int64_t step_ = 8 * gemm_.out.row_stride;
  int tokens_;  // from that one's on
  ChannelPair channels_{};
  uint32_t bias_[2]{kNoBias<kConfig>, kNoBias<kConfig>};  // as stored
  ColumnTerms<float, kConfig.width> token_scales_;
};

}  // namespace gemm8::impl::sm90
