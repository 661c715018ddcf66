// The end of an MLP's or an expert's first GEMM: the activation, and the codes of the hidden values.
#pragma once

#include "cuda/device/convert.cuh"
#include "cuda/device/hidden.hpp"

namespace gemm8::impl::gpu {

// Quantizes a group of hidden values. It multiplies by the scale's reciprocal, so a value within 2^-22 of a tie may
// round the other way than in `quantize`.
template <Type kFormat>
struct HiddenQuantizer {
  float scale;
  float reciprocal;

  // `amax` is the group's largest magnitude, as magnitude_bits. A static scale counts in its place.
  __device__ __forceinline__ HiddenQuantizer(uint32_t amax, const HiddenOutput& output, float static_scale) {
    constexpr float kStep = 1 / (kFormat == Type::kFp8 ? kFp8Max : kInt8Max);
    scale = output.static_scale != nullptr ? static_scale : at_least(__uint_as_float(amax) * kStep, kDefaultMinScale);
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(scale));
  }

  // The first is the lowest byte.
  __device__ __forceinline__ uint32_t codes(float a, float b, float c, float d) const {
    const float2 low{a * reciprocal, b * reciprocal};
    const float2 high{c * reciprocal, d * reciprocal};
    return kFormat == Type::kFp8 ? to_fp8x4(low, high) : to_int8x4(low, high);
  }
};

__device__ __forceinline__ float static_scale_of(const HiddenOutput& output) {
  return output.static_scale != nullptr ? *output.static_scale : 0;
}

// A warp makes a tile's hidden codes for a few tokens. A lane holds two quads of each token's 256 results.
template <Type kFormat>
class HiddenWriter {
 public:
  // The rows of `codes` are padded to whole groups. If it is `real`, it reads global memory.
  __device__ __forceinline__ HiddenWriter(const HiddenOutput& output, const Matrix& codes, int channel,
                                          bool real = true)
      : output_(output), codes_(codes), channel_(channel), static_scale_(real ? static_scale_of(output) : 1) {}

  // Where this lane's quad lies among the tile's 256.
  __device__ __forceinline__ static int index_of(const HiddenOutput& output, int quad) {
    const int lane = static_cast<int>(threadIdx.x % 32);
    return output.activation.gating == Gating::kInterleaved ? 8 * lane + 4 * quad : kScaleBlock * quad + 4 * lane;
  }

  // Token i goes to the row first_row + i x step, if that is under `end_row`. Its scale is multiplied by `factor`.
  template <int kTokens>
  __device__ __forceinline__ void write(float (&results)[kTokens][2][4], int64_t first_row, int step, int64_t end_row,
                                        float factor = 1) const {
    const Activation& activation = output_.activation;
    if (activation.gating == Gating::kInterleaved) {
#pragma unroll
      for (auto& [a, b] : results) {
        const float sorted[2][4]{{a[0], a[2], b[0], b[2]}, {a[1], a[3], b[1], b[3]}};
        memcpy(a, sorted[0], sizeof a), memcpy(b, sorted[1], sizeof b);
      }
    }
    const bool gated = activation.gated();
    int group = channel_ / kScaleBlock * (gated ? 1 : 2);
#pragma unroll 1
    for (;; ++group) {
      const int col = group * kScaleBlock + 4 * static_cast<int>(threadIdx.x % 32);
      float values[kTokens][4];
      with_formula(activation, [&](const auto& formula) {
#pragma unroll
        for (int i = 0; i < 4 * kTokens; ++i) {
          values[i / 4][i % 4] = formula(results[i / 4][0][i % 4], gated ? results[i / 4][1][i % 4] : 1);
        }
      });
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        store(values[token], first_row + token * step, end_row, col, factor);
        memcpy(results[token][0], results[token][1], sizeof results[token][0]);
      }
      if (gated || group % 2 == 1 || (group + 1) * kScaleBlock >= codes_.cols) break;
    }
  }

 private:
  __device__ __forceinline__ void store(float (&values)[4], int64_t row, int64_t end_row, int col, float factor) const {
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (col + i >= codes_.cols) values[i] = 0;
      amax = max(amax, magnitude_bits(values[i]));
    }
    const HiddenQuantizer<kFormat> quantizer(__reduce_max_sync(~0U, amax), output_, static_scale_);
    const uint32_t codes = quantizer.codes(values[0], values[1], values[2], values[3]);
    if (row >= end_row) return;
    *reinterpret_cast<uint32_t*>(static_cast<uint8_t*>(codes_.data) + row * codes_.row_stride + col) = codes;
    if (threadIdx.x % 32 == 0 && output_.scales.block_scaled()) {
      output_.scales.at(row, col / kScaleBlock) = quantizer.scale * factor;
    }
  }

  const HiddenOutput& output_;
  const Matrix& codes_;
  int channel_;
  float static_scale_;
};

}  // namespace gemm8::impl::gpu
