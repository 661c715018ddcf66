// The order of K in which Hopper's MXFP4 kernels take their activation.
//
// wgmma deals each 32 of K to four lanes, so every lane would need all four groups' tables for a k-block. But a sum may
// be taken in any order. With the activation's words `shuffled`, lane q takes all of group q, and needs one table.
// A shuffled row is padded to whole k-blocks with zeros.
#pragma once

#include "numeric/rules.hpp"

namespace gemm8::impl::gpu {

// Where the four codes from `col` on go. So the 16 bytes from 16 c on hold word c of each group.
__device__ __forceinline__ int shuffled(int col) {
  return (col & ~(kScaleBlock - 1)) + (col & 28) * 4 + (col & 96) / 8;
}

// `codes` are some words from `col` on, within one group.
template <class Words>
__device__ __forceinline__ void store_shuffled(void* row, int col, const Words& codes) {
  uint32_t words[sizeof codes / 4];
  memcpy(words, &codes, sizeof codes);
  auto* first = reinterpret_cast<uint32_t*>(static_cast<uint8_t*>(row) + shuffled(col));
#pragma unroll
  for (int i = 0; i < sizeof codes / 4; ++i) first[4 * i] = words[i];
}

}  // namespace gemm8::impl::gpu
