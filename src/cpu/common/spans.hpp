// Element-wise work on a run of one row. The quantizers and the lookup are written once, in terms of these.
#pragma once

#include "core/problems.hpp"
#include "numeric/zero_point.hpp"

namespace gemm8::impl::cpu {

// Every instruction set's version gives the same bits. A run is `count` elements of `row`, from column `col` on.
struct Spans {
  void (*load)(const Matrix& from, int64_t row, int64_t col, int64_t count, float* values);
  void (*store)(const float* values, const Matrix& to, int64_t row, int64_t col, int64_t count);
  // Stores values / scale as codes.
  void (*encode)(const float* values, float scale, const Matrix& to, int64_t row, int64_t col, int64_t count);
  void (*scale)(float* values, float factor, int64_t count);
  // The largest magnitude_bits.
  uint32_t (*largest)(const float* values, int64_t count);
  ValueRange (*widen_range)(ValueRange range, const float* values, int64_t count);
  // The INT8 codes under a map, as floats that are yet to be saturated.
  void (*apply_map)(const float* values, AffineMap map, int64_t count, float* codes);
};

extern const Spans kPortableSpans;

inline constexpr int kCacheLine = 64;

// Arithmetic and reading overlap only if the next run is asked for in small parts, between those of the work.
inline constexpr int64_t kPrefetchedPart = 4 * int64_t{kScaleBlock};

GEMM8_HOST_DEVICE void prefetch_run(const Matrix& matrix, int64_t row, int64_t col, int64_t count) {
  if (matrix.col_stride != 1 || row < 0 || row >= matrix.rows) return;
  const int64_t bytes = bytes_of(matrix.type);
  const char* first = static_cast<const char*>(matrix.data) + matrix.offset(row, col) * bytes;
  for (int64_t byte = 0; byte < count * bytes; byte += kCacheLine) __builtin_prefetch(first + byte, 0, 2);
}

void quantize(const Quantization& problem, const Spans& spans);
void look_up(const Lookup& problem, const Spans& spans);

}  // namespace gemm8::impl::cpu
