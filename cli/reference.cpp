#include "reference.hpp"

#include <algorithm>
#include <cmath>
#include <random>
#include <sstream>

namespace gemm8::cli {
namespace {

constexpr double kMaxTerms = 1 << 29;  // about a second
constexpr int64_t kGroupSize = 128;

template <class Matrix>
std::vector<float> row_of(const Matrix& array, int64_t row) {
  std::vector<float> values(array.cols());
  for (int64_t col = 0; col < array.cols(); ++col) values[col] = array.at(row, col);
  return values;
}

// Rows of `a` and `out` that one weight serves.
struct Group {
  int64_t index;
  int64_t first;
  int64_t count;
};

template <class Args>
class Checker {
 public:
  Checker(const Operands& operands, const Args& args)
      : operands_(operands),
        args_(args),
        block_scaled_(args.scale_a.cell_cols != GEMM8_WHOLE || args.scale_w.cell_cols != GEMM8_WHOLE),
        verdict_{args.w.type == GEMM8_INT8 && !block_scaled_, 0, 0, ""} {}

  void check_finite() {
    for (int64_t token = 0; token < operands_.out.rows(); ++token) {
      for (int64_t channel = 0; channel < operands_.out.cols(); ++channel) {
        if (!std::isfinite(operands_.out.at(token, channel))) mismatch(token, channel, "a finite number");
      }
    }
  }

  // On a sample of its outputs, of about so many terms in all.
  void check_group(const Group& group, double terms) {
    group_ = group;
    scale_a_ = is_batched() ? operands_.scale_a.part(group.index, args_.a.sizes[0]) : operands_.scale_a;
    scale_w_ = operands_.scale_w.part(group.index, args_.w.rank == 3 ? args_.w.sizes[0] : 1);
    const int64_t n = operands_.out.cols();
    const double outputs = terms / static_cast<double>(operands_.a.cols());
    const std::vector<int64_t> tokens =
        spread(group.count, std::max(std::sqrt(outputs), outputs / static_cast<double>(n)));
    std::vector<std::vector<float>> rows;
    rows.reserve(tokens.size());
    for (const int64_t token : tokens) rows.push_back(row_of(operands_.a, group.first + token));
    for (const int64_t channel : spread(n, outputs / static_cast<double>(tokens.size()))) {
      const int64_t row = group.index * n + channel;
      const std::vector<float> weights = is_mxfp4() ? row_of(operands_.unpacked, row) : row_of(operands_.w, row);
      for (size_t index = 0; index < tokens.size(); ++index) {
        compare(group.first + tokens[index], rows[index], channel, weights);
      }
    }
  }

  const Verdict& verdict() const { return verdict_; }

 private:
  bool is_batched() const { return args_.a.rank == 3; }
  bool is_mxfp4() const { return operands_.unpacked.is_present(); }

  void compare(int64_t token, const std::vector<float>& a, int64_t channel, const std::vector<float>& w) {
    const float bias = args_.bias.type != GEMM8_ABSENT ? operands_.bias.at(group_.index, channel) : 0;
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
      const float scale = scale_at(scale_a_, args_.scale_a, token - (is_batched() ? group_.first : 0), first) *
                          (is_mxfp4() ? 1 : scale_at(scale_w_, args_.scale_w, channel, first));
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
  const Args& args_;
  Group group_{};
  Array scale_a_{gemm8_tensor{}};  // the group's
  Array scale_w_{gemm8_tensor{}};
  bool block_scaled_;
  Verdict verdict_;
};

}  // namespace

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

float scale_at(const Array& values, const gemm8_scales& grid, int64_t row, int64_t col) {
  return values.at(grid.cell_rows == GEMM8_WHOLE ? 0 : row / grid.cell_rows,
                   grid.cell_cols == GEMM8_WHOLE ? 0 : col / grid.cell_cols);
}

Verdict verify(const Operands& operands, const gemm8_product_args& args) {
  Checker checker(operands, args);
  checker.check_finite();
  checker.check_group({0, 0, operands.out.rows()}, kMaxTerms);
  return checker.verdict();
}

Verdict verify(const Operands& operands, const gemm8_grouped_args& args) {
  Checker checker(operands, args);
  checker.check_finite();
  const int64_t groups = args.w.sizes[0];
  for (int64_t group = 0; group < groups; ++group) {  // as even as the operands made them
    const int64_t first = group * operands.out.rows() / groups;
    const int64_t count = (group + 1) * operands.out.rows() / groups - first;
    if (count > 0) checker.check_group({group, first, count}, kMaxTerms / static_cast<double>(groups));
  }
  return checker.verdict();
}

}  // namespace gemm8::cli
