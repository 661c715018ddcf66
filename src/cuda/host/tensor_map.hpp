// Describes matrices to the TMA unit.
#pragma once

#include <cuda.h>

#include "core/problems.hpp"

namespace gemm8::impl::gpu {

// A matrix, or so many of them at a distance. Zero matrices make a map of two sides, and packed MXFP4 one of four.
struct Stack {
  const Matrix& first;
  int64_t count;
  int64_t stride;
};

// Boxes of 128-byte rows are swizzled. Loads past an edge give zeros, and stores there are dropped. L2 fetches 128 or
// 256 bytes at a time.
CUtensorMap map_of(const Stack& stack, int box_rows, int box_cols, int fetch_bytes = 256);

}  // namespace gemm8::impl::gpu
