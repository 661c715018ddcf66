// Brings a tile's scales, bias and zero points to its consumers, while the tile is being multiplied.
#pragma once

#include "cuda/device/convert.cuh"
#include "cuda/sm90/kernel/pipeline.cuh"
#include "cuda/sm90/kernel/wgmma.cuh"
#include "numeric/epilogue.hpp"

namespace gemm8::impl::sm90 {

// The epilogue, with the terms that a kernel's mainloop has left to it.
template <Config kConfig, class Sum>
__device__ __forceinline__ float result_of(Sum sum, float token_scale, const ChannelPair& pair, int channel) {
  return epilogue(sum, {kConfig.block_scaled() ? 1 : token_scale},
                  {kConfig.block_scaled() && kConfig.swapped() ? 1 : pair.scale[channel], pair.bias[channel]});
}

// In bf16. Adding -0 changes no bit, so with block scales a kernel is free to skip the addition.
template <Config kConfig>
inline constexpr uint32_t kNoBias = kConfig.block_scaled() ? 0x8000 : 0;

// A term for each of wgmma's columns, spread over a warp's lanes: it takes no shared memory, and few registers.
template <class T, int kWidth>
class ColumnTerms {
 public:
  template <class Read>
  __device__ __forceinline__ void request(const Read& read) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = read(64 * (i / 2) + 2 * fresh_lane() + i % 2);
  }

  // Of this thread's column `i` of two, in a run of eight.
  __device__ __forceinline__ T at(int run, int i) const {
    return bit_cast<T>(from_quad(bit_cast<uint32_t>(held_[run / 8 * 2 + i]), run % 8));
  }

 private:
  static constexpr int kHeld = 2 * ceil_div(kWidth, 64);
  T held_[kHeld];
};

// A consumer warp's terms for zero points. A tile's sums start from them, while its first stage lands.
template <Config kConfig>
class ZeroPoints {
 public:
  __device__ __forceinline__ void request(const Cta<kConfig>& cta, const WorkTile& tile) {
    const auto term = [&](int index, bool of_token) {
      const GemmProblem& gemm = cta.p.gemm;
      return of_token ? gemm.zero_points.int32_at(cta.activation_row(tile, index))
                      : gemm.weight_sums.int32_at(cta.weight_row(tile, index));
    };
    const int first = 16 * (cta.warp % kConfig.warps_on_a_tile()) + fresh_lane() / 4;
    for (int i = 0; i < 2 * kHalves && cta.rank.split == 0; ++i) {
      rows_[i] = term(first + 64 * (i / 2) + 8 * (i % 2), !kConfig.swapped());
    }
    cols_.request([&](int index) { return term(index, kConfig.swapped()); });
  }

  // Ping-pong has two halves of a tile. Under split-K, only the first CTA's sums have the term.
  __device__ __forceinline__ void start(int32_t (&sums)[kConfig.width / 2], int half = 0) const {
#pragma unroll
    for (int i = 0; i < kConfig.width / 4; ++i) {
      const int32_t of_col = cols_.at(i / 2, i % 2);
      for (int row = 0, sum = i / 2 * 4 + i % 2; row < 2; ++row, sum += 2) {
        sums[sum] = without_zero_point(0, rows_[2 * half + row], of_col);
      }
    }
    fence_operands(sums);
  }

 private:
  static constexpr int kHalves = kConfig.pingpong() ? 2 : 1;
  int32_t rows_[2 * kHalves]{};
  ColumnTerms<int32_t, kConfig.width> cols_;
};

// For a warp that works ahead of the consumers. The values wait in its registers until their space is free. Where those
// are too few, the scales go by cp.async at the end, which takes a tenth of a microsecond longer.
template <Config kConfig>
class TermLoader {
 public:
  __device__ __forceinline__ TermLoader(const Cta<kConfig>& cta, const WorkTile& tile)
      : cta_(cta), gemm_(cta.p.gemm), tile_(tile) {}

  __device__ __forceinline__ void produce(uint32_t parity) {
    const Vector& bias = gemm_.bias;
    const auto read = [&](const auto* from) {
      from += cta_.offsets(tile_).bias;
      for_each<kChannels>([&](int i, int index) { bias_[i] = from[cta_.weight_row(tile_, index) * bias.stride]; });
    };
    if constexpr (kHoldsScales) for_each_scale([&](int i, float& /*to*/, const float* from) { scales_[i] = *from; });
    for_each<kChannels>([&](int i, int /*index*/) { bias_[i] = kNoBias<kConfig>; });
    if (bias.type == Type::kFloat32) read(static_cast<const uint32_t*>(bias.data));
    if (bias.type > Type::kFloat32) read(static_cast<const uint16_t*>(bias.data));

    wait_for_phase(cta_.terms_empty(), parity);
    for_each_scale([&](int i, float& to, const float* from) {
      kHoldsScales ? void(to = scales_[i]) : copy_float(shared_address(&to), from);
    });
    for_each<kChannels>([&](int i, int index) {
      Cta<kConfig>::header().channels[index / 2].bias[index % 2] = gpu::from_float_bits(bias_[i], gemm_.bias.type);
    });
    if (!kHoldsScales) wait_for_copies();
    arrive(cta_.terms_full());
  }

 private:
  static constexpr int kChannels = kConfig.channels();
  static constexpr int kPerThread = ceil_div(kChannels, 32);
  static constexpr bool kHoldsScales = !kConfig.grouped() && kChannels <= 192;

  // Calls work(i, index) for this thread's share of the indices up to kCount.
  template <int kCount, class Work>
  __device__ __forceinline__ static void for_each(const Work& work) {
    const int first = fresh_lane();
#pragma unroll
    for (int i = 0; i < ceil_div(kCount, 32); ++i) {
      if ((i + 1) * 32 <= kCount || first + i * 32 < kCount) work(i, first + i * 32);
    }
  }

  // Calls work(i, where it goes, where it lies) for this thread's scales of channels, and then of tokens.
  template <class Work>
  __device__ __forceinline__ void for_each_scale(const Work& work) const {
    SharedHeader<kConfig>& header = Cta<kConfig>::header();
    const GroupStrides offsets = cta_.offsets(tile_);
    for_each<kChannels>([&](int i, int index) {
      const int64_t offset = offsets.scale_w + cta_.weight_row(tile_, index) * gemm_.scale_w.row_stride;
      const float* from = cta_.scales_channels_last() ? gemm_.scale_w.data + offset : &unit_scale;
      work(i, header.channels[index / 2].scale[index % 2], from);
    });
    for_each<kConfig.block_scaled() ? 0 : kConfig.tokens()>([&](int i, int index) {
      const int64_t offset = offsets.scale_a + cta_.activation_row(tile_, index) * gemm_.scale_a.row_stride;
      work(kPerThread + i, header.token_scales[index], gemm_.scale_a.data + offset);
    });
  }

  const Cta<kConfig>& cta_;
  const GemmProblem& gemm_;
  WorkTile tile_;
  uint32_t bias_[kPerThread];  // as stored
  float scales_[kPerThread + ceil_div(kConfig.tokens(), 32)];
};

// A consumer's view of them, for tokens on wgmma's rows.
template <Config kConfig>
class TermReader {
 public:
  __device__ __forceinline__ explicit TermReader(const Cta<kConfig>& cta) : cta_(cta) {}

  // Whether the totals are the results already.
  __device__ __forceinline__ bool are_idle() const {
    return !cta_.scales_channels_last() && cta_.p.gemm.bias.data == nullptr;
  }

  // For the tile's rows 16 x `warp_tile` on.
  __device__ __forceinline__ void read_tokens(int warp_tile) {
    if (kConfig.block_scaled()) return;
    const uint32_t scales =
        cta_.base + offsetof(SharedHeader<kConfig>, token_scales) + 4 * (16 * warp_tile + lane() / 4);
    token_scales_[0] = load_float(scales);
    token_scales_[1] = load_float(scales + 4 * 8);
  }

  // For this thread's two channels in a run of eight.
  __device__ __forceinline__ ChannelPair read_channels(int run) const {
    const uint32_t first = cta_.base + offsetof(SharedHeader<kConfig>, channels);
    return bit_cast<ChannelPair>(load_shared(first + sizeof(ChannelPair) * (4 * run + lane() % 4)));
  }

  // Of sum `index`, as wgmma numbers them.
  template <class Sum>
  __device__ __forceinline__ float result(Sum sum, int index, const ChannelPair& pair) const {
    return result_of<kConfig>(sum, token_scales_[index / 2 % 2], pair, index % 2);
  }

 private:
  const Cta<kConfig>& cta_;
  float token_scales_[2]{};
};

}  // namespace gemm8::impl::sm90
