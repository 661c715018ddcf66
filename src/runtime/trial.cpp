#include "runtime/trial.hpp"

#include <algorithm>
#include <random>

namespace gemm8::impl {
namespace {

constexpr int64_t kPeriod = 16381;  // a prime, so that rows differ
constexpr float kCodeDeviation = 32;
constexpr int kProbes = 24;

int64_t lowest_offset(const Matrix& matrix) {
  return std::min<int64_t>(matrix.offset(matrix.rows - 1, 0), 0) +
         std::min<int64_t>(matrix.offset(0, matrix.cols - 1), 0);
}

// Repeats the first `filled` bytes up to `total`.
void repeat(std::byte* data, int64_t filled, int64_t total, const Backend& backend, void* stream) {
  for (; filled < total; filled *= 2) backend.copy(data + filled, data, std::min(filled, total - filled), stream);
}

Matrix layout_of(const Vector& bias, int64_t length) {
  return {bias.data, bias.type == Type::kAbsent ? Type::kFloat32 : bias.type, 1, length, 0, bias.stride};
}

}  // namespace

// A zero stride makes all cells along a side the same element, so one layout serves every granularity.
Matrix layout_of(const Scales& scales, const Matrix& owner) {
  const int64_t rows = ((owner.rows - 1) >> scales.row_shift()) + 1;
  return {scales.data, Type::kFloat32, rows, ceil_div(owner.cols, kScaleBlock), scales.row_stride, scales.group_stride};
}

int64_t RandomMatrix::span_bytes(const Matrix& layout) {
  const int64_t last =
      (layout.rows - 1) * std::abs(layout.row_stride) + (layout.cols - 1) * std::abs(layout.col_stride);
  return (last + 1) * bytes_of(layout.type);
}

RandomMatrix::RandomMatrix(const Matrix& layout, float mean, float deviation, int copies, const Backend& backend,
                           void* stream)
    : matrix_(layout),
      lowest_(lowest_offset(layout)),
      pitch_(round_up(span_bytes(layout) + 16, int64_t{kWorkspaceAlignment})),
      pattern_(std::min(kPeriod * bytes_of(layout.type), span_bytes(layout))),
      memory_(backend.allocate(pitch_ * copies)) {
  const int element_bytes = bytes_of(layout.type);
  std::mt19937 random(bit_cast<uint32_t>(mean) ^ bit_cast<uint32_t>(deviation));
  std::normal_distribution<float> normal(mean, deviation);
  for (int64_t index = 0; index < std::ssize(pattern_) / element_bytes; ++index) {
    store_from_float(pattern_.data(), layout.type, index, normal(random));
  }
  std::byte* first = memory_.get() + (reinterpret_cast<uintptr_t>(layout.data) + lowest_ * element_bytes) % 16;
  matrix_.data = first - lowest_ * element_bytes;
  backend.copy(first, pattern_.data(), pattern_.size(), stream);
  repeat(first, std::ssize(pattern_), span_bytes(layout), backend, stream);
  repeat(memory_.get(), pitch_, pitch_ * copies, backend, stream);
}

double RandomMatrix::at(int64_t row, int64_t col) const {
  return load_as_float(pattern_.data(), matrix_.type, (matrix_.offset(row, col) - lowest_) % kPeriod);
}

// The distributions differ a little, because they seed the patterns. Real values come out near one.
Trial::Trial(const GemmProblem& layout, size_t workspace_bytes, const Backend& backend, const Hardware& hardware,
             void* stream)
    : backend_(backend),
      hardware_(hardware),
      stream_(stream),
      gemm_(layout),
      a_(layout.a, 0, kCodeDeviation + 1, 1, backend, stream),
      w_(layout.w, 0, kCodeDeviation, 1, backend, stream),
      scale_a_(layout_of(layout.scale_a, layout.a), 0.03F, 0.004F, 1, backend, stream),
      scale_w_(layout_of(layout.scale_w, layout.w), 0.03F, 0.005F, 1, backend, stream),
      bias_(layout_of(layout.bias, layout.n()), 0, 16, 1, backend, stream),
      out_(layout.out, 0, 1, 1, backend, stream),
      workspace_(backend.allocate(workspace_bytes + 1)) {
  gemm_.zero_points = gemm_.weight_sums = {};  // a plan's entry serves a product with them and without
  gemm_.a.data = a_.data();
  gemm_.w.data = w_.data();
  gemm_.out.data = out_.data();
  gemm_.scale_a.data = static_cast<float*>(scale_a_.data());
  gemm_.scale_w.data = static_cast<float*>(scale_w_.data());
  if (layout.bias.type != Type::kAbsent) gemm_.bias.data = bias_.data();

  for (const int64_t token : {int64_t{0}, layout.m() - 1}) {
    for (const int64_t channel : {int64_t{0}, layout.n() - 1}) probes_.push_back(probe(token, channel));
  }
  std::mt19937 random(layout.k());
  std::uniform_int_distribution<int64_t> tokens(0, layout.m() - 1);
  std::uniform_int_distribution<int64_t> channels(0, layout.n() - 1);
  while (probes_.size() < kProbes) probes_.push_back(probe(tokens(random), channels(random)));
}

Trial::Probe Trial::probe(int64_t token, int64_t channel) const {
  double sum = 0;
  double magnitude = 0;
  double squares = 0;
  double lowest = 0;
  double highest = 0;
  for (int64_t first = 0; first < gemm_.k(); first += kScaleBlock) {
    const double scale = scale_a_.at(token >> gemm_.scale_a.row_shift(), first / kScaleBlock) *
                         scale_w_.at(channel >> gemm_.scale_w.row_shift(), first / kScaleBlock);
    for (int64_t col = first; col < std::min(first + kScaleBlock, gemm_.k()); ++col) {
      const double term = a_.at(token, col) * w_.at(channel, col) * scale;
      sum += term;
      magnitude += std::abs(term);
      squares += term * term;
      lowest = std::min(lowest, sum);
      highest = std::max(highest, sum);
    }
  }
  const double bias = gemm_.bias.type != Type::kAbsent ? bias_.at(0, channel) : 0;
  sum += bias;
  // Hopper cuts each FP8 term to 13 bits below the running sum. The terms' signs are random, so the cuts add up as a
  // random walk does. This allows some twenty times their usual total, and still notices 128 lost terms of 16384.
  const auto run = static_cast<double>(gemm_.fast_accum ? std::max<int64_t>(gemm_.k(), kScaleBlock) : kScaleBlock);
  const double of_cuts =
      gemm_.w.type == Type::kFp8 ? 0x1.8p-13 * std::sqrt(run) * (highest - lowest + std::sqrt(squares)) : 0;
  const double of_result = gemm_.out.type == Type::kFloat32 ? 0 : 0x1p-7;
  return {gemm_.out.offset(token, channel) * bytes_of(gemm_.out.type), sum,
          0x1p-18 * (magnitude + std::abs(bias)) + of_cuts + of_result * std::abs(sum) + 0x1p-24};
}

bool Trial::is_right(const Kernel& kernel) const {
  auto* out = static_cast<std::byte*>(out_.data());
  const int bytes = bytes_of(gemm_.out.type);
  std::array<std::byte, 4> element{};
  element.fill(std::byte{0xFF});  // NaN in every type, in place of the last candidate's result
  for (const Probe& probe : probes_) backend_.copy(out + probe.offset, element.data(), bytes, stream_);
  kernel.launch(gemm_, {hardware_, stream_, workspace_.get()});
  return std::ranges::all_of(probes_, [&](const Probe& probe) {
    alignas(float) std::array<std::byte, 4> result{};
    backend_.copy(result.data(), out + probe.offset, bytes, stream_);
    return std::abs(load_as_float(result.data(), gemm_.out.type, 0) - probe.expected) <= probe.tolerance;
  });
}

void Trial::lengthen(int fewest, int most) {
  constexpr int64_t kMaxBytes = int64_t{256} << 20;
  const int64_t to_flush = std::min(2 * hardware_.cache_bytes, kMaxBytes);
  copies_ = static_cast<int>(std::clamp<int64_t>(ceil_div(to_flush, RandomMatrix::span_bytes(gemm_.w)), 1, most));
  calls_ = round_up(std::min(fewest, most), copies_);
  if (copies_ == 1) return;
  w_ = RandomMatrix(gemm_.w, 0, kCodeDeviation, copies_, backend_, stream_);
  gemm_.w.data = w_.data();
}

std::function<double()> Trial::stopwatch(const Kernel& kernel) const {
  const auto watch = backend_.stopwatch(stream_, [this, &kernel](void* stream) {
    GemmProblem gemm = gemm_;
    for (int call = 0; call < calls_; ++call) {
      gemm.w.data = w_.data(call % copies_);
      kernel.launch(gemm, {hardware_, stream, workspace_.get()});
    }
  });
  return [watch, calls = calls_] { return watch() / calls; };
}

}  // namespace gemm8::impl
