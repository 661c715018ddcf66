// Element-wise work on a run of one row. The quantizers and the lookup are written once, in terms of these.
#pragma once

#include "core/problems.hpp"

namespace gemm8::impl::cpu {

// Every instruction set's version gives the same bits. A run is `count` elements of `row`, from column `col` on.
struct Spans {
  void (*load)(const Matrix& from, int64_t row, int64_t col, int64_t count, float* values);
  void (*store)(const float* values, const Matrix& to, int64_t row, int64_t col, int64_t count);
  // Stores values / scale as codes.
  void (*encode)(const float* values, float scale, const Matrix& to, int64_t row, int64_t col, int64_t count);
  // The largest magnitude_bits.
  uint32_t (*largest)(const float* values, int64_t count);
};

extern const Spans kPortableSpans;

void quantize(const Quantization& problem, const Spans& spans);
void look_up(const Lookup& problem, const Spans& spans);

}  // namespace gemm8::impl::cpu
