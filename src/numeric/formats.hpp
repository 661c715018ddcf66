// The element types, and their conversions from and to fp32. Narrowing rounds to nearest even.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "numeric/integer.hpp"

namespace gemm8::impl {

// The values are the C ABI's, to which packed MXFP4 weights are kUint8.
enum class Type : int32_t { kAbsent, kFloat32, kFloat16, kBFloat16, kFp8, kInt8, kInt32, kInt64, kUint8, kMxfp4 };

GEMM8_HOST_DEVICE constexpr int bytes_of(Type type) {
  if (type == Type::kFp8 || type == Type::kInt8 || type >= Type::kUint8) return 1;
  if (type == Type::kFloat16 || type == Type::kBFloat16) return 2;
  return type == Type::kInt64 ? 8 : 4;
}

GEMM8_HOST_DEVICE constexpr bool is_code(Type type) { return type == Type::kFp8 || type == Type::kInt8; }

// The codes that a weight is multiplied by.
GEMM8_HOST_DEVICE constexpr Type codes_for(Type weight) { return weight == Type::kMxfp4 ? Type::kFp8 : weight; }

GEMM8_HOST_DEVICE constexpr bool is_float(Type type) {
  return type == Type::kFloat32 || type == Type::kFloat16 || type == Type::kBFloat16;
}

template <class To, class From>
GEMM8_HOST_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// The code of a float's magnitude in a format with `kFraction` fraction bits and an exponent bias of `kBias`.
// The caller has dealt with NaN and with overflow.
template <int kFraction, int kBias>
GEMM8_HOST_DEVICE uint32_t narrow_magnitude(uint32_t magnitude) {
  constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  constexpr int kDropped = 23 - kFraction;
  if (magnitude < kRebias + (1U << 23)) {
    // The sum's last place is the format's smallest subnormal, so the addition does the rounding.
    constexpr uint32_t kPivot = kRebias + (uint32_t{kDropped + 1} << 23);
    return bit_cast<uint32_t>(bit_cast<float>(magnitude) + bit_cast<float>(kPivot)) - kPivot;
  }
  return (magnitude - kRebias + (1U << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1)) >> kDropped;
}

// The inverse, for finite codes.
template <int kFraction, int kBias>
GEMM8_HOST_DEVICE float widen_magnitude(uint32_t code) {
  constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  if (code < (1U << kFraction)) return static_cast<float>(code) / static_cast<float>(1U << (kBias - 1 + kFraction));
  return bit_cast<float>((code << (23 - kFraction)) + kRebias);
}

GEMM8_HOST_DEVICE float from_bfloat16(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

GEMM8_HOST_DEVICE uint16_t to_bfloat16(float value) {
#ifdef __CUDA_ARCH__
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  if (std::isnan(value)) return 0x7FFF;
  const auto bits = bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
#endif
}

GEMM8_HOST_DEVICE float from_float16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  const uint32_t code = bits & 0x7FFFU;
  const float magnitude = code < 0x7C00 ? widen_magnitude<10, 15>(code) : code == 0x7C00 ? INFINITY : NAN;
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
#endif
}

GEMM8_HOST_DEVICE uint16_t to_float16(float value) {
#ifdef __CUDA_ARCH__
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  if (std::isnan(value)) return 0x7FFF;
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t code = std::fabs(value) >= 65520.0F ? 0x7C00 : narrow_magnitude<10, 15>(bits & 0x7FFFFFFF);
  return static_cast<uint16_t>(((bits >> 16) & 0x8000) | code);
#endif
}

inline constexpr float kFp8Max = 448;
inline constexpr float kInt8Max = 127;

GEMM8_HOST_DEVICE float from_fp8(uint8_t bits) {
  const uint32_t code = bits & 0x7FU;
  const float magnitude = code == 0x7F ? NAN : widen_magnitude<3, 7>(code);
  return (bits & 0x80) != 0 ? -magnitude : magnitude;
}

// Saturates at +-448, infinities too. Every NaN becomes 0x7F, as in the GPU's own conversion.
GEMM8_HOST_DEVICE uint8_t to_fp8(float value) {
  if (std::isnan(value)) return 0x7F;
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t code = fabsf(value) >= kFp8Max ? 0x7E : narrow_magnitude<3, 7>(bits & 0x7FFFFFFF);
  return static_cast<uint8_t>(((bits >> 24) & 0x80) | code);
}

// Saturates at -128 and 127. NaN becomes 0.
GEMM8_HOST_DEVICE int8_t to_int8(float value) {
  if (std::isnan(value)) return 0;
  return static_cast<int8_t>(rintf(value < -128.0F ? -128.0F : value > kInt8Max ? kInt8Max : value));
}

// Element `index` of an array of floats or codes.
GEMM8_HOST_DEVICE float load_as_float(const void* data, Type type, int64_t index) {
  switch (type) {
    case Type::kFloat16: return from_float16(static_cast<const uint16_t*>(data)[index]);
    case Type::kBFloat16: return from_bfloat16(static_cast<const uint16_t*>(data)[index]);
    case Type::kFp8: return from_fp8(static_cast<const uint8_t*>(data)[index]);
    case Type::kInt8: return static_cast<const int8_t*>(data)[index];
    default: return static_cast<const float*>(data)[index];
  }
}

GEMM8_HOST_DEVICE void store_from_float(void* data, Type type, int64_t index, float value) {
  switch (type) {
    case Type::kFloat16: static_cast<uint16_t*>(data)[index] = to_float16(value); break;
    case Type::kBFloat16: static_cast<uint16_t*>(data)[index] = to_bfloat16(value); break;
    case Type::kFp8: static_cast<uint8_t*>(data)[index] = to_fp8(value); break;
    case Type::kInt8: static_cast<int8_t*>(data)[index] = to_int8(value); break;
    default: static_cast<float*>(data)[index] = value;
  }
}

}  // namespace gemm8::impl
