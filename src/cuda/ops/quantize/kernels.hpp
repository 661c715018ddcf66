// The quantizers' kernels.
#pragma once

#include "core/kernel.hpp"

namespace gemm8::impl::gpu {

// A thread holds a fragment of a row, as fragment.cuh says.
inline constexpr int kFragmentLength = 16;
inline constexpr int kGroupLanes = kScaleBlock / kFragmentLength;

// The largest magnitudes of parts of x, as bits. One kernel leaves them in the workspace, and the next ends the search.
struct Maxima {
  static constexpr int kMost = 128;

  uint32_t* bits = nullptr;
  int count = 0;
};

// Whether every operand has aligned rows of whole 16-byte vectors. Without a producer, quantize_rows and quantize_cells
// need only contiguous rows; the strided kernels need nothing; the rest need this.
bool is_dense(const Quantization& problem);

GEMM8_HOST_DEVICE bool needs_whole_rows(const Quantization& problem) {
  return problem.prologue == Prologue::kRmsNorm || (problem.dynamic && problem.scales.granularity == Granularity::kRow);
}

// The row stays in registers, so its length is limited. Zero points need a dense problem with no producer.
int64_t longest_held_row(const Quantization& problem);
void quantize_rows(const Quantization& problem, const Context& context);

// Static scales, dynamic ones by group, or the tensor's from `maxima`.
void quantize_cells(const Quantization& problem, const Maxima& maxima, const Context& context);

// Dynamic block scales.
void quantize_blocks(const Quantization& problem, const Context& context);

Maxima find_maxima(const Matrix& x, const Context& context);

Maxima find_strided_maxima(const Matrix& x, const Context& context);
void quantize_strided(const Quantization& problem, const Maxima& maxima, const Context& context);

// Whether the time is a launch's latency rather than a stream of bytes, as it is before a GEMM of few tokens.
inline bool is_small(const Matrix& x) { return x.rows * x.cols <= 512 * 8192; }

}  // namespace gemm8::impl::gpu
