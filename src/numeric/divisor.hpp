// Division by a number that is fixed at launch, for the price of a multiplication.
#pragma once

#include "numeric/integer.hpp"

namespace gemm8::impl {

// A place in a matrix whose rows are cut into pieces.
struct Place {
  int row;
  int piece;
};

class Divisor {
 public:
  explicit Divisor(int64_t value = 1) : inverse_(UINT64_MAX / value), value_(static_cast<int>(value)) {}

  GEMM8_HOST_DEVICE int value() const { return value_; }

  // Exact while (index + 1) x value fits 64 bits and the quotient fits an int.
  GEMM8_HOST_DEVICE Place split(int64_t index) const {
#ifdef __CUDA_ARCH__
    const uint64_t row = __umul64hi(index + 1, inverse_);
#else
    const auto row = static_cast<uint64_t>(static_cast<__uint128_t>(index + 1) * inverse_ >> 64);
#endif
    return {static_cast<int>(row), static_cast<int>(index - row * value_)};
  }

 private:
  uint64_t inverse_;
  int value_;
};

}  // namespace gemm8::impl
