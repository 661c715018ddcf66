// The quantizer for any strides, alignment and length, an element at a time. It reads a row once for each step.
#include <algorithm>

#include "cuda/device/convert.cuh"
#include "cuda/device/dependency.cuh"
#include "cuda/host/launch.hpp"
#include "cuda/ops/quantize/quotient.hpp"
#include "cuda/ops/quantize/steps.cuh"
#include "numeric/divisor.hpp"

namespace gemm8::impl::gpu {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kPerLane = kScaleBlock / 32;

// A lane's part of one cell of a row, which a warp takes. Beyond the row's end it holds zeros.
class Cell {
 public:
  __device__ __forceinline__ Cell(const Matrix& matrix, int64_t row, int64_t group)
      : row_(row), col_(group * kScaleBlock + threadIdx.x % 32) {
    uint32_t bits[kPerLane] = {};
    for_each(matrix,
             [&](int i, int64_t col) { bits[i] = load_float_bits(matrix.data, matrix.type, matrix.offset(row, col)); });
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) values_[i] = from_float_bits(bits[i], matrix.type);
  }

  // Each value becomes function(value, the other's), rounded to `type`.
  template <class Function>
  __device__ __forceinline__ void update(Type type, const Cell& other, const Function& function) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) values_[i] = rounded(function(values_[i], other.values_[i]), type);
  }

  __device__ __forceinline__ uint32_t largest() const {
    uint32_t bits = 0;
#pragma unroll
    for (const float value : values_) bits = max(bits, magnitude_bits(value));
    return bits;
  }

  __device__ __forceinline__ void widen_range(ValueRange& range, const Matrix& matrix) const {
    for_each(matrix, [&](int i, int64_t /*col*/) { range.add(values_[i]); });
  }

  __device__ __forceinline__ float sum_of_squares() const {
    float sum = 0;
#pragma unroll
    for (const float value : values_) sum = fmaf(value, value, sum);
    return sum;
  }

  template <class Function>
  __device__ __forceinline__ void store(const Matrix& matrix, const Function& function) const {
    for_each(matrix, [&](int i, int64_t col) { matrix.set(row_, col, function(values_[i])); });
  }

  static __device__ __forceinline__ float rounded(float value, Type type) {
    if (type == Type::kFloat32) return value;
    return type == Type::kFloat16 ? from_float16(to_float16(value)) : from_bfloat16(to_bfloat16(value));
  }

 private:
  template <class Work>
  __device__ __forceinline__ void for_each(const Matrix& matrix, const Work& work) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (col_ + 32 * i < matrix.cols) work(i, col_ + 32 * i);
    }
  }

  int64_t row_;
  int64_t col_;
  float values_[kPerLane];
};

// Writes the sum, and gives the factor that normalizes the row.
__device__ __forceinline__ float prepare_norm(const Quantization& problem, int64_t row) {
  float sum = 0;
  for (int64_t group = threadIdx.x / 32; group * kScaleBlock < problem.x.cols; group += blockDim.x / 32) {
    Cell cell(problem.x, row, group);
    if (problem.norm.adds()) {
      cell.update(problem.x.type, Cell(problem.norm.residual, row, group), [](float x, float y) { return x + y; });
      cell.store(problem.norm.sum, [](float h) { return h; });
    }
    sum += cell.sum_of_squares();
  }
  return inverse_rms(problem, team_sum(sum, blockDim.x));
}

// A thread reads back only the part of the sum that it wrote itself.
__device__ __forceinline__ Cell produce(const Quantization& problem, int64_t row, int64_t group, float norm_factor) {
  const Type type = problem.x.type;
  Cell cell(problem.norm.adds() ? problem.norm.sum : problem.x, row, group);
  if (problem.prologue == Prologue::kRmsNorm) {
    const Matrix weight{problem.norm.weight.data, type, 1, problem.x.cols, 0, problem.norm.weight.stride};
    cell.update(type, Cell(weight, row, group), [&, offset = problem.norm.offset](float h, float factor) {
      return offset == 0 ? Cell::rounded(h * norm_factor, type) * factor : h * norm_factor * (offset + factor);
    });
    if (problem.normalized.type != Type::kAbsent) cell.store(problem.normalized, [](float value) { return value; });
  } else if (problem.prologue == Prologue::kGate) {
    cell.update(type, Cell(problem.up, row, group),
                [&](float x, float up) { return Cell::rounded(SigmoidUnit(problem.activation)(x), type) * up; });
  }
  return cell;
}

__device__ __forceinline__ void encode_asymmetric(const Quantization& problem, int64_t row, float norm_factor) {
  const int warps = blockDim.x / 32;
  const int64_t first = blockIdx.y * warps + threadIdx.x / 32;
  ValueRange range;
  for (int64_t group = first; problem.dynamic && group * kScaleBlock < problem.x.cols; group += warps) {
    produce(problem, row, group, norm_factor).widen_range(range, problem.x);
  }
  const AffineMap map = problem.dynamic ? dynamic_map(team_range(range, blockDim.x), most_steps(problem.x.cols),
                                                      problem.limit(), problem.min_scale)
                                        : static_map(problem, row);
  if (problem.dynamic && threadIdx.x == 0) record_map(problem, row, map);
  const ShiftedQuotient quotient(map);
  for (int64_t group = first; group * kScaleBlock < problem.x.cols; group += gridDim.y * warps) {
    produce(problem, row, group, norm_factor).store(problem.codes, [&](float value) { return quotient.of(value); });
  }
}

struct Strided {
  Maxima maxima;
  Quantization problem;
};

// A block takes a row. If no step needs the whole of it, the blocks along y share it.
__global__ void __launch_bounds__(kMostThreads) strided_kernel(const __grid_constant__ Strided strided) {
  let_gemm_start();
  wait_for_earlier_kernels();
  const Quantization& problem = strided.problem;
  const auto finds = [&](Granularity wanted) { return problem.dynamic && problem.scales.granularity == wanted; };
  const int64_t row = blockIdx.x;
  const int warps = blockDim.x / 32;
  const int64_t first = blockIdx.y * warps + threadIdx.x / 32;

  float scale = finds(Granularity::kTensor) ? tensor_scale(problem, strided.maxima) : 0;
  if (row >= problem.x.rows) return;
  const float norm_factor = problem.prologue == Prologue::kRmsNorm ? prepare_norm(problem, row) : 0;
  if (problem.has_zero_points()) return encode_asymmetric(problem, row, norm_factor);
  if (finds(Granularity::kRow)) {
    uint32_t largest = 0;
    for (int64_t group = first; group * kScaleBlock < problem.x.cols; group += warps) {
      largest = max(largest, produce(problem, row, group, norm_factor).largest());
    }
    scale = problem.scale_for(__uint_as_float(team_max(largest, blockDim.x)));
    if (threadIdx.x == 0) problem.scales.at(row) = scale;
  }
  for (int64_t group = first; group * kScaleBlock < problem.x.cols; group += gridDim.y * warps) {
    const Cell cell = produce(problem, row, group, norm_factor);
    if (finds(Granularity::kGroup)) {
      scale = problem.scale_for(__uint_as_float(lanes_max(cell.largest(), 32)));
      if (threadIdx.x % 32 == 0) problem.scales.at(row, group) = scale;
    } else if (!problem.dynamic || finds(Granularity::kBlock)) {
      scale = problem.scales.at(row, group);
    }
    cell.store(problem.codes, [quotient = Quotient(scale)](float value) { return quotient.of(value); });
  }
}

__global__ void __launch_bounds__(kMostThreads) block_scales_kernel(const __grid_constant__ Quantization problem) {
  let_gemm_start();
  wait_for_earlier_kernels();
  const int64_t across = ceil_div(problem.x.cols, kScaleBlock);
  const int64_t top = blockIdx.x / across * kScaleBlock;
  const int64_t group = blockIdx.x % across;
  uint32_t largest = 0;
  for (int64_t row = top + threadIdx.x / 32; row < min(top + kScaleBlock, problem.x.rows); row += kMostThreads / 32) {
    largest = max(largest, Cell(problem.x, row, group).largest());
  }
  largest = team_max(largest, kMostThreads);
  if (threadIdx.x == 0) problem.scales.at(top, group) = problem.scale_for(__uint_as_float(largest));
}

struct Search {
  Divisor cells_per_row;
  int64_t cells;
  Maxima maxima;
  Matrix x;
};

__global__ void __launch_bounds__(kMostThreads) strided_maxima_kernel(const __grid_constant__ Search search) {
  constexpr int kWarps = kMostThreads / 32;
  let_gemm_start();
  wait_for_earlier_kernels();
  uint32_t largest = 0;
  for (int64_t index = blockIdx.x * kWarps + threadIdx.x / 32; index < search.cells; index += gridDim.x * kWarps) {
    const Place place = search.cells_per_row.split(index);
    largest = max(largest, Cell(search.x, place.row, place.piece).largest());
  }
  largest = team_max(largest, kMostThreads);
  if (threadIdx.x == 0) search.maxima.bits[blockIdx.x] = largest;
}

}  // namespace

Maxima find_strided_maxima(const Matrix& x, const Context& context) {
  const int64_t across = ceil_div(x.cols, kScaleBlock);
  const int64_t cells = x.rows * across;
  if (cells == 0) return {};
  const Maxima maxima{reinterpret_cast<uint32_t*>(context.workspace),
                      static_cast<int>(std::min<int64_t>(ceil_div(cells, kMostThreads / 32), Maxima::kMost))};
  launch(strided_maxima_kernel, {dim3(maxima.count), kMostThreads}, context, Search{Divisor(across), cells, maxima, x});
  return maxima;
}

void quantize_strided(const Quantization& problem, const Maxima& maxima, const Context& context) {
  const Matrix& x = problem.x;
  const int64_t across = ceil_div(x.cols, kScaleBlock);
  if (problem.dynamic && problem.scales.granularity == Granularity::kBlock) {
    launch(block_scales_kernel, {dim3(ceil_div(x.rows, kScaleBlock) * across), kMostThreads}, context, problem);
  }
  const int64_t warps = std::clamp<int64_t>(ceil_div(across, 2), 1, kMostThreads / 32);
  const int64_t shares = needs_whole_rows(problem) ? 1 : std::clamp<int64_t>(across / (4 * warps), 1, 1024);
  launch(strided_kernel, {dim3(std::max<int64_t>(x.rows, 1), shares), static_cast<int>(32 * warps)}, context,
         Strided{maxima, problem});
}

}  // namespace gemm8::impl::gpu
