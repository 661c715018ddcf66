#include "cpu/common/spans.hpp"

#include <algorithm>

namespace gemm8::impl::cpu {
namespace {

// Each copies its matrix, so that the compiler knows that no store changes it.

void load(const Matrix& from, int64_t row, int64_t col, int64_t count, float* values) {
  const Matrix matrix = from;
  for (int64_t i = 0; i < count; ++i) values[i] = matrix.at(row, col + i);
}

void store(const float* values, const Matrix& to, int64_t row, int64_t col, int64_t count) {
  const Matrix matrix = to;
  for (int64_t i = 0; i < count; ++i) matrix.set(row, col + i, values[i]);
}

void encode(const float* values, float scale, const Matrix& to, int64_t row, int64_t col, int64_t count) {
  const Matrix matrix = to;
  for (int64_t i = 0; i < count; ++i) matrix.set(row, col + i, values[i] / scale);
}

void scale(float* values, float factor, int64_t count) {
  for (int64_t i = 0; i < count; ++i) values[i] *= factor;
}

uint32_t largest(const float* values, int64_t count) {
  uint32_t bits = 0;
  for (int64_t i = 0; i < count; ++i) bits = std::max(bits, magnitude_bits(values[i]));
  return bits;
}

ValueRange widen_range(ValueRange range, const float* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) range.add(values[i]);
  return range;
}

void apply_map(const float* values, AffineMap map, int64_t count, float* codes) {
  for (int64_t i = 0; i < count; ++i) codes[i] = with_zero_point(values[i] / map.scale, map.zero_point);
}

}  // namespace

constinit const Spans kPortableSpans{load, store, encode, scale, largest, widen_range, apply_map};

}  // namespace gemm8::impl::cpu
