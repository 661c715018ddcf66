// x / scale for many x, in a few multiply-adds each, giving the same code as a correctly rounded division.
#pragma once

#include "numeric/zero_point.hpp"

namespace gemm8::impl::gpu {

// The product by the rounded reciprocal is corrected once, by its exact remainder. That goes wrong only by overflow or
// underflow, so both sides are first multiplied by a power of two that brings the scale near one.
class Quotient {
 public:
  GEMM8_HOST_DEVICE explicit Quotient(float scale) {
    constexpr uint32_t kOne = 1U << 23;
    const auto bits = bit_cast<uint32_t>(scale);
    const uint32_t sign = bits & 0x80000000U;
    const uint32_t exponent = bits & 255 * kOne;
    const uint32_t magnitude = bits ^ sign;
    if (magnitude - 1 < 255 * kOne - 1) {
      factor_ = bit_cast<float>(sign | (exponent < 254 * kOne ? 254 * kOne - exponent : kOne));
      divisor_ = scale * factor_;
    } else {  // zero, infinity or NaN: the factor alone gives the answer
      factor_ = bit_cast<float>(magnitude > 255 * kOne ? bits : bits ^ 255 * kOne);
      divisor_ = 1;
    }
    reciprocal_ = 1 / divisor_;
  }

  // A quotient beyond 2^32 comes out as some other that is, which saturates alike under any zero point.
  GEMM8_HOST_DEVICE float of(float x) const {
    const float dividend = bounded(x * factor_);
    const float estimate = dividend * reciprocal_;
    // With the remainder's sign this way round, -0 stays -0.
    return fmaf(fmaf(estimate, divisor_, -dividend), -reciprocal_, estimate);
  }

 private:
  // Keeps a NaN.
  static GEMM8_HOST_DEVICE float bounded(float value) {
    constexpr float kBound = 0x1p34F;
#if __CUDA_ARCH__ >= 860
    asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(kBound));
    return value;
#else
    return value > kBound ? kBound : value < -kBound ? -kBound : value;
#endif
  }

  float factor_;
  float divisor_;  // in [2^-22, 4)
  float reciprocal_;
};

// The same for a code with a zero point.
class ShiftedQuotient {
 public:
  GEMM8_HOST_DEVICE explicit ShiftedQuotient(AffineMap map) : quotient_(map.scale), zero_point_(map.zero_point) {}

  GEMM8_HOST_DEVICE float of(float x) const { return with_zero_point(quotient_.of(x), zero_point_); }

 private:
  Quotient quotient_;
  int32_t zero_point_;
};

}  // namespace gemm8::impl::gpu
