// Whether strided tensors share memory. Comparing their bounds is not enough: two windows of a buffer interleave.
#pragma once

#include <array>
#include <cstdint>

namespace gemm8::impl {

// The bytes of a tensor that has elements. The steps are not negative, and nothing here overflows.
struct Footprint {
  struct Side {
    int64_t step;  // in bytes
    int64_t last;  // the highest index
  };

  uintptr_t begin;
  uintptr_t end;
  int64_t element_bytes;
  std::array<Side, 3> sides;
};

bool overlaps_itself(const Footprint& footprint);

// Exact, but for interleaved tensors whose strides are so unrelated that a million steps do not decide. Those count as
// overlapping.
bool interleaved_overlap(const Footprint& left, const Footprint& right);

inline bool overlap(const Footprint& left, const Footprint& right) {
  return left.begin < right.end && right.begin < left.end && interleaved_overlap(left, right);
}

}  // namespace gemm8::impl
