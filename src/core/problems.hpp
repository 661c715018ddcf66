// The operators' problems, as the API hands them to a back end: validated, and with at least one element to write.
// They are plain values, so a CUDA kernel may take one as its parameter.
#pragma once

#include "numeric/activation.hpp"
#include "numeric/mxfp4.hpp"
#include "numeric/rules.hpp"

namespace gemm8::impl {

// The API refuses a longer side, so that tile coordinates fit an int. Offsets still need 64 bits.
inline constexpr int64_t kMaxSide = (int64_t{1} << 31) - 1024;
inline constexpr int64_t kMaxInt8Depth = 131071;  // the longest sum of (-128)^2 that an int32 holds

// Strides count elements, and may be zero or negative. An absent one has null `data` and the type kAbsent.
struct Vector {
  void* data = nullptr;
  Type type = Type::kAbsent;
  int64_t stride = 0;

  GEMM8_HOST_DEVICE float at(int64_t index) const { return load_as_float(data, type, index * stride); }
  GEMM8_HOST_DEVICE int32_t& int32_at(int64_t index) const { return static_cast<int32_t*>(data)[index * stride]; }
};

// A side of one element has no stride to speak of. The API sets col_stride to 1 for one column, and row_stride to the
// columns rounded up to 16 for one row, so that neither makes a matrix look unaligned.
//
// A kMxfp4 matrix has its weights' sides. It is aligned, and its row_stride counts bytes from strip to strip.
struct Matrix {
  void* data = nullptr;
  Type type = Type::kAbsent;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 0;

  GEMM8_HOST_DEVICE int64_t offset(int64_t row, int64_t col) const { return row * row_stride + col * col_stride; }
  GEMM8_HOST_DEVICE float at(int64_t row, int64_t col) const { return load_as_float(data, type, offset(row, col)); }
  GEMM8_HOST_DEVICE void set(int64_t row, int64_t col, float value) const {
    store_from_float(data, type, offset(row, col), value);
  }

  // A matrix of the bytes of packed MXFP4, with a row for each strip. Any other is stored as it is.
  GEMM8_HOST_DEVICE Matrix stored() const {
    if (type != Type::kMxfp4) return *this;
    return {
        data, Type::kUint8, ceil_div(rows, mxfp4::kStripRows), cols / mxfp4::kGroup * mxfp4::kPatchBytes, row_stride,
        1};
  }

  // Whether rows are contiguous, ascend without overlap, and each starts on a multiple of `bytes`.
  GEMM8_HOST_DEVICE bool has_aligned_rows(int bytes = 16) const {
    return col_stride == 1 && row_stride >= cols && is_aligned(data, bytes) && row_stride * bytes_of(type) % bytes == 0;
  }
};

enum class Granularity : int32_t { kTensor, kRow, kGroup, kBlock };

// A stride is zero along a side that one cell spans, so `at` serves every granularity.
struct Scales {
  float* data = nullptr;
  Granularity granularity = Granularity::kTensor;
  int64_t row_stride = 0;
  int64_t group_stride = 0;

  GEMM8_HOST_DEVICE bool block_scaled() const { return granularity >= Granularity::kGroup; }
  GEMM8_HOST_DEVICE int row_shift() const { return granularity == Granularity::kBlock ? 7 : 0; }

  // The scale of a matrix row, over the columns from kScaleBlock * group on.
  GEMM8_HOST_DEVICE float& at(int64_t row, int64_t group = 0) const {
    return data[(row >> row_shift()) * row_stride + group * group_stride];
  }
};

// The launch before a GEMM, where the call knows it. The GEMM is then taken to be part of a decoder layer's chain of
// launches. Only its speed may depend on this.
enum class Follows : int32_t { kAnything, kQuantizer, kNorm, kActivation };

// K may be zero.
struct GemmProblem {
  Matrix a;
  Matrix w;
  Matrix out;
  Scales scale_a;
  Scales scale_w;
  Vector bias;
  // Asymmetric activations, for INT8 with tensor or row scales. Both are int32, and both are present or neither.
  // Before the scales, sum -= zero_points[token] * weight_sums[channel], in int32 arithmetic that wraps.
  Vector zero_points;       // one for each token; the stride is zero where one serves all
  Vector weight_sums;       // each channel's sum of codes
  bool fast_accum = false;  // set only for FP8 with tensor or row scales, and never beside batch_invariant
  bool constant_weight = false;
  bool batch_invariant = false;  // set only where sums are inexact: FP8, or group or block scales
  Follows follows = Follows::kAnything;

  GEMM8_HOST_DEVICE int64_t m() const { return a.rows; }
  GEMM8_HOST_DEVICE int64_t n() const { return w.rows; }
  GEMM8_HOST_DEVICE int64_t k() const { return w.cols; }
  GEMM8_HOST_DEVICE bool block_scaled() const {
    return scale_a.block_scaled() || scale_w.block_scaled() || w.type == Type::kMxfp4;
  }
  GEMM8_HOST_DEVICE bool has_zero_points() const { return zero_points.type != Type::kAbsent; }
  GEMM8_HOST_DEVICE float bias_at(int64_t channel) const { return bias.data != nullptr ? bias.at(channel) : 0.0F; }
};

// h = x + residual, and then h / sqrt(mean(h^2) + epsilon) x weight. Each of the three steps is rounded to x's type,
// which all operands have. With an offset, the last two are one step in fp32, whose factor is offset + weight.
struct Norm {
  Vector weight;
  Matrix residual;  // optional
  Matrix sum;       // with a residual: where h goes. It is the residual itself, or overlaps nothing.
  float epsilon = 0;
  float offset = 0;
  bool in_place = false;  // whether the sum is the residual, which selection cannot tell from their pointers

  GEMM8_HOST_DEVICE bool is_present() const { return weight.type != Type::kAbsent; }
  GEMM8_HOST_DEVICE bool adds() const { return residual.type != Type::kAbsent; }
};

// What a quantizer computes from x first.
enum class Prologue : int32_t { kNone, kRmsNorm, kGate };

// x may be empty while there are dynamic scales to write: their amax is zero.
struct Quantization {
  Matrix x;
  Matrix codes;
  Scales scales;
  // Optional: int32, one for each scale, and read or written as the scales are. Only for INT8 codes, with row scales
  // or a static tensor scale, under which the stride is zero.
  Vector zero_points;
  bool dynamic = true;
  float amax_limit = INFINITY;
  const float* amax_limit_pointer = nullptr;  // on the device; if set, it stands for amax_limit
  float min_scale = kDefaultMinScale;

  Prologue prologue = Prologue::kNone;  // with one, dynamic scales are by row or by group
  Norm norm;
  Matrix normalized;      // optional, under kRmsNorm: the values before they are quantized
  Activation activation;  // under kGate, a plain one: function(x) is rounded to x's type, and so is its product by `up`
  Matrix up;

  GEMM8_HOST_DEVICE bool has_zero_points() const { return zero_points.type != Type::kAbsent; }
  GEMM8_HOST_DEVICE float limit() const { return amax_limit_pointer != nullptr ? *amax_limit_pointer : amax_limit; }
  GEMM8_HOST_DEVICE float scale_for(float amax) const { return dynamic_scale(amax, codes.type, limit(), min_scale); }
};

// How an MLP's or an expert's first GEMM ends: its results are activated, and quantized into the GEMM's `out`.
struct Hidden {
  Activation activation;
  Scales scales;  // dynamic ones by group, or a static one for the tensor
  bool dynamic = true;
};

// A GEMM with a quantizer before it, an activation after it, or both.
struct LinearProblem {
  GemmProblem gemm;    // under a quantizer, its activation is the quantizer's result, and has no memory yet
  Quantization input;  // x is absent where the GEMM's codes are given
  Hidden hidden;       // where `gemm.out` holds codes. It then has a column for each hidden value.

  GEMM8_HOST_DEVICE bool quantizes() const { return input.x.type != Type::kAbsent; }
  GEMM8_HOST_DEVICE bool activates() const { return is_code(gemm.out.type); }
};

// Row i of `out` is row ids[i] - first_id of the table, times its scales if it holds codes, or zeros.
// Without ids it is row i, which is how a matrix is dequantized.
struct Lookup {
  Vector ids;
  int64_t first_id = 0;
  Matrix table;
  Scales scales;
  Matrix out;

  // The table's row for row `index` of the result, or -1.
  GEMM8_HOST_DEVICE int64_t source_row(int64_t index) const {
    if (ids.type == Type::kAbsent) return index;
    const int64_t id = ids.type == Type::kInt64 ? static_cast<const int64_t*>(ids.data)[index * ids.stride]
                                                : static_cast<const int32_t*>(ids.data)[index * ids.stride];
    const uint64_t row = static_cast<uint64_t>(id) - static_cast<uint64_t>(first_id);
    return id >= first_id && row < static_cast<uint64_t>(table.rows) ? static_cast<int64_t>(row) : -1;
  }
};

}  // namespace gemm8::impl
