// Moving codes in aligned pieces of 16 bytes. Shared addresses are 32-bit.
#pragma once

#include "core/problems.hpp"

namespace gemm8::impl::gpu {

__device__ __forceinline__ void copy_async_piece(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// Then moves `from` on. Were that done outside, the compiler would keep a pointer for each row, and spill.
__device__ __forceinline__ void copy_async_if(bool wanted, uint32_t to, const uint8_t*& from, int64_t advance) {
  asm volatile(
      "{.reg .pred wanted;\n"
      "setp.ne.b32 wanted, %2, 0;\n"
      "@wanted cp.async.cg.shared.global [%1], [%0], 16;\n"
      "add.s64 %0, %0, %3;}"
      : "+l"(from)
      : "r"(to), "r"(static_cast<int>(wanted)), "l"(advance)
      : "memory");
}

// Copies the first `bytes` of 16, and fills the rest with zeros. It costs several instructions more.
__device__ __forceinline__ void copy_async_padded(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The first `bytes` of a piece, then zeros. A padded cp.async still touches all 16, so the piece in which the matrix
// ends is read by the byte.
template <bool kUnrolled>
__device__ __forceinline__ void copy_tail(uint32_t to, const uint8_t* from, int bytes, const Matrix& matrix) {
  const int64_t last_row = max(matrix.offset(matrix.rows - 1, 0), int64_t{0});
  if (bytes == 0 || from + 16 <= static_cast<const uint8_t*>(matrix.data) + last_row + matrix.cols) {
    return copy_async_padded(to, from, bytes);
  }
  uint64_t low = 0;
  uint64_t high = 0;
#pragma unroll(kUnrolled ? 15 : 1)
  for (int i = 0; i < 15; ++i) {
    const uint64_t byte = i < bytes ? from[i] : 0;
    low |= i < 8 ? byte << i % 8 * 8 : 0;
    high |= i < 8 ? 0 : byte << i % 8 * 8;
  }
  asm volatile("st.shared.v2.b64 [%0], {%1, %2};" ::"r"(to), "l"(low), "l"(high) : "memory");
}

}  // namespace gemm8::impl::gpu
