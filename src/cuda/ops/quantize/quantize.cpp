// Which kernels quantize a problem.
#include "cuda/ops/operators.hpp"
#include "cuda/ops/quantize/kernels.hpp"

namespace gemm8::impl::gpu {
namespace {

// Up to here one block finds a tensor's scale sooner than a second launch could.
constexpr int64_t kSmallTensor = 32768;

bool finds(const Quantization& problem, Granularity granularity) {
  return problem.dynamic && problem.scales.granularity == granularity;
}

bool suits_fragments(const Quantization& problem) {
  if (problem.prologue != Prologue::kNone) return is_dense(problem);
  return problem.x.rows > 0 && problem.x.cols > 0 && problem.x.col_stride == 1 && problem.codes.col_stride == 1;
}

bool has_no_gaps(const Matrix& matrix) { return matrix.rows == 1 || matrix.row_stride == matrix.cols; }

void quantize_by_tensor(Quantization problem, const Context& context) {
  if (!suits_fragments(problem)) return quantize_strided(problem, find_strided_maxima(problem.x, context), context);
  const int64_t elements = problem.x.rows * problem.x.cols;
  if (elements > kSmallTensor || !has_no_gaps(problem.x) || !has_no_gaps(problem.codes)) {
    return quantize_cells(problem, (is_dense(problem) ? find_maxima : find_strided_maxima)(problem.x, context),
                          context);
  }
  problem.x.rows = problem.codes.rows = 1;
  problem.x.cols = problem.codes.cols = elements;
  quantize_rows(problem, context);
}

}  // namespace

bool is_dense(const Quantization& problem) {
  const auto absent_or_aligned = [](const Matrix& matrix) {
    return matrix.type == Type::kAbsent || matrix.has_aligned_rows();
  };
  const Matrix& x = problem.x;
  const Vector& weight = problem.norm.weight;
  const int width = 16 / bytes_of(x.type);
  return x.rows > 0 && x.cols > 0 && x.cols % width == 0 && x.has_aligned_rows() &&
         problem.codes.has_aligned_rows(width) && absent_or_aligned(problem.up) &&
         absent_or_aligned(problem.norm.residual) && absent_or_aligned(problem.norm.sum) &&
         (weight.type == Type::kAbsent || (weight.stride == 1 && is_aligned(weight.data, 16)));
}

size_t quantize_workspace_bytes(const Quantization& problem) {
  return finds(problem, Granularity::kTensor) ? Maxima::kMost * sizeof(uint32_t) : 0;
}

void quantize(const Quantization& problem, const Context& context) {
  if (finds(problem, Granularity::kTensor)) return quantize_by_tensor(problem, context);
  if (problem.has_zero_points()) {
    if (problem.prologue == Prologue::kNone && is_dense(problem) && problem.x.cols <= longest_held_row(problem)) {
      return quantize_rows(problem, context);
    }
  } else if (finds(problem, Granularity::kBlock)) {
    if (is_dense(problem)) return quantize_blocks(problem, context);
  } else if (suits_fragments(problem)) {
    if (!needs_whole_rows(problem)) return quantize_cells(problem, {}, context);
    if (problem.x.cols <= longest_held_row(problem)) return quantize_rows(problem, context);
  }
  quantize_strided(problem, {}, context);
}

}  // namespace gemm8::impl::gpu
