#include "support/expert_oracle.hpp"

#include <algorithm>
#include <numbers>
#include <sstream>

namespace gemm8::test {
namespace {

constexpr int64_t kManyProducts = 1 << 16;
constexpr double kDeviations = 6.5;  // that one element may be off by
// A rounding error is at most root 3 times its deviation. So that is what a token's errors reach together if a single
// hidden value carries it, while over many tokens the mean of their squares tends to the variance or less.
constexpr double kTokenRatio = 3.5;
constexpr int64_t kLeastColumns = 64;  // for which a token's ratio is judged

double square(double value) { return value * value; }

float dot(const float* left, const float* right, int64_t length) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < length; ++i) sum += left[i] * right[i];
  return sum;
}

std::vector<float> real_values(const Weights& weights, int64_t expert) {
  const int64_t rows = weights.rows();
  const int64_t cols = weights.cols();
  std::vector<float> values(rows * cols);
#pragma omp parallel for if (rows * cols > kManyProducts / 4)
  for (int64_t row = 0; row < rows; ++row) {
    double scale = 0;
    for (int64_t col = 0; col < cols; ++col) {
      if (col % kPerExponent.cols == 0) scale = weights.scale(expert, row, col);
      values[row * cols + col] = static_cast<float>(weights.code(expert, row, col) * scale);
    }
  }
  return values;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// These two keep a NaN, and take zero for no bound.
double at_most(double x, double bound) { return bound > 0 && x > bound ? bound : x; }
double capped(double x, double softcap) { return softcap > 0 ? softcap * std::tanh(x / softcap) : x; }

double function_of(const Formula& formula, double x) {
  switch (formula.function) {
    case GEMM8_SILU: return x * sigmoid(formula.alpha > 0 ? formula.alpha * x : x);
    case GEMM8_GELU_TANH:
      return 0.5 * x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case GEMM8_GELU: return 0.5 * x * std::erfc(-x / std::numbers::sqrt2);
    case GEMM8_RELU2: return x < 0 ? 0 : x * x;
    case GEMM8_RELU: return x < 0 ? 0 : x;
    default: return capped(x, formula.softcap) * sigmoid(x);
  }
}

double gate_factor(const Formula& formula, double gate) {
  return formula.clamp_after ? at_most(function_of(formula, gate), formula.limit)
                             : function_of(formula, at_most(gate, formula.limit));
}

double up_factor(const Formula& formula, double up) {
  return capped(std::copysign(at_most(std::fabs(up), formula.limit), up), formula.up_softcap) + formula.beta;
}

// At least that of the function, near `gate`.
double slope_at(const Formula& formula, double gate) {
  if (gate < -4) return 0.1;
  return formula.function == GEMM8_RELU2 && gate > 0 ? 1.2 + 2 * gate : 1.2;
}

// Of rounding to a 16-bit float, which gates, hidden values and each slot's results may pass through.
double variance_of_narrowing(double value) { return square(0x1p-8 * value + 0x1p-24) / 3; }

double variance_of_quantizing(gemm8_type codes, double value, double amax) {
  return square(codes == GEMM8_INT8 ? amax / 254 : std::max(0x1p-4 * std::fabs(value), 0x1p-10 * amax / 448)) / 3;
}

}  // namespace

ExpectedLayer::ExpectedLayer(const LayerOperands& layer, double accumulation)
    : tokens_(layer.x.codes.rows()),
      hidden_(layer.x.codes.cols()),
      distinct_columns_(layer.w2.codes.repeats_one_row() ? 1 : hidden_),
      unjudged_(layer.unjudged),
      x_(tokens_ * hidden_),
      values_(x_.size()),
      variances_(x_.size()) {
  int64_t experts = 0;
  for (int64_t token = 0; token < tokens_; ++token) {
    for (int64_t col = 0; col < hidden_; ++col) {
      x_[token * hidden_ + col] = static_cast<float>(layer.x.codes.at(token, col) * layer.scale_x.over(token, col));
    }
    for (const Slot& slot : layer.slots[token]) experts = std::max(experts, slot.expert + 1);
  }
  for (int64_t expert = 0; expert < experts && hidden_ > 0; ++expert) add_expert(layer, expert, accumulation);
}

void ExpectedLayer::add_expert(const LayerOperands& layer, int64_t expert, double accumulation) {
  // A token that names the expert twice gets the same error twice, so its weights add before they are squared.
  struct Use {
    int64_t token;
    double weight = 0;
    double magnitude = 0;
  };
  std::vector<Use> uses;
  for (int64_t token = 0; token < tokens_; ++token) {
    for (const Slot& slot : layer.slots[token]) {
      if (slot.expert != expert) continue;
      if (uses.empty() || uses.back().token != token) uses.push_back({token});
      uses.back().weight += slot.weight;
      uses.back().magnitude += std::fabs(slot.weight);
    }
  }
  if (uses.empty()) return;

  const int64_t inner = layer.w2.cols();
  const std::vector<float> w13 = real_values(layer.w13, expert);
  const std::vector<float> w2 = real_values(layer.w2, expert);
  std::vector<float> w2_squared(w2.size());
  std::ranges::transform(w2, w2_squared.begin(), [](float value) { return value * value; });
  const Formula& formula = layer.formula;
  const bool interleaved = formula.gating == GEMM8_GATE_INTERLEAVED;
  const gemm8_type codes = layer.x.codes.type();
  std::vector<double> mean_squares(layer.w13.rows());
  for (int64_t row = 0; row < layer.w13.rows(); ++row) {
    mean_squares[row] = dot(&w13[row * hidden_], &w13[row * hidden_], hidden_) / static_cast<double>(hidden_);
  }

#pragma omp parallel for if (std::ssize(uses) > 1 && std::ssize(uses) * hidden_ * inner > kManyProducts)
  for (const Use& use : uses) {
    const float* x = &x_[use.token * hidden_];
    const float* radii = &layer.x.radii[use.token * hidden_];
    const double x_variance = square(accumulation) * dot(x, x, hidden_) + dot(radii, radii, hidden_);
    const auto project = [&](int64_t row) {
      const double value = dot(x, &w13[row * hidden_], hidden_) + layer.w13.bias_at(expert, row);
      return std::pair(value, x_variance * mean_squares[row] + variance_of_narrowing(value));
    };
    std::vector<float> values(inner);
    std::vector<float> variances(inner);
    double amax = 0;
    for (int64_t col = 0; col < inner; ++col) {
      const auto [gate, gate_variance] = project(interleaved ? 2 * col : col);
      const auto [raw_up, up_variance] =
          formula.gating == GEMM8_UNGATED ? std::pair(1.0, 0.0) : project(interleaved ? 2 * col + 1 : inner + col);
      const double active = gate_factor(formula, gate);
      const double up = up_factor(formula, raw_up);
      const double slope = slope_at(formula, gate);
      values[col] = static_cast<float>(active * up);
      variances[col] =
          static_cast<float>(square(slope) * gate_variance * (square(up) + up_variance) + square(active) * up_variance +
                             variance_of_narrowing(values[col]) + square(accumulation * values[col]));
      amax = std::max(amax, std::fabs(active * up));
    }
    if (layer.scale_hidden > 0) amax = layer.scale_hidden * (codes == GEMM8_INT8 ? 127 : 448);
    for (int64_t col = 0; col < inner; ++col) {
      if (layer.scale_hidden > 0 && (std::fabs(values[col]) > amax || std::isnan(values[col]))) {
        if (std::isnan(values[col])) variances[col] = 0;
        values[col] = static_cast<float>(layer.scale_hidden * round_to(codes, values[col] / layer.scale_hidden));
      }
      variances[col] += static_cast<float>(variance_of_quantizing(codes, values[col], amax));
    }
    for (int64_t col = 0; col < hidden_; ++col) {
      const double result = dot(values.data(), &w2[col * inner], inner) + layer.w2.bias_at(expert, col);
      const double variance = dot(variances.data(), &w2_squared[col * inner], inner) + variance_of_narrowing(result);
      values_[use.token * hidden_ + col] += use.weight * result;
      variances_[use.token * hidden_ + col] += square(use.magnitude) * variance;
    }
  }
}

std::string ExpectedLayer::mismatches(const Tensor& got) const {
  Expected elements(tokens_, hidden_);
  std::ostringstream text;
  double ratios = 0;
  int64_t judged = 0;
  for (int64_t token = 0; token < tokens_; ++token) {
    double errors = 0;
    double variances = 0;
    for (int64_t col = 0; col < hidden_; ++col) {
      const double value = values_[token * hidden_ + col];
      const double before_output = variances_[token * hidden_ + col];
      const double variance = before_output > 0 ? before_output + variance_of_narrowing(value) : 0;
      const double reach = kDeviations * std::sqrt(variance) + 1e-30;
      elements.at(token, col) = {static_cast<float>(value - reach), static_cast<float>(value + reach)};
      if (unjudged_[token]) elements.at(token, col) = {NAN, 0};
      errors += square(got.at(token, col) - value);
      variances += variance;
    }
    if (!(variances > 0) || unjudged_[token] || distinct_columns_ < kLeastColumns) continue;
    if (errors > kTokenRatio * variances && text.tellp() < 200) {
      text << "  token " << token << " has " << errors / variances << " times the squared error of quantizing\n";
    }
    ratios += errors / variances;
    ++judged;
  }
  const auto count = static_cast<double>(judged);
  if (ratios > count + 5 * std::sqrt(count)) {
    text << "  the tokens have on average " << ratios / count << " times the squared error of quantizing\n";
  }
  return elements.mismatches(got) + text.str();
}

}  // namespace gemm8::test
