// Integer helpers for host and device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define GEMM8_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define GEMM8_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace gemm8::impl {

template <class A, class B>
GEMM8_HOST_DEVICE constexpr auto ceil_div(A value, B step) {
  return (value + step - 1) / step;
}

template <class A, class B>
GEMM8_HOST_DEVICE constexpr auto round_up(A value, B step) {
  return ceil_div(value, step) * step;
}

GEMM8_HOST_DEVICE bool is_aligned(const void* pointer, std::uintptr_t bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

}  // namespace gemm8::impl
