// The check of an expert layer. It quantizes x as the library must, and leaves the hidden values unrounded.
#include <algorithm>
#include <cmath>

#include "reference.hpp"

namespace gemm8::cli {
namespace {

constexpr double kMaxTerms = 1 << 28;
// Of a token's norm. Quantizing its hidden values costs about 3%.
constexpr double kTolerance = 0.1;

float nearest_code(gemm8_type type, float value) {
  if (type == GEMM8_INT8) return std::clamp(std::nearbyint(value), -128.0F, 127.0F);
  const int last_place = std::max(std::ilogb(std::max(std::abs(value), 0x1p-6F)), -6) - 3;
  return std::clamp(std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place), -448.0F, 448.0F);
}

std::vector<double> quantized_token(const LayerOperands& layer, const gemm8_expert_args& args, int64_t token) {
  const int64_t hidden = layer.x.cols();
  const int64_t cell = args.scale_x.cell_cols == GEMM8_WHOLE ? hidden : args.scale_x.cell_cols;
  std::vector<double> values(hidden);
  for (int64_t first = 0; first < hidden; first += cell) {
    const int64_t end = std::min(first + cell, hidden);
    float amax = 0;
    for (int64_t col = first; col < end; ++col) amax = std::max(amax, std::abs(layer.x.at(token, col)));
    const float dynamic = std::max(amax / (args.w13.type == GEMM8_INT8 ? 127.0F : 448.0F), 0x1p-126F);
    const float scale = layer.scale_x.bytes().empty() ? dynamic : layer.scale_x.at(0, 0);
    for (int64_t col = first; col < end; ++col) {
      values[col] = double{nearest_code(args.w13.type, layer.x.at(token, col) / scale)} * scale;
    }
  }
  return values;
}

struct Sum {
  double value;
  double squares;  // of its terms
};

// One expert's matrix times a vector.
std::vector<Sum> project(const Array& w, const Array& scales, const gemm8_scales& grid, const Mxfp4& unpacked,
                         const Array& bias, int64_t expert, int64_t experts, const std::vector<double>& input) {
  const int64_t rows = (unpacked.is_present() ? unpacked.blocks : w).rows() / experts;
  const Array cells = scales.part(expert, experts);
  std::vector<Sum> sums;
  for (int64_t row = 0; row < rows; ++row) {
    const double start = bias.bytes().empty() ? 0 : bias.at(expert, row);
    Sum sum{start, start * start};
    double scale = 0;
    for (int64_t col = 0; col < std::ssize(input); ++col) {
      if (col % 128 == 0) scale = scale_at(cells, grid, row, col);
      const int64_t stacked = expert * rows + row;
      const double term = input[col] * (unpacked.is_present() ? unpacked.at(stacked, col) : w.at(stacked, col) * scale);
      sum = {sum.value + term, sum.squares + term * term};
    }
    sums.push_back(sum);
  }
  return sums;
}

// The error of a token's results, as a share of the norm that they would have without cancellation.
double error_of(const LayerOperands& layer, const gemm8_expert_args& args, int64_t token) {
  const bool routed = args.w13.rank == 3;
  const int64_t experts = routed ? args.w13.sizes[0] : 1;
  const int64_t inner = layer.inner();
  const std::vector<double> x = quantized_token(layer, args, token);
  std::vector<double> expected(x.size());
  double squares = 0;
  for (int64_t slot = 0; slot < (routed ? layer.topk_ids.cols() : 1); ++slot) {
    const auto expert = static_cast<int64_t>(routed ? layer.topk_ids.at(token, slot) : 0);
    const double weight = routed ? layer.topk_weights.at(token, slot) : 1;
    const std::vector<Sum> both =
        project(layer.w13, layer.scale13, args.scale13, layer.unpacked13, layer.bias13, expert, experts, x);
    std::vector<double> hidden(inner);
    for (int64_t col = 0; col < inner; ++col) {
      hidden[col] = both[col].value / (1 + std::exp(-both[col].value)) * both[inner + col].value;
    }
    const std::vector<Sum> down =
        project(layer.w2, layer.scale2, args.scale2, layer.unpacked2, layer.bias2, expert, experts, hidden);
    for (size_t col = 0; col < down.size(); ++col) {
      expected[col] += weight * down[col].value;
      squares += weight * weight * down[col].squares;
    }
  }
  double errors = 0;
  for (int64_t col = 0; col < layer.out.cols(); ++col) errors += std::pow(layer.out.at(token, col) - expected[col], 2);
  return errors == 0 ? 0 : std::sqrt(errors / squares);
}

}  // namespace

Verdict verify(const LayerOperands& layer, const gemm8_expert_args& args) {
  Verdict verdict{false, 0, 0, ""};
  const auto mismatch = [&](int64_t token, const std::string& fault) {
    if (verdict.mismatches++ == 0) verdict.first_mismatch = "out[" + std::to_string(token) + "] " + fault;
  };
  for (int64_t token = 0; token < layer.out.rows(); ++token) {
    for (int64_t col = 0; col < layer.out.cols(); ++col) {
      if (!std::isfinite(layer.out.at(token, col))) mismatch(token, "is not finite");
    }
  }
  const int64_t slots = args.w13.rank == 3 ? layer.topk_ids.cols() : 1;
  const auto terms = static_cast<double>(3 * slots * layer.x.cols() * layer.inner());
  for (const int64_t token : spread(layer.out.rows(), kMaxTerms / terms)) {
    verdict.compared += layer.out.cols();
    const double error = error_of(layer, args, token);
    if (error > kTolerance) mismatch(token, "is off by " + std::to_string(std::lround(100 * error)) + "% of its norm");
  }
  return verdict;
}

}  // namespace gemm8::cli
