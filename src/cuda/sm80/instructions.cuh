// The asynchronous copies and matrix instructions of the family. Shared addresses are 32-bit.
#pragma once

#include "cuda/common/widen.hpp"
#include "cuda/sm80/tiles.hpp"

namespace gemm8::impl::sm80 {

__device__ __forceinline__ void copy_async_if(bool wanted, uint32_t to, const void* from) {
  asm volatile(
      "{.reg .pred wanted;\n"
      "setp.ne.b32 wanted, %2, 0;\n"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16;}" ::"r"(to),
      "l"(from), "r"(static_cast<int>(wanted))
      : "memory");
}

// Copies the first `bytes` of 16, and fills the rest with zeros. It costs several instructions more.
__device__ __forceinline__ void copy_async_padded(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

__device__ __forceinline__ void copy_async(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(static_cast<uint32_t>(__cvta_generic_to_shared(to))),
               "l"(from)
               : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Address and size are multiples of 16. Earlier cards overlap no launches, and would gain nothing.
__device__ __forceinline__ void prefetch_span(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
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

// sums += 16 channels x 8 tokens, over 32 of K.
__device__ __forceinline__ void multiply(int32_t (&sums)[4], uint4 w, uint2 a) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w), "r"(a.x), "r"(a.y));
}

// Ampere has no FP8 instruction. Hopper's is emulated, so it takes Ampere's way, which can thus be tested there.
#if __CUDA_ARCH__ < 890 || __CUDA_ARCH__ == 900

inline constexpr float kFp8SumFactor = gpu::kFp8Shrink * gpu::kFp8Shrink;

// The order within K is free as long as both operands share it, so a word's odd codes go first. The compiler widens
// each word once, however many products use it.
__device__ __forceinline__ void multiply_widened(float (&sums)[4], uint32_t upper, uint32_t lower, uint32_t a) {
  using gpu::shrunk_fp8_pair;
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(shrunk_fp8_pair(upper)), "r"(shrunk_fp8_pair(lower)), "r"(shrunk_fp8_pair(upper << 8)),
        "r"(shrunk_fp8_pair(lower << 8)), "r"(shrunk_fp8_pair(a)), "r"(shrunk_fp8_pair(a << 8)));
}

__device__ __forceinline__ void multiply(float (&sums)[4], uint4 w, uint2 a) {
  multiply_widened(sums, w.x, w.y, a.x);
  multiply_widened(sums, w.z, w.w, a.y);
}

#else

inline constexpr float kFp8SumFactor = 1;

__device__ __forceinline__ void multiply(float (&sums)[4], uint4 w, uint2 a) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w), "r"(a.x), "r"(a.y));
}

#endif

__device__ __forceinline__ float value_of(int32_t sum) { return static_cast<float>(sum); }
__device__ __forceinline__ float value_of(float sum) { return sum * kFp8SumFactor; }

}  // namespace gemm8::impl::sm80
