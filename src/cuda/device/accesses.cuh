// Lanes, and loads and stores of a stated width. Shared memory is named by 32-bit addresses.
#pragma once

#include "cuda/device/convert.cuh"

namespace gemm8::impl::gpu::accesses {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % 32); }

// For a rare path: what derives from this is not worked out ahead of the mainloop, where it would hold registers.
__device__ __forceinline__ int fresh_lane() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Tells the compiler that all lanes hold the same value, so that what derives from it stays in uniform registers.
// It also hides where the value came from, which the compiler would otherwise work out again in every loop.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  return __shfl_sync(~0U, value, 0);
}

__device__ __forceinline__ void copy_float(uint32_t to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// It takes no branch, which would slow a producer's loop.
__device__ __forceinline__ void copy_float_if(bool condition, uint32_t to, const float* from) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }" ::"r"(to),
               "l"(from), "r"(static_cast<int>(condition))
               : "memory");
}

__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Written in C++, these accesses come out four bytes wide where branches merge.
__device__ __forceinline__ uint4 load_shared(uint32_t address) {
  uint4 value;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(address)
               : "memory");
  return value;
}

// Four matrices of 8 rows x 16 bytes. Lanes 8i to 8i + 7 give the rows of matrix i.
__device__ __forceinline__ uint4 load_matrices(uint32_t row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(row)
               : "memory");
  return words;
}

__device__ __forceinline__ float load_float(uint32_t address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

template <class Bits>
__device__ __forceinline__ Bits load_element(uint32_t address) {
  if constexpr (sizeof(Bits) == 4) {
    return bit_cast<Bits>(load_float(address));
  } else {
    Bits bits;
    asm volatile("ld.shared.u16 %0, [%1];" : "=h"(bits) : "r"(address) : "memory");
    return bits;
  }
}

__device__ __forceinline__ float2 load_floats(uint32_t address) {
  float2 value;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(value.x), "=f"(value.y) : "r"(address) : "memory");
  return value;
}

__device__ __forceinline__ void store_shared(uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

__device__ __forceinline__ void store_shared(uint32_t address, float x, float y) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(x), "f"(y) : "memory");
}

__device__ __forceinline__ void store_shared(uint32_t address, float4 v) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
               : "memory");
}

__device__ __forceinline__ void store_global(void* to, float4 v) {
  asm volatile("st.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
}

__device__ __forceinline__ void store_global(void* to, uint32_t low, uint32_t high) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(low), "r"(high));
}

// Four neighbouring results, in any float type.
__device__ __forceinline__ void store_quad(void* to, Type type, float4 v) {
  if (type == Type::kBFloat16) {
    store_global(to, narrow<Type::kBFloat16>(v.x, v.y).bits, narrow<Type::kBFloat16>(v.z, v.w).bits);
  } else if (type == Type::kFloat16) {
    store_global(to, narrow<Type::kFloat16>(v.x, v.y).bits, narrow<Type::kFloat16>(v.z, v.w).bits);
  } else {
    store_global(to, v);
  }
}

}  // namespace gemm8::impl::gpu::accesses
