#include "reference.hpp"

#include <algorithm>
#include <cmath>
#include <random>
#include <sstream>

namespace gemm8::cli {
namespace {

constexpr double kMaxTerms = 1 << 29;  // about a second
constexpr int64_t kGroupSize = 128;

// `count` of the indices below `size`: both ends, and one at random from each stretch between.
std::vector<int64_t> spread(int64_t size, double count) {
  const int64_t stretches = std::min(std::max<int64_t>(static_cast<int64_t>(count), 2), size);
  std::minstd_rand random(size);
  std::vector<int64_t> indices;
  indices.reserve(stretches);
  for (int64_t stretch = 0; stretch < stretches; ++stretch) {
    indices.push_back(
        std::uniform_int_distribution(stretch * size / stretches, (stretch + 1) * size / stretches - 1)(random));
  }
  indices.front() = 0;
  indices.back() = size - 1;
  return indices;
}

std::vector<float> row_of(const Array& array, int64_t row) {
  std::vector<float> values(array.cols());
  for (int64_t col = 0; col < array.cols(); ++col) values[col] = array.at(row, col);
  return values;
}

float scale_at(const Array& values, const gemm8_scales& grid, int64_t row, int64_t col) {
  return values.at(grid.cell_rows == GEMM8_WHOLE ? 0 : row / grid.cell_rows,
                   grid.cell_cols == GEMM8_WHOLE ? 0 : col / grid.cell_cols);
}

class Checker {
 public:
  Checker(const Operands& operands, const gemm8_product_args& args)
      : operands_(operands),
        args_(args),
        block_scaled_(args.scale_a.cell_cols != GEMM8_WHOLE || args.scale_w.cell_cols != GEMM8_WHOLE),
        verdict_{args.w.type == GEMM8_INT8 && !block_scaled_, 0, 0, ""} {}

  void check_finite(int64_t token, int64_t channel) {
    if (!std::isfinite(operands_.out.at(token, channel))) mismatch(token, channel, "a finite number");
  }

  void compare(int64_t token, const std::vector<float>& a, int64_t channel, const std::vector<float>& w) {
    const float bias = args_.bias.type != GEMM8_ABSENT ? operands_.bias.at(0, channel) : 0;
    const int64_t step = block_scaled_ ? kGroupSize : std::ssize(a);
    double expected = bias;
    double magnitude = std::abs(bias);
    for (int64_t first = 0; first < std::ssize(a); first += step) {
      double sum = 0;
      double absolute = 0;
      for (int64_t col = first; col < std::min(first + step, std::ssize(a)); ++col) {
        sum += a[col] * w[col];  // the product of two codes is exact
        absolute += std::abs(a[col] * w[col]);
      }
      const float scale = scale_at(operands_.scale_a, args_.scale_a, token, first) *
                          scale_at(operands_.scale_w, args_.scale_w, channel, first);
      expected = verdict_.exact ? rounded_to(args_.out.type, std::fma(static_cast<float>(sum), scale, bias))
                                : expected + sum * scale;
      magnitude += absolute * scale;
    }
    ++verdict_.compared;
    // Rounding keeps order, so the ends of the bound, rounded, are the ends of what may come out.
    const auto end = [&](double side) {
      return rounded_to(args_.out.type, static_cast<float>(expected + side * bound() * magnitude));
    };
    const float got = operands_.out.at(token, channel);
    if (got < end(-1) || got > end(1)) mismatch(token, channel, expected);
  }

  const Verdict& verdict() const { return verdict_; }

 private:
  // As a share of the sum of the terms' magnitudes.
  double bound() const {
    if (args_.w.type == GEMM8_INT8) return verdict_.exact ? 0 : 0x1p-18;
    return (args_.options & GEMM8_FAST_ACCUM) != 0 ? 0x1p-7 : 0x1p-9;
  }

  template <class Expected>
  void mismatch(int64_t token, int64_t channel, const Expected& expected) {
    if (verdict_.mismatches++ > 0) return;
    std::ostringstream text;
    text.precision(9);
    text << "out[" << token << ", " << channel << "] is " << operands_.out.at(token, channel) << ": expected "
         << expected;
    verdict_.first_mismatch = text.str();
  }

  const Operands& operands_;
  const gemm8_product_args& args_;
  bool block_scaled_;
  Verdict verdict_;
};

}  // namespace

Verdict verify(const Operands& operands, const gemm8_product_args& args) {
  const int64_t m = operands.out.rows();
  const int64_t n = operands.out.cols();
  Checker checker(operands, args);
  for (int64_t token = 0; token < m; ++token) {
    for (int64_t channel = 0; channel < n; ++channel) checker.check_finite(token, channel);
  }

  const double outputs = kMaxTerms / static_cast<double>(operands.a.cols());
  const std::vector<int64_t> tokens = spread(m, std::max(std::sqrt(outputs), outputs / static_cast<double>(n)));
  std::vector<std::vector<float>> rows;
  rows.reserve(tokens.size());
  for (const int64_t token : tokens) rows.push_back(row_of(operands.a, token));
  for (const int64_t channel : spread(n, outputs / static_cast<double>(tokens.size()))) {
    const std::vector<float> weights = row_of(operands.w, channel);
    for (size_t index = 0; index < tokens.size(); ++index)
      checker.compare(tokens[index], rows[index], channel, weights);
  }
  return checker.verdict();
}

}  // namespace gemm8::cli
