// A warp's 16 rows of a k-block of MXFP4, as wgmma's operand in registers. K is in the order of shuffle.cuh.
#pragma once

#include "cuda/sm90/kernel/policies.hpp"
#include "cuda/sm90/kernel/ptx.cuh"
#include "cuda/sm90/kernel/wgmma.cuh"

namespace gemm8::impl::sm90 {

// This thread's rows of a strip's half are 4 (lane / 4) + 2 half, and the next. It takes the group lane % 4.
struct PackedRows {
  // Where this lane's words and levels lie, for a strip at `strip`.
  struct Source {
    uint32_t words;
    uint32_t levels;

    __device__ __forceinline__ explicit Source(uint32_t strip, int half = 0) {
      const uint32_t patch = strip + fresh_lane() % 4 * mxfp4::kPatchBytes;
      const int row = fresh_lane() / 4 * 4 + 2 * half;
      words = patch + mxfp4::words_offset(row);
      levels = patch + mxfp4::level_offset(row);
    }
  };

  // From `offset` bytes and `halves` later.
  __device__ __forceinline__ void load(const Source& source, uint32_t offset, int halves = 0) {
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(levels) : "r"(source.levels + offset + halves) : "memory");
#pragma unroll
    for (int i = 0; i < 2; ++i) words[i] = load_shared(source.words + offset + mxfp4::words_offset(2 * halves + i));
  }

  uint4 words[2];
  uint32_t levels;
};

class WidenedRows {
 public:
  // No wgmma may still be reading the last rows.
  __device__ __forceinline__ void widen(const PackedRows& packed) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t word = bit_cast<std::array<uint32_t, 4>>(packed.words[i])[step];
        const auto quads = mxfp4::widen(word, i == 0 ? packed.levels & 15 : packed.levels >> 4);
        codes_[step][i] = quads[0];
        codes_[step][2 + i] = quads[1];
      }
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) fence_operands(codes_[step]);
  }

  // Starts the k-block's product by the columns that `cols` describes, as one group.
  template <int kCount>
  __device__ __forceinline__ void multiply(float (&sums)[kCount], uint64_t cols) const {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < 4; ++step) wgmma(sums, codes_[step], cols + 2 * step, step > 0);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

 private:
  uint32_t codes_[4][4];
};

}  // namespace gemm8::impl::sm90
