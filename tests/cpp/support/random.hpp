// Random numbers that are the same with every standard library and thread count.
#pragma once

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <iterator>

namespace gemm8::test {

class Random {
 public:
  // A generator is cheap enough to make one for each element, from a seed and the element's place.
  explicit Random(uint64_t seed, uint64_t row = 0, uint64_t col = 0) : state_(mix(mix(mix(seed) + row) + col)) {}

  uint64_t bits() { return mix(state_ += 0x9E3779B97F4A7C15); }
  int64_t between(int64_t low, int64_t high) { return low + static_cast<int64_t>(bits() % (high - low + 1)); }
  bool one_in(int64_t count) { return between(1, count) == 1; }
  double uniform() { return static_cast<double>(bits() >> 11) * 0x1p-53; }
  // Bell-shaped, with a variance of one.
  double normal() { return 2 * (uniform() + uniform() + uniform()) - 3; }
  // From 1 to `high`, with every order of magnitude as likely.
  int64_t size_up_to(int64_t high) { return static_cast<int64_t>(std::pow(static_cast<double>(high + 1), uniform())); }

  template <class Range>
  auto pick(const Range& range) {
    return std::begin(range)[between(0, std::ssize(range) - 1)];
  }
  template <class Value>
  Value pick(std::initializer_list<Value> values) {
    return pick<std::initializer_list<Value>>(values);
  }

 private:
  // SplitMix64's finalizer.
  static uint64_t mix(uint64_t value) {
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
    value = (value ^ value >> 27) * 0x94D049BB133111EB;
    return value ^ value >> 31;
  }

  uint64_t state_;
};

}  // namespace gemm8::test
