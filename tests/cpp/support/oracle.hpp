// What each operator must give, element by element. It shares no code with the library.
#pragma once

#include <cmath>

#include "support/tensor.hpp"

namespace gemm8::test {

struct Cell {
  const char* name;
  int64_t rows;
  int64_t cols;

  bool block_scaled() const { return cols != GEMM8_WHOLE; }
  int64_t row_of(int64_t row) const { return rows == GEMM8_WHOLE ? 0 : row / rows; }
  int64_t col_of(int64_t col) const { return block_scaled() ? col / cols : 0; }
};
inline constexpr Cell kPerTensor{"tensor", GEMM8_WHOLE, GEMM8_WHOLE};
inline constexpr Cell kPerRow{"row", 1, GEMM8_WHOLE};
inline constexpr Cell kPerGroup{"group", 1, 128};
inline constexpr Cell kPerBlock{"block", 128, 128};
inline constexpr Cell kCells[] = {kPerTensor, kPerRow, kPerGroup, kPerBlock};
inline constexpr Cell kPerExponent{"1x32", 1, 32};  // of MXFP4 weights before they are packed

// The scales over a matrix of `rows` x `cols`.
struct Grid {
  Grid() = default;
  Grid(Cell cell, int64_t rows, int64_t cols, Layout layout = Layout::kDense);

  float over(int64_t row, int64_t col) const {
    return static_cast<float>(values.at(cell.row_of(row), cell.col_of(col)));
  }
  gemm8_scales described(gemm8_tensor on_device) const { return {on_device, cell.rows, cell.cols}; }

  Cell cell = kPerTensor;
  Tensor values;
};

// Two NaNs ask for a NaN, and one allows anything. Two equal zeros ask for that sign too.
struct Bounds {
  float low;
  float high;
};

class Expected {
 public:
  Expected(int64_t rows, int64_t cols) : rows_(rows), cols_(cols), bounds_(rows * cols) {}
  explicit Expected(const Tensor& exactly);

  Bounds& at(int64_t row, int64_t col) { return bounds_[row * cols_ + col]; }
  const Bounds& at(int64_t row, int64_t col) const { return bounds_[row * cols_ + col]; }
  int64_t rows() const { return rows_; }
  int64_t cols() const { return cols_; }

  // Empty if every element is within its bounds and nothing else was written; else what is wrong.
  std::string mismatches(const Tensor& got) const;

 private:
  int64_t rows_;
  int64_t cols_;
  std::vector<Bounds> bounds_;
};

struct Operands {
  Tensor a;
  Tensor w;
  Grid scale_a;
  Grid scale_w;
  Tensor bias;  // one row, or absent
};

// The error may be `tolerance` x sum |a| |w| x scales before the result is rounded. INT8 with tensor or row scales
// is held to the bit.
Expected expected_product(const Operands& operands, gemm8_type out, double tolerance);

struct Limits {
  float amax = INFINITY;
  float min_scale = 0x1p-126F;
};

// What a producer gives. Its square root or exponential may be a few places off before it is rounded.
Expected expected_rms_norm(const Tensor& h, const Tensor& weight, double epsilon, double offset);
Expected expected_silu_mul(const Tensor& x, const Tensor& up);

// A cell with a NaN or an infinity gets a NaN, which stands for any scale that is not finite.
Expected expected_scales(const Expected& values, const Grid& grid, gemm8_type codes, Limits limits);
Expected expected_codes(const Expected& values, const Grid& grid, gemm8_type codes);

}  // namespace gemm8::test
