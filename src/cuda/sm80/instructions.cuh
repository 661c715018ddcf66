// The asynchronous copies and matrix instructions of the family. Shared addresses are 32-bit.
#pragma once

#include "cuda/device/accesses.cuh"
#include "cuda/device/pieces.cuh"
#include "cuda/device/widen.hpp"
#include "cuda/sm80/tiles.hpp"

namespace gemm8::impl::sm80 {

using gpu::commit_copies;
using gpu::copy_async_if;
using gpu::wait_for_copies;
using gpu::accesses::load_matrices;

__device__ __forceinline__ void copy_async(float* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(static_cast<uint32_t>(__cvta_generic_to_shared(to))),
               "l"(from)
               : "memory");
}

// Address and size are multiples of 16. Earlier cards overlap no launches, and would gain nothing.
__device__ __forceinline__ void prefetch_span(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

// Four bytes from `shift` % 32 bits past an aligned word on.
__device__ __forceinline__ uint32_t load_shifted(uint32_t word, uint32_t shift) {
  uint32_t low;
  uint32_t high;
  asm volatile("ld.shared.b32 %0, [%2];\nld.shared.b32 %1, [%2 + 4];" : "=&r"(low), "=r"(high) : "r"(word) : "memory");
  return __funnelshift_r(low, high, shift);
}

// sums += 16 channels x 8 tokens, over 32 of K.
__device__ __forceinline__ void multiply(int32_t (&sums)[4], uint4 w, uint2 a) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w), "r"(a.x), "r"(a.y));
}

// Ampere has no FP8 instruction. Hopper's is emulated, so there most tiles take Ampere's way, which is thus tested.
#if __CUDA_ARCH__ < 890
constexpr bool widens_by_hand(const Tile& /*tile*/) { return true; }
#elif __CUDA_ARCH__ == 900
constexpr bool widens_by_hand(const Tile& tile) { return !tile.unaligned; }
#else
constexpr bool widens_by_hand(const Tile& /*tile*/) { return false; }
#endif

// Sums of codes that were widened by hand, and so are short by kFp8Shrink squared.
struct ShrunkSum {
  float value;
};

// The order within K is free as long as both operands share it, so a word's odd codes go first. The compiler widens
// each word once, however many GEMMs use it.
__device__ __forceinline__ void multiply_widened(ShrunkSum (&sums)[4], uint32_t upper, uint32_t lower, uint32_t a) {
  using gpu::shrunk_fp8_pair;
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0].value), "+f"(sums[1].value), "+f"(sums[2].value), "+f"(sums[3].value)
      : "r"(shrunk_fp8_pair(upper)), "r"(shrunk_fp8_pair(lower)), "r"(shrunk_fp8_pair(upper << 8)),
        "r"(shrunk_fp8_pair(lower << 8)), "r"(shrunk_fp8_pair(a)), "r"(shrunk_fp8_pair(a << 8)));
}

__device__ __forceinline__ void multiply(ShrunkSum (&sums)[4], uint4 w, uint2 a) {
  multiply_widened(sums, w.x, w.y, a.x);
  multiply_widened(sums, w.z, w.w, a.y);
}

__device__ __forceinline__ void multiply(float (&sums)[4], uint4 w, uint2 a) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w), "r"(a.x), "r"(a.y));
}

__device__ __forceinline__ float value_of(int32_t sum) { return static_cast<float>(sum); }
__device__ __forceinline__ float value_of(float sum) { return sum; }
__device__ __forceinline__ float value_of(ShrunkSum sum) { return sum.value * (gpu::kFp8Shrink * gpu::kFp8Shrink); }

}  // namespace gemm8::impl::sm80
