// The product in plain C++. A task widens one cell of K of its rows at a time, into loops that compilers vectorize.
#include "cpu/portable/product.hpp"

#include <algorithm>
#include <array>
#include <type_traits>

#include "core/epilogue_terms.hpp"
#include "cpu/common/threads.hpp"

namespace gemm8::impl::cpu {
namespace {

constexpr int64_t kTile = 32;
constexpr int kLanes = 16;

template <class Wide>
using Cell = std::array<Wide, kScaleBlock>;

template <class Wide>
void widen(const Matrix& matrix, int64_t row, int64_t col, Cell<Wide>& cell) {
  static const auto kValues = [] {
    std::array<Wide, 256> values{};
    for (int code = 0; code < 256; ++code) {
      values[code] = static_cast<Wide>(std::is_integral_v<Wide> ? static_cast<int8_t>(code) : from_fp8(code));
    }
    return values;
  }();
  const auto* codes = static_cast<const uint8_t*>(matrix.data) + matrix.offset(row, col);
  const int64_t count = std::min<int64_t>(kScaleBlock, matrix.cols - col);
  for (int64_t i = 0; i < count; ++i) cell[i] = kValues[codes[i * matrix.col_stride]];
  std::fill(cell.begin() + count, cell.end(), Wide{0});
}

int32_t dot(const Cell<int16_t>& a, const Cell<int16_t>& w) {
  int32_t sum = 0;
  for (int i = 0; i < kScaleBlock; ++i) sum += a[i] * w[i];
  return sum;
}

float dot(const Cell<float>& a, const Cell<float>& w) {
  std::array<float, kLanes> sums{};
  for (int i = 0; i < kScaleBlock; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += a[i + lane] * w[i + lane];
  }
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
  }
  return sums[0];
}

template <class Wide, class Sum>
void multiply_tile(const GemmProblem& gemm, int64_t top, int64_t left) {
  const int64_t rows = std::min(kTile, gemm.m() - top);
  const int64_t cols = std::min(kTile, gemm.n() - left);
  std::array<std::array<Sum, kTile>, kTile> sums{};
  std::array<std::array<float, kTile>, kTile> totals{};
  std::array<Cell<Wide>, kTile> w;
  Cell<Wide> a;
  for (int64_t group = 0; group * kScaleBlock < gemm.k(); ++group) {
    for (int64_t j = 0; j < cols; ++j) widen(gemm.w, left + j, group * kScaleBlock, w[j]);
    for (int64_t i = 0; i < rows; ++i) {
      widen(gemm.a, top + i, group * kScaleBlock, a);
      for (int64_t j = 0; j < cols; ++j) {
        const Sum sum = dot(a, w[j]);
        if (gemm.block_scaled()) {
          totals[i][j] = scaled_sum(static_cast<float>(sum), gemm.scale_a.at(top + i, group),
                                    gemm.scale_w.at(left + j, group), totals[i][j]);
        } else {
          sums[i][j] += sum;
        }
      }
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < cols; ++j) {
      const TokenTerms row = token_terms(gemm, top + i);
      const ChannelTerms col = channel_terms(gemm, left + j);
      gemm.out.set(top + i, left + j,
                   gemm.block_scaled() ? epilogue(totals[i][j], row, col) : epilogue(sums[i][j], row, col));
    }
  }
}

double microseconds(const GemmProblem& gemm) {
  const auto outputs = static_cast<double>(gemm.m() * gemm.n());
  const auto widened = static_cast<double>(ceil_div(gemm.m(), kTile) * gemm.n());
  const double multiplies_per_us = gemm.w.type == Type::kInt8 ? 15000 : 8000;
  return (outputs / multiplies_per_us + widened / 2000) * static_cast<double>(gemm.k() + kScaleBlock);
}

class PortableKernel final : public Kernel {
 public:
  explicit PortableKernel(bool serves_invariant_calls)
      : Kernel("cpu.portable"), serves_invariant_calls_(serves_invariant_calls) {}

  const char* declines(const GemmProblem& gemm, const Hardware& /*hardware*/) const override {
    return gemm.batch_invariant && !serves_invariant_calls_ ? kAnotherOrder : nullptr;
  }

  double estimate(const GemmProblem& gemm, const Hardware& hardware) const override {
    return microseconds(gemm) / hardware.multiprocessors;
  }

  void launch(const GemmProblem& gemm, const Context& /*context*/) const override {
    const auto multiply = gemm.w.type == Type::kInt8 ? multiply_tile<int16_t, int32_t> : multiply_tile<float, float>;
    const int64_t row_tiles = ceil_div(gemm.m(), kTile);
    parallel_for(row_tiles * ceil_div(gemm.n(), kTile), microseconds(gemm),
                 [&](int64_t task) { multiply(gemm, task % row_tiles * kTile, task / row_tiles * kTile); });
  }

 private:
  bool serves_invariant_calls_;
};

}  // namespace

std::unique_ptr<const Kernel> portable_kernel(bool serves_invariant_calls) {
  return std::make_unique<PortableKernel>(serves_invariant_calls);
}

}  // namespace gemm8::impl::cpu
