// Conversions of two or four elements at a time. They give the values of numeric/formats.hpp.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/common/widen.hpp"
#include "numeric/formats.hpp"

namespace gemm8::impl::gpu {

template <Type kType>
using PairOf = std::conditional_t<kType == Type::kFloat32, float2,
                                  std::conditional_t<kType == Type::kFloat16, __half2, __nv_bfloat162>>;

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
__device__ __forceinline__ float2 widen(__half2 pair) { return __half22float2(pair); }
__device__ __forceinline__ float2 widen(__nv_bfloat162 pair) {
  const auto bits = bit_cast<uint32_t>(pair);
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000U)};
}

template <Type kType>
__device__ __forceinline__ PairOf<kType> narrow(float first, float second) {
  if constexpr (kType == Type::kFloat32) {
    return {first, second};
  } else if constexpr (kType == Type::kFloat16) {
    return __floats2half2_rn(first, second);
  } else {
    return __floats2bfloat162_rn(first, second);
  }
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
    return widen(bit_cast<__half2>(halves));
#else
    const float2 shrunk = widen(bit_cast<__half2>(shrunk_fp8_pair(__byte_perm(codes, 0, 0x1404))));
    return {shrunk.x * kFp8Shrink, shrunk.y * kFp8Shrink};
#endif
  }
}

}  // namespace gemm8::impl::gpu
