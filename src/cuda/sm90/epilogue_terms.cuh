// Brings a tile's scales and bias into shared memory, while the tile is being multiplied.
#pragma once

#include "cuda/common/convert.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "numeric/epilogue.hpp"

namespace gemm8::impl::sm90 {

// The epilogue, with the terms that a kernel's mainloop has left to it.
template <Config kConfig, class Sum>
__device__ __forceinline__ float result_of(Sum sum, float token_scale, const ChannelPair& pair, int channel) {
  return epilogue(sum, {kConfig.block_scaled() ? 1 : token_scale},
                  {kConfig.block_scaled() && !kConfig.grouped() ? 1 : pair.scale[channel], pair.bias[channel]});
}

// The terms for zero points, of wgmma's rows 16 x `strip` on. Shared memory has no room for them.
template <Config kConfig>
class ZeroPoints {
 public:
  __device__ __forceinline__ ZeroPoints(const Block<kConfig>& block, const WorkTile& tile, int strip)
      : block_(block), tile_(tile) {
    for (int i = 0; i < 2; ++i) rows_[i] = term(16 * strip + lane_ / 4 + 8 * i, !kConfig.swapped());
#pragma unroll
    for (int i = 0; i < kHeld; ++i) cols_[i] = col(i);
  }

  __device__ __forceinline__ void remove_from(int32_t (&sums)[kConfig.width / 2]) const {
#pragma unroll
    for (int i = 0; i < kConfig.width / 4; ++i) {
      const int32_t of_col = i < kHeld ? cols_[i] : col(i);
      for (int j = 0; j < 2; ++j)
        sums[i / 2 * 4 + 2 * j + i % 2] = without_zero_point(sums[i / 2 * 4 + 2 * j + i % 2], rows_[j], of_col);
    }
  }

 private:
  static constexpr int kHeld = kConfig.pingpong() || kConfig.realigns() ? 4 : kConfig.width / 4;  // as registers allow

  __device__ __forceinline__ int32_t col(int i) const {
    return term(i / 2 * 8 + lane_ % 4 * 2 + i % 2, kConfig.swapped());
  }
  __device__ __forceinline__ int32_t term(int index, bool of_token) const {
    const Product& product = block_.p.product;
    if (of_token) return product.zero_points.int32_at(block_.activation_row(tile_, index));
    const int channels = block_.rank.split == 0 ? static_cast<int>(product.n()) - tile_.channel : 0;
    return index < channels ? (static_cast<const int32_t*>(product.weight_sums.data) + tile_.channel)[index] : 0;
  }

  const Block<kConfig>& block_;
  WorkTile tile_;
  int lane_ = fresh_lane();
  int32_t rows_[2], cols_[kHeld];
};

// `kThreads` threads work together. The values wait in their registers from `request` until `deliver`. Where those are
// too few, the scales go by cp.async at the end, which takes a tenth of a microsecond longer.
template <Config kConfig, int kThreads>
class TermLoader {
 public:
  __device__ __forceinline__ TermLoader(const Block<kConfig>& block, const WorkTile& tile)
      : block_(block), product_(block.p.product), tile_(tile) {}

  __device__ __forceinline__ void request() {
    const Vector& bias = product_.bias;
    const auto read = [&](const auto* from) {
      from += block_.offsets(tile_).bias;
      for_each<kChannels>([&](int i, int index) { bias_[i] = from[block_.weight_row(tile_, index) * bias.stride]; });
    };
    if constexpr (kHoldsScales) for_each_scale([&](int i, float& /*to*/, const float* from) { scales_[i] = *from; });
    for_each<kChannels>([&](int i, int /*index*/) { bias_[i] = kNoBias; });
    if (bias.type == Type::kFloat32) read(static_cast<const uint32_t*>(bias.data));
    if (bias.type > Type::kFloat32) read(static_cast<const uint16_t*>(bias.data));
  }

  // A barrier must follow.
  __device__ __forceinline__ void deliver() const {
    for_each_scale([&](int i, float& to, const float* from) {
      kHoldsScales ? void(to = scales_[i]) : copy_float(shared_address(&to), from);
    });
    for_each<kChannels>([&](int i, int index) {
      Block<kConfig>::header().channels[index / 2].bias[index % 2] = gpu::from_float_bits(bias_[i], product_.bias.type);
    });
    if (!kHoldsScales) wait_for_copies();
  }

  // For a warp that works ahead of the consumers.
  __device__ __forceinline__ void produce(uint32_t parity) {
    request();
    wait_for_phase(block_.terms_empty(), parity);
    deliver();
    arrive(block_.terms_full());
  }

 private:
  static constexpr int kChannels = kConfig.channels();
  static constexpr int kPerThread = ceil_div(kChannels, kThreads);
  static constexpr bool kHoldsScales = !kConfig.grouped() && kChannels <= 192;
  // In bf16. Adding -0 changes no bit, so with block scales a kernel is free to skip the addition.
  static constexpr uint32_t kNoBias = kConfig.block_scaled() ? 0x8000 : 0;

  // Calls work(i, index) for this thread's share of the indices up to kCount.
  template <int kCount, class Work>
  __device__ __forceinline__ static void for_each(const Work& work) {
    const int first = kThreads == 32 ? fresh_lane() : static_cast<int>(threadIdx.x % kThreads);
#pragma unroll
    for (int i = 0; i < ceil_div(kCount, kThreads); ++i) {
      if ((i + 1) * kThreads <= kCount || first + i * kThreads < kCount) work(i, first + i * kThreads);
    }
  }

  // Calls work(i, where it goes, where it lies) for this thread's scales of channels, and then of tokens.
  template <class Work>
  __device__ __forceinline__ void for_each_scale(const Work& work) const {
    SharedHeader<kConfig>& header = Block<kConfig>::header();
    const GroupStrides offsets = block_.offsets(tile_);
    for_each<kConfig.block_scaled() && !kConfig.grouped() ? 0 : kChannels>([&](int i, int index) {
      const int64_t offset = offsets.scale_w + block_.weight_row(tile_, index) * product_.scale_w.row_stride;
      const float* from = block_.scales_channels_last() ? product_.scale_w.data + offset : &unit_scale;
      work(i, header.channels[index / 2].scale[index % 2], from);
    });
    for_each<kConfig.block_scaled() ? 0 : kConfig.tokens()>([&](int i, int index) {
      const int64_t offset = offsets.scale_a + block_.activation_row(tile_, index) * product_.scale_a.row_stride;
      work(kPerThread + i, header.token_scales[index], product_.scale_a.data + offset);
    });
  }

  const Block<kConfig>& block_;
  const Product& product_;
  WorkTile tile_;
  uint32_t bias_[kPerThread];  // as stored
  float scales_[kPerThread + ceil_div(kConfig.tokens(), kThreads)];
};

// A consumer's view of them, for tokens on wgmma's rows.
template <Config kConfig>
class TermReader {
 public:
  __device__ __forceinline__ explicit TermReader(const Block<kConfig>& block) : block_(block) {}

  // Whether the totals are the results already.
  __device__ __forceinline__ bool are_idle() const {
    return !block_.scales_channels_last() && block_.p.product.bias.data == nullptr;
  }

  // For the tile's rows 16 x `strip` on.
  __device__ __forceinline__ void read_tokens(int strip) {
    if (kConfig.block_scaled()) return;
    const uint32_t scales = block_.base + offsetof(SharedHeader<kConfig>, token_scales) + 4 * (16 * strip + lane() / 4);
    token_scales_[0] = load_float(scales);
    token_scales_[1] = load_float(scales + 4 * 8);
  }

  // For this thread's two channels in a run of eight.
  __device__ __forceinline__ ChannelPair read_channels(int run) const {
    const uint32_t first = block_.base + offsetof(SharedHeader<kConfig>, channels);
    return bit_cast<ChannelPair>(load_shared(first + sizeof(ChannelPair) * (4 * run + lane() % 4)));
  }

  // Of sum `index`, as wgmma numbers them.
  template <class Sum>
  __device__ __forceinline__ float result(Sum sum, int index, const ChannelPair& pair) const {
    return result_of<kConfig>(sum, token_scales_[index / 2 % 2], pair, index % 2);
  }

 private:
  const Block<kConfig>& block_;
  float token_scales_[2]{};
};

}  // namespace gemm8::impl::sm90
