// The gated epilogue of an expert layer's first GEMM: the activation, and the codes of the hidden values.
#pragma once

#include "core/experts.hpp"
#include "cuda/device/convert.cuh"

namespace gemm8::impl::gpu {

// Both activations are x / (1 + 2^(x (linear + cubic x^2))). The approximate instructions err by about 2^-22.
class Gate {
 public:
  __device__ __forceinline__ explicit Gate(Activation activation) {
    constexpr float kLog2E = 1.44269504F;
    constexpr float kTanhFactor = 1.59576912F;  // 2 sqrt(2 / pi)
    linear_ = activation == Activation::kSilu ? -kLog2E : -kLog2E * kTanhFactor;
    cubic_ = activation == Activation::kSilu ? 0 : 0.044715F * linear_;
  }

  __device__ __forceinline__ float operator()(float gate, float up) const {
    float sigmoid = gate * fmaf(cubic_ * gate, gate, linear_);
    asm("ex2.approx.ftz.f32 %0, %0;\n"
        "add.f32 %0, %0, 1.0;\n"
        "rcp.approx.ftz.f32 %0, %0;"
        : "+f"(sigmoid));
    return gate * sigmoid * up;
  }

 private:
  float linear_;
  float cubic_;
};

// Quantizes a group of hidden values, given their largest magnitude as magnitude_bits. It multiplies by the scale's
// reciprocal, so a value within 2^-22 of a tie may round the other way than in `quantize`.
template <Type kFormat>
struct HiddenQuantizer {
  float scale;
  float reciprocal;

  __device__ __forceinline__ explicit HiddenQuantizer(uint32_t amax) {
    constexpr float kStep = 1 / (kFormat == Type::kFp8 ? kFp8Max : kInt8Max);
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(scale) : "f"(__uint_as_float(amax) * kStep), "f"(kDefaultMinScale));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(scale));
  }

  // The first is the lowest byte.
  __device__ __forceinline__ uint32_t codes(float a, float b, float c, float d) const {
    const float2 low{a * reciprocal, b * reciprocal};
    const float2 high{c * reciprocal, d * reciprocal};
    return kFormat == Type::kFp8 ? to_fp8x4(low, high) : to_int8x4(low, high);
  }
};

// A warp writes a row's group of codes, and gets its scale. Each lane has the gate's and the up projection's results
// for four channels, from `channel` on. The rows of codes are padded to whole groups.
template <Type kFormat>
__device__ __forceinline__ float write_hidden(const float (&results)[2][4], const Gate& gate, const Matrix& out,
                                              int64_t row, int channel) {
  float values[4];
  uint32_t amax = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[i] = channel + i < out.cols ? gate(results[0][i], results[1][i]) : 0;
    amax = max(amax, magnitude_bits(values[i]));
  }
  const HiddenQuantizer<kFormat> quantizer(__reduce_max_sync(~0U, amax));
  *reinterpret_cast<uint32_t*>(static_cast<uint8_t*>(out.data) + row * out.row_stride + channel) =
      quantizer.codes(values[0], values[1], values[2], values[3]);
  return quantizer.scale;
}

}  // namespace gemm8::impl::gpu
