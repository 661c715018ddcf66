// The quantizers and their producers. A row is widened to fp32 a run at a time, so no width needs an allocation.
#include <algorithm>
#include <array>
#include <atomic>

#include "cpu/common/spans.hpp"
#include "cpu/common/threads.hpp"

namespace gemm8::impl::cpu {
namespace {

constexpr int64_t kRun = 128 * int64_t{kScaleBlock};  // the rows of most models fit, and are then read only once
constexpr int64_t kPiece = 8 * int64_t{kScaleBlock};  // what a producer's steps take at a time
constexpr double kElementsPerMicrosecond = 2000;

using Piece = std::array<float, kPiece>;

// The values that one row is quantized from: x, or what the producer makes of it.
class Row {
 public:
  // For RMSNorm this reads the whole row, and writes the sum.
  Row(const Quantization& problem, const Spans& spans, int64_t row)
      : problem_(problem), spans_(spans), row_(row), source_(&problem.x) {
    if (problem.prologue == Prologue::kRmsNorm) prepare_norm();
  }

  int64_t run_length(int64_t col) const { return std::min(kRun, problem_.x.cols - col); }

  // The run that starts at `col`; valid until another is asked for.
  const float* run(int64_t col) {
    if (col == held_) return values_.data();
    held_ = col;
    const int64_t length = run_length(col);
    spans_.load(*source_, row_, col, length, values_.data());
    for (int64_t first = 0; problem_.prologue != Prologue::kNone && first < length; first += kPiece) {
      produce(&values_[first], col + first, std::min(kPiece, length - first));
    }
    return values_.data();
  }

 private:
  void round_to_input_type(float* values, int64_t count) const {
    if (problem_.x.type == Type::kFloat32) return;
    alignas(64) std::array<uint16_t, kPiece> bits;
    const Matrix narrow{bits.data(), problem_.x.type, 1, count, kPiece, 1};
    spans_.store(values, narrow, 0, 0, count);
    spans_.load(narrow, 0, 0, count, values);
  }

  void prepare_norm() {
    const int64_t cols = problem_.x.cols;
    const bool has_residual = problem_.norm.adds();
    if (has_residual) source_ = &problem_.norm.sum;
    std::array<double, 8> squares{};
    for (int64_t col = 0; col < cols; col += kPiece) {
      const int64_t count = std::min(kPiece, cols - col);
      alignas(64) Piece h{};
      spans_.load(problem_.x, row_, col, count, h.data());
      if (has_residual) {
        spans_.load(problem_.norm.residual, row_, col, count, values_.data());
        for (int64_t i = 0; i < count; ++i) h[i] += values_[i];
        spans_.store(h.data(), *source_, row_, col, count);
        spans_.load(*source_, row_, col, count, h.data());
      }
      for (int64_t i = 0; i < count; i += std::ssize(squares)) {
        for (size_t lane = 0; lane < squares.size(); ++lane) squares[lane] += double{h[i + lane]} * h[i + lane];
      }
    }
    double sum = 0;
    for (const double lane : squares) sum += lane;
    inverse_rms_ = static_cast<float>(1 / std::sqrt(sum / static_cast<double>(cols) + problem_.norm.epsilon));
  }

  void produce(float* values, int64_t col, int64_t count) const {
    alignas(64) Piece factors;
    if (problem_.prologue == Prologue::kRmsNorm) {
      const Vector& weight = problem_.norm.weight;
      spans_.load(Matrix{weight.data, weight.type, 1, problem_.x.cols, 0, weight.stride}, 0, col, count,
                  factors.data());
      for (int64_t i = 0; i < count; ++i) values[i] *= inverse_rms_;
    } else {
      spans_.load(problem_.up, row_, col, count, factors.data());
      const SigmoidUnit unit(problem_.activation);
      for (int64_t i = 0; i < count; ++i) values[i] = unit(values[i]);
    }
    if (const float offset = problem_.norm.offset; offset != 0) {
      for (int64_t i = 0; i < count; ++i) factors[i] += offset;
    } else {
      round_to_input_type(values, count);
    }
    for (int64_t i = 0; i < count; ++i) values[i] *= factors[i];
    round_to_input_type(values, count);
    if (problem_.normalized.type != Type::kAbsent) spans_.store(values, problem_.normalized, row_, col, count);
  }

  const Quantization& problem_;
  const Spans& spans_;
  int64_t row_;
  const Matrix* source_;
  float inverse_rms_ = 0;
  int64_t held_ = -1;
  alignas(64) std::array<float, kRun> values_;
};

class Quantizer {
 public:
  Quantizer(const Quantization& problem, const Spans& spans)
      : problem_(problem),
        spans_(spans),
        runs_(ceil_div(problem.x.cols, kRun)),
        microseconds_(static_cast<double>(problem.x.rows * problem.x.cols) / kElementsPerMicrosecond) {}

  void run() const {
    if (finds(Granularity::kTensor)) find_tensor_scale();
    if (finds(Granularity::kBlock)) find_block_scales();
    if (finds(Granularity::kRow) || problem_.prologue == Prologue::kRmsNorm) {
      parallel_for(problem_.x.rows, microseconds_, [&](int64_t row) { encode(row, 0, problem_.x.cols); });
    } else {
      for_each_run([&](int64_t row, int64_t col) { encode(row, col, col + 1); });
    }
  }

 private:
  bool finds(Granularity granularity) const { return problem_.dynamic && problem_.scales.granularity == granularity; }

  void set_scale(int64_t row, int64_t group, uint32_t amax) const {
    problem_.scales.at(row, group) = problem_.scale_for(bit_cast<float>(amax));
  }

  template <class Work>
  void for_each_run(const Work& work) const {
    parallel_for(problem_.x.rows * runs_, microseconds_,
                 [&](int64_t task) { work(task / runs_, task % runs_ * kRun); });
  }

  void find_tensor_scale() const {
    std::atomic<uint32_t> amax{0};
    for_each_run([&](int64_t row, int64_t col) {
      Row values(problem_, spans_, row);
      const uint32_t found = spans_.largest(values.run(col), values.run_length(col));
      uint32_t known = amax;
      while (known < found && !amax.compare_exchange_weak(known, found)) {
      }
    });
    set_scale(0, 0, amax);
  }

  void find_block_scales() const {
    const Matrix& x = problem_.x;
    const int64_t pieces = ceil_div(x.cols, kPiece);
    parallel_for(ceil_div(x.rows, kScaleBlock) * pieces, microseconds_, [&](int64_t task) {
      const int64_t top = task / pieces * kScaleBlock;
      const int64_t col = task % pieces * kPiece;
      const int64_t count = std::min(kPiece, x.cols - col);
      const int64_t groups = ceil_div(count, kScaleBlock);
      std::array<uint32_t, kPiece / kScaleBlock> amax{};
      alignas(64) Piece values{};
      for (int64_t row = top; row < std::min(top + kScaleBlock, x.rows); ++row) {
        spans_.load(x, row, col, count, values.data());
        for (int64_t group = 0; group < groups; ++group) {
          amax[group] = std::max(amax[group], spans_.largest(&values[group * kScaleBlock], kScaleBlock));
        }
      }
      for (int64_t group = 0; group < groups; ++group) set_scale(top, col / kScaleBlock + group, amax[group]);
    });
  }

  // Encodes the runs of a row that start in begin .. end - 1.
  void encode(int64_t row, int64_t begin, int64_t end) const {
    Row values(problem_, spans_, row);
    if (problem_.has_zero_points()) return encode_asymmetric(values, row, begin, end);
    if (finds(Granularity::kRow)) {
      uint32_t amax = 0;
      for (int64_t col = begin; col < end; col += kRun) {
        amax = std::max(amax, spans_.largest(values.run(col), values.run_length(col)));
      }
      set_scale(row, 0, amax);
    }
    const int64_t cell = problem_.scales.block_scaled() ? kScaleBlock : kPrefetchedPart;
    for (int64_t col = begin; col < end; col += kRun) {
      const float* run = values.run(col);
      for (int64_t first = 0, length = values.run_length(col); first < length; first += cell) {
        const int64_t count = std::min(cell, length - first);
        const int64_t group = (col + first) / kScaleBlock;
        prefetch_run(problem_.x, row + 1, col + first, count);
        if (finds(Granularity::kGroup)) set_scale(row, group, spans_.largest(run + first, count));
        spans_.encode(run + first, problem_.scales.at(row, group), problem_.codes, row, col + first, count);
      }
    }
  }

  void encode_asymmetric(Row& values, int64_t row, int64_t begin, int64_t end) const {
    float& scale = problem_.scales.at(row);
    int32_t& zero_point = problem_.zero_points.int32_at(row);
    if (problem_.dynamic) {
      ValueRange range;
      for (int64_t col = begin; col < end; col += kRun) {
        range = spans_.widen_range(range, values.run(col), values.run_length(col));
      }
      const AffineMap map = dynamic_map(range, most_steps(problem_.x.cols), problem_.limit(), problem_.min_scale);
      scale = map.scale;
      zero_point = map.zero_point;
    }
    alignas(64) Piece codes;
    for (int64_t col = begin; col < end; col += kRun) {
      const float* run = values.run(col);
      for (int64_t first = 0, length = values.run_length(col); first < length; first += kPiece) {
        const int64_t count = std::min(kPiece, length - first);
        prefetch_run(problem_.x, row + 1, col + first, count);
        spans_.apply_map(run + first, {scale, zero_point}, count, codes.data());
        spans_.encode(codes.data(), 1, problem_.codes, row, col + first, count);
      }
    }
  }

  const Quantization& problem_;
  const Spans& spans_;
  int64_t runs_;
  double microseconds_;
};

}  // namespace

void quantize(const Quantization& problem, const Spans& spans) { Quantizer(problem, spans).run(); }

}  // namespace gemm8::impl::cpu
