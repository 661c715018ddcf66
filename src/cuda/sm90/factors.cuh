// Brings a tile's scales and bias into shared memory, while the tile is being multiplied.
#pragma once

#include "cuda/sm90/block.cuh"

namespace gemm8::impl::sm90 {

// `kThreads` threads work together. Nothing is waited for between `request` and `deliver`.
template <Shape kShape, int kThreads>
class Factors {
 public:
  __device__ __forceinline__ explicit Factors(const Block<kShape>& block) : product_(block.p.product) {}

  __device__ __forceinline__ void request(Tile tile) {
    const int channels = min(kShape.channels(), static_cast<int>(product_.n()) - tile.channel);
    const Vector& bias = product_.bias;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int index = thread() + i * kThreads;
      const int64_t offset = (tile.channel + index) * bias.stride;
      bias_[i] = kNoBias;
      if (index < channels && bias.type == Type::kFloat32) bias_[i] = static_cast<const uint32_t*>(bias.data)[offset];
      if (index < channels && bias.type > Type::kFloat32) bias_[i] = static_cast<const uint16_t*>(bias.data)[offset];
    }
    if constexpr (kShape.sums != Sums::kGrouped) {
      Control<kShape>& control = Block<kShape>::control();
      const int tokens = min(kShape.tokens(), static_cast<int>(product_.m()) - tile.token);
#pragma unroll 1
      for (int i = thread(); i < channels; i += kThreads) {
        copy_float(shared_address(&control.channels[i / 2].scale[i % 2]),
                   row_scale(product_.scale_w, tile.channel + i));
      }
#pragma unroll 1
      for (int i = thread(); i < tokens; i += kThreads) {
        copy_float(shared_address(&control.token_scales[i]), row_scale(product_.scale_a, tile.token + i));
      }
    }
  }

  // A barrier must follow.
  __device__ __forceinline__ void deliver() const {
    const Type type = product_.bias.type;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int index = thread() + i * kThreads;
      const auto narrow = static_cast<uint16_t>(bias_[i]);
      const float bias = type == Type::kFloat32   ? bit_cast<float>(bias_[i])
                         : type == Type::kFloat16 ? from_float16(narrow)
                                                  : from_bfloat16(narrow);
      if (index < kShape.channels()) Block<kShape>::control().channels[index / 2].bias[index % 2] = bias;
    }
    wait_for_copies();
  }

 private:
  static constexpr int kPerThread = ceil_div(kShape.channels(), kThreads);
  // In bf16. Adding -0 changes no bit, so with group scales a kernel is free to skip the addition.
  static constexpr uint32_t kNoBias = kShape.sums == Sums::kGrouped ? 0x8000 : 0;

  __device__ __forceinline__ static int thread() { return static_cast<int>(threadIdx.x % kThreads); }
  __device__ __forceinline__ static const float* row_scale(const Scales& scales, int row) {
    return scales.data + row * scales.row_stride;
  }

  const Product& product_;
  uint32_t bias_[kPerThread];  // as stored
};

}  // namespace gemm8::impl::sm90
