// Conversions and arithmetic on two or four elements at a time. They give the values of numeric/formats.hpp.
#pragma once

#include <bit>
#include <tuple>
#include <type_traits>

#include "cuda/device/widen.hpp"
#include "numeric/formats.hpp"

namespace gemm8::impl::gpu {

// What one access of so many bytes moves.
template <int kBytes>
struct Access {
  using Type =
      std::tuple_element_t<std::countr_zero(unsigned{kBytes}), std::tuple<uint8_t, uint16_t, uint32_t, uint2, uint4>>;
};
template <int kBytes>
using Bytes = typename Access<kBytes>::Type;

// Two fp16 or bf16 numbers, the first in the low half. Unlike CUDA's own types, it may be copied as bytes.
template <Type kType>
struct Halves {
  uint32_t bits;
};

template <Type kType>
using PairOf = std::conditional_t<kType == Type::kFloat32, float2, Halves<kType>>;

// Calls `work` with a float type as a compile-time constant.
template <class Work>
__host__ auto with_float_type(Type type, const Work& work) {
  if (type == Type::kBFloat16) return work(std::integral_constant<Type, Type::kBFloat16>{});
  if (type == Type::kFloat16) return work(std::integral_constant<Type, Type::kFloat16>{});
  return work(std::integral_constant<Type, Type::kFloat32>{});
}

// An element of any float type, in two steps, so that several loads can be under way before the first is used.
__device__ __forceinline__ uint32_t load_float_bits(const void* data, Type type, int64_t index) {
  return type == Type::kFloat32 ? static_cast<const uint32_t*>(data)[index] : static_cast<const uint16_t*>(data)[index];
}

__device__ __forceinline__ float from_float_bits(uint32_t bits, Type type) {
  return type == Type::kFloat16 ? from_float16(bits) : __uint_as_float(type == Type::kFloat32 ? bits : bits << 16);
}

__device__ __forceinline__ float2 widen(float2 pair) { return pair; }
__device__ __forceinline__ float2 widen(Halves<Type::kFloat16> pair) {
  float2 values;
  asm("{.reg .b16 low, high;\n"
      "mov.b32 {low, high}, %2;\n"
      "cvt.f32.f16 %0, low;\n"
      "cvt.f32.f16 %1, high;}"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair.bits));
  return values;
}
__device__ __forceinline__ float2 widen(Halves<Type::kBFloat16> pair) {
  return {__uint_as_float(pair.bits << 16), __uint_as_float(pair.bits & 0xFFFF0000U)};
}

template <Type kType>
__device__ __forceinline__ PairOf<kType> narrow(float first, float second) {
  PairOf<kType> pair;
  if constexpr (kType == Type::kFloat32) {
    pair = {first, second};
  } else if constexpr (kType == Type::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair.bits) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair.bits) : "f"(first), "f"(second));
  }
  return pair;
}

// Ampere has no packed bf16 addition or multiplication, but this stands for both.
template <Type kType>
__device__ __forceinline__ Halves<kType> multiply_add(Halves<kType> x, uint32_t factors, uint32_t addends) {
  if constexpr (kType == Type::kFloat16) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x.bits) : "r"(factors), "r"(addends));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x.bits) : "r"(factors), "r"(addends));
  }
  return x;
}

// Each result is rounded to the pair's type, and is never fused with the next operation.
__device__ __forceinline__ float2 plus(float2 x, float2 y) { return {__fadd_rn(x.x, y.x), __fadd_rn(x.y, y.y)}; }
__device__ __forceinline__ float2 times(float2 x, float2 y) { return {__fmul_rn(x.x, y.x), __fmul_rn(x.y, y.y)}; }
template <Type kType>
__device__ __forceinline__ Halves<kType> plus(Halves<kType> x, Halves<kType> y) {
  constexpr uint32_t kOnes = kType == Type::kFloat16 ? 0x3C003C00 : 0x3F803F80;
  return multiply_add(x, kOnes, y.bits);
}
template <Type kType>
__device__ __forceinline__ Halves<kType> times(Halves<kType> x, Halves<kType> y) {
  constexpr uint32_t kNegativeZeros = 0x80008000;
  return multiply_add(x, y.bits, kNegativeZeros);
}

// max(most, |x|), or NaN if either is.
__device__ __forceinline__ float2 larger_magnitudes(float2 most, float2 x) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(most.x) : "f"(fabsf(x.x)));
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(most.y) : "f"(fabsf(x.y)));
  return most;
}
template <Type kType>
__device__ __forceinline__ Halves<kType> larger_magnitudes(Halves<kType> most, Halves<kType> x) {
  if constexpr (kType == Type::kFloat16) {
    asm("{.reg .b32 size; abs.f16x2 size, %1; max.NaN.f16x2 %0, %0, size;}" : "+r"(most.bits) : "r"(x.bits));
  } else {
    asm("{.reg .b32 size; abs.bf16x2 size, %1; max.NaN.bf16x2 %0, %0, size;}" : "+r"(most.bits) : "r"(x.bits));
  }
  return most;
}

// The first element is the lowest byte.
__device__ __forceinline__ uint32_t to_fp8x4(float2 low, float2 high) {
#if __CUDA_ARCH__ >= 890
  uint32_t codes;
  asm("{.reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};}"
      : "=r"(codes)
      : "f"(low.x), "f"(low.y), "f"(high.x), "f"(high.y));
  return codes;
#else
  return to_fp8(low.x) | to_fp8(low.y) << 8 | to_fp8(high.x) << 16 | uint32_t{to_fp8(high.y)} << 24;
#endif
}

__device__ __forceinline__ uint32_t to_int8x4(float2 low, float2 high) {
  uint32_t codes;
  asm("{.reg .b32 high;\n"
      "cvt.pack.sat.s8.s32.b32 high, %4, %3, 0;\n"
      "cvt.pack.sat.s8.s32.b32 %0, %2, %1, high;}"
      : "=r"(codes)
      : "r"(__float2int_rn(low.x)), "r"(__float2int_rn(low.y)), "r"(__float2int_rn(high.x)),
        "r"(__float2int_rn(high.y)));
  return codes;
}

// Codes 2 x `half` and 2 x `half` + 1 of a word.
template <Type kType>
__device__ __forceinline__ float2 from_codes(uint32_t word, int half) {
  const auto codes = static_cast<uint16_t>(word >> 16 * half);
  if constexpr (kType == Type::kInt8) {
    return {static_cast<float>(static_cast<int8_t>(codes)), static_cast<float>(static_cast<int8_t>(codes >> 8))};
  } else {
#if __CUDA_ARCH__ >= 890
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
    return widen(Halves<Type::kFloat16>{halves});
#else
    const float2 shrunk = widen(Halves<Type::kFloat16>{shrunk_fp8_pair(__byte_perm(codes, 0, 0x1404))});
    return {shrunk.x * kFp8Shrink, shrunk.y * kFp8Shrink};
#endif
  }
}

}  // namespace gemm8::impl::gpu
