// Brings a tile's scales and bias into shared memory, while the tile is being multiplied.
#pragma once

#include "cuda/sm90/block.cuh"

namespace gemm8::impl::sm90 {

// `kThreads` threads work together. The values wait in their registers from `request` until `deliver`.
template <Shape kShape, int kThreads>
class Factors {
 public:
  __device__ __forceinline__ explicit Factors(const Block<kShape>& block) : block_(block), product_(block.p.product) {}

  __device__ __forceinline__ void request(Tile tile) {
    // Both of a shifted tile's bands then start at a whole pair.
    if (kShape.shifts()) tile.channel = Shifting::origin(tile) + block_.p.shifting.first_row(tile, 0) % 2;
    const int channels = min(kShape.loaded_channels(), static_cast<int>(product_.n()) - tile.channel);
    const Vector& bias = product_.bias;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int index = thread() + i * kThreads;
      const int64_t offset = (tile.channel + index) * bias.stride;
      bias_[i] = kNoBias;
      if (index < channels && bias.type == Type::kFloat32) bias_[i] = static_cast<const uint32_t*>(bias.data)[offset];
      if (index < channels && bias.type > Type::kFloat32) bias_[i] = static_cast<const uint16_t*>(bias.data)[offset];
    }
    if constexpr (kScales) {
      read(channel_scales_, product_.scale_w, tile.channel, static_cast<int>(product_.n()));
      if constexpr (kShape.shifts()) {
#pragma unroll
        for (int i = 0; i < kTokensPerThread; ++i) {
          token_scales_[i] = product_.scale_a.at(block_.token_at(tile, thread() + i * kThreads));
        }
      } else {
        read(token_scales_, product_.scale_a, tile.token, static_cast<int>(product_.m()));
      }
    }
  }

  // A barrier must follow.
  __device__ __forceinline__ void deliver() const {
    Control<kShape>& control = Block<kShape>::control();
    const Type type = product_.bias.type;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int index = thread() + i * kThreads;
      const auto narrow = static_cast<uint16_t>(bias_[i]);
      const float bias = type == Type::kFloat32   ? bit_cast<float>(bias_[i])
                         : type == Type::kFloat16 ? from_float16(narrow)
                                                  : from_bfloat16(narrow);
      if (index >= kShape.loaded_channels()) break;
      control.channels[index / 2].bias[index % 2] = bias;
      if constexpr (kScales) control.channels[index / 2].scale[index % 2] = channel_scales_[i];
    }
#pragma unroll
    for (int i = 0; i < kTokensPerThread; ++i) {
      const int index = thread() + i * kThreads;
      if (kScales && index < kShape.tokens()) control.token_scales[index] = token_scales_[i];
    }
  }

 private:
  static constexpr int kPerThread = ceil_div(kShape.loaded_channels(), kThreads);
  static constexpr int kTokensPerThread = ceil_div(kShape.tokens(), kThreads);
  static constexpr bool kScales = kShape.sums != Sums::kGrouped;  // group scales travel with the stages
  // In bf16. Adding -0 changes no bit, so with group scales a kernel is free to skip the addition.
  static constexpr uint32_t kNoBias = kShape.sums == Sums::kGrouped ? 0x8000 : 0;

  __device__ __forceinline__ static int thread() { return static_cast<int>(threadIdx.x % kThreads); }

  template <int kCount>
  __device__ __forceinline__ static void read(float (&values)[kCount], const Scales& scales, int first, int rows) {
    const float* from = scales.data + (first + thread()) * scales.row_stride;
#pragma unroll
    for (int i = 0; i < kCount; ++i, from += kThreads * scales.row_stride) {
      values[i] = first + thread() + i * kThreads < rows ? *from : 0;
    }
  }

  const Block<kShape>& block_;
  const Product& product_;
  uint32_t bias_[kPerThread];  // as stored
  float channel_scales_[kPerThread];
  float token_scales_[kTokensPerThread];
};

}  // namespace gemm8::impl::sm90
