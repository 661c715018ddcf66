#include "support/oracle.hpp"

#include <algorithm>
#include <sstream>

namespace gemm8::test {
namespace {

constexpr int64_t kManyElements = 1 << 13;
constexpr int64_t kDepthOfCell = 128;
constexpr double kProducerTolerance = 0x1p-18;

template <class Bound>
Expected for_each_element(int64_t rows, int64_t cols, const Bound& bound, int64_t cost = 1) {
  Expected expected(rows, cols);
#pragma omp parallel for collapse(2) if (rows * cols * cost > kManyElements)
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) expected.at(row, col) = bound(row, col);
  }
  return expected;
}

Bounds rounded(gemm8_type type, double one_end, double other_end) {
  return {static_cast<float>(round_to(type, std::min(one_end, other_end))),
          static_cast<float>(round_to(type, std::max(one_end, other_end)))};
}

bool holds(Bounds bounds, double value) {
  if (std::isnan(bounds.low) || std::isnan(bounds.high)) {
    return std::isnan(bounds.low) != std::isnan(bounds.high) || std::isnan(value);
  }
  const bool signed_zero = bounds.low == 0 && bounds.high == 0 && std::signbit(bounds.low) == std::signbit(bounds.high);
  return bounds.low <= value && value <= bounds.high &&
         (!signed_zero || std::signbit(value) == std::signbit(bounds.low));
}

// round(round(value) x factor), for a value that is known to within the producers' tolerance.
Bounds round_then_multiply(gemm8_type type, double value, double factor) {
  return rounded(type, round_to(type, value * (1 - kProducerTolerance)) * factor,
                 round_to(type, value * (1 + kProducerTolerance)) * factor);
}

std::vector<double> widened(const Tensor& codes) {
  std::vector<double> values(codes.rows() * codes.cols());
#pragma omp parallel for if (std::ssize(values) > kManyElements)
  for (int64_t row = 0; row < codes.rows(); ++row) {
    for (int64_t col = 0; col < codes.cols(); ++col) values[row * codes.cols() + col] = codes.at(row, col);
  }
  return values;
}

}  // namespace

Grid::Grid(Cell cell, int64_t rows, int64_t cols, Layout layout)
    : cell(cell),
      values(GEMM8_FLOAT32, cell.rows == GEMM8_WHOLE ? 1 : cell.row_of(rows + cell.rows - 1),
             cell.block_scaled() ? cell.col_of(cols + cell.cols - 1) : 1, layout) {}

Expected::Expected(const Tensor& exactly)
    : Expected(for_each_element(exactly.rows(), exactly.cols(), [&](int64_t row, int64_t col) {
        const auto value = static_cast<float>(exactly.at(row, col));
        return Bounds{value, value};
      })) {}

std::string Expected::mismatches(const Tensor& got) const {
  int64_t wrong = 0;
  int64_t top = rows_;
  int64_t bottom = -1;
  int64_t left = cols_;
  int64_t right = -1;
#pragma omp parallel for reduction(+ : wrong) reduction(min : top, left) reduction(max : bottom, right) \
    if (rows_ * cols_ > kManyElements)
  for (int64_t row = 0; row < rows_; ++row) {
    for (int64_t col = 0; col < cols_; ++col) {
      if (holds(at(row, col), got.at(row, col))) continue;
      ++wrong;
      top = std::min(top, row), bottom = std::max(bottom, row);
      left = std::min(left, col), right = std::max(right, col);
    }
  }
  const int64_t stray = got.stray_bytes();
  if (wrong == 0 && stray == 0) return {};

  std::ostringstream text;
  text.precision(9);
  if (stray > 0) text << "  " << stray << " bytes outside the result were written\n";
  if (wrong == 0) return text.str();
  text << "  " << wrong << " of " << rows_ * cols_ << " elements are wrong, in rows " << top << ".." << bottom
       << " and columns " << left << ".." << right << "\n";
  const uint64_t poison = ~uint64_t{0} >> (64 - 8 * size_of(got.type()));
  for (int64_t index = top * cols_, shown = 0; shown < std::min<int64_t>(wrong, 4); ++index) {
    const int64_t row = index / cols_;
    const int64_t col = index % cols_;
    const Bounds bounds = at(row, col);
    if (holds(bounds, got.at(row, col))) continue;
    ++shown;
    text << "    [" << row << ", " << col << "] is " << got.at(row, col)
         << (got.bits(row, col) == poison ? " (poison)" : "") << ", not " << bounds.low;
    if (bounds.high > bounds.low) text << " .. " << bounds.high;
    text << "\n";
  }
  return text.str();
}

Expected expected_product(const Operands& operands, gemm8_type out, double tolerance) {
  const std::vector<double> a = widened(operands.a);
  const std::vector<double> w = widened(operands.w);
  const int64_t depth = operands.w.cols();
  const bool block_scaled = operands.scale_a.cell.block_scaled() || operands.scale_w.cell.block_scaled();
  const int64_t step = block_scaled ? kDepthOfCell : depth;
  const auto bound = [&](int64_t row, int64_t col) {
    const double bias = operands.bias.type() == GEMM8_ABSENT ? 0 : operands.bias.at(0, col);
    double value = bias;
    double magnitude = 0;
    for (int64_t first = 0; first < depth; first += step) {
      const int64_t end = std::min(first + step, depth);
      double sum = 0;
      double absolute = 0;
#pragma omp simd reduction(+ : sum, absolute)
      for (int64_t k = first; k < end; ++k) {
        const double term = a[row * depth + k] * w[col * depth + k];
        sum += term;
        absolute += std::fabs(term);
      }
      const float scale = operands.scale_a.over(row, first) * operands.scale_w.over(col, first);
      if (operands.w.type() == GEMM8_INT8 && !block_scaled) {
        const float exact = std::fma(static_cast<float>(sum), scale, static_cast<float>(bias));
        return rounded(out, exact, exact);
      }
      value += sum * scale;
      magnitude += absolute * std::fabs(scale);
    }
    const double error = tolerance * magnitude + 0x1p-21 * std::fabs(bias) + 0x1p-140;
    return rounded(out, value - error, value + error);
  };
  return for_each_element(operands.a.rows(), operands.w.rows(), bound, 1 + depth / 32);
}

Expected expected_rms_norm(const Tensor& h, const Tensor& weight, double epsilon, double offset) {
  std::vector<double> rms(h.rows());
#pragma omp parallel for if (h.rows() * h.cols() > kManyElements)
  for (int64_t row = 0; row < h.rows(); ++row) {
    double squares = 0;
    for (int64_t col = 0; col < h.cols(); ++col) squares += h.at(row, col) * h.at(row, col);
    rms[row] = std::sqrt(squares / static_cast<double>(h.cols()) + epsilon);
  }
  return for_each_element(h.rows(), h.cols(), [&](int64_t row, int64_t col) {
    const double unit = h.at(row, col) / rms[row];
    if (offset == 0) return round_then_multiply(h.type(), unit, weight.at(0, col));
    const double value = unit * static_cast<float>(offset + weight.at(0, col));
    return rounded(h.type(), value * (1 - kProducerTolerance), value * (1 + kProducerTolerance));
  });
}

Expected expected_silu_mul(const Tensor& x, const Tensor& up) {
  return for_each_element(x.rows(), x.cols(), [&](int64_t row, int64_t col) {
    return round_then_multiply(x.type(), x.at(row, col) / (1 + std::exp(-x.at(row, col))), up.at(row, col));
  });
}

Expected expected_scales(const Expected& values, const Grid& grid, gemm8_type codes, Limits limits) {
  const int64_t height = grid.cell.rows == GEMM8_WHOLE ? values.rows() : grid.cell.rows;
  const int64_t width = grid.cell.block_scaled() ? grid.cell.cols : values.cols();
  const auto scale = [&](float amax) {
    return std::max(std::min(amax, limits.amax) / (codes == GEMM8_INT8 ? 127.0F : 448.0F), limits.min_scale);
  };
  const auto bound = [&](int64_t cell_row, int64_t cell_col) {
    Bounds amax{0, 0};
    for (int64_t row = cell_row * height; row < std::min((cell_row + 1) * height, values.rows()); ++row) {
      for (int64_t col = cell_col * width; col < std::min((cell_col + 1) * width, values.cols()); ++col) {
        const auto [low, high] = values.at(row, col);
        if (!std::isfinite(low) || !std::isfinite(high)) return Bounds{NAN, NAN};
        amax = {std::max({amax.low, low, -high}), std::max({amax.high, -low, high})};
      }
    }
    return Bounds{scale(amax.low), scale(amax.high)};
  };
  return for_each_element(grid.values.rows(), grid.values.cols(), bound, 1 + height * width / 8);
}

Expected expected_codes(const Expected& values, const Grid& grid, gemm8_type codes) {
  return for_each_element(values.rows(), values.cols(), [&](int64_t row, int64_t col) {
    const float scale = grid.over(row, col);
    if (!std::isfinite(scale)) return Bounds{NAN, 0};
    return rounded(codes, values.at(row, col).low / scale, values.at(row, col).high / scale);
  });
}

}  // namespace gemm8::test
