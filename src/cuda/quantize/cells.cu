// The quantizers that need no whole row: static, by group, by block, and the two passes by tensor.
#include <algorithm>

#include "cuda/common/dependency.cuh"
#include "cuda/common/launch.hpp"
#include "cuda/quantize/strip.cuh"
#include "numeric/divisor.hpp"

namespace gemm8::impl::gpu {
namespace {

constexpr int kCellThreads = 128;
constexpr int kBlockThreads = 512;
constexpr int kMaximaThreads = 1024;
constexpr int kMaximaStrips = 2;

Divisor strips_per_row(const Matrix& x) { return Divisor(round_up(x.cols, kCell) / kStripLength); }

template <Type kType, bool kDense = true>
__device__ __forceinline__ Spot locate(const Matrix& x, const Divisor& strips_per_row, int64_t index) {
  // The bound keeps the row of a thread beyond the matrix from overflowing.
  const Place place = strips_per_row.split(min(index, x.rows * strips_per_row.value()));
  return Strip<kType, kDense>::locate(x, place.row, place.piece);
}

struct Cells {
  Divisor strips_per_row;
  Maxima maxima;
  Quantization problem;
};

// A thread takes one strip. The bound on blocks leaves registers enough to have x and `up` under way together.
template <Type kType, bool kSiluMul, bool kDense = true>
__global__ void __launch_bounds__(kCellThreads, kSiluMul ? 9 : 0) cells_kernel(const __grid_constant__ Cells cells) {
  let_next_kernel_start();
  const Quantization& problem = cells.problem;
  const bool by_tensor = cells.maxima.count > 0;
  // A second pass starts where the first one ended, with what is still in the cache.
  const int64_t block = by_tensor ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const Spot spot = locate<kType, kDense>(problem.x, cells.strips_per_row, block * kCellThreads + threadIdx.x);
  wait_for_earlier_kernels();

  Strip<kType, kDense> strip;
  strip.load(problem.x, spot);
  if constexpr (kSiluMul) {
    Strip<kType> up;
    up.load(problem.up, spot);
    strip.silu_mul(up);
  }
  const float scale = by_tensor ? tensor_scale(problem, cells.maxima) : strip.cell_scale(problem, spot);
  strip.encode(Quotient(scale), problem.codes, spot);
}

struct Blocks {
  Divisor blocks_per_row;
  Quantization problem;
};

// A block of threads takes a block of x.
template <Type kType>
__global__ void __launch_bounds__(kBlockThreads) blocks_kernel(const __grid_constant__ Blocks blocks) {
  constexpr int kRowsAtOnce = kBlockThreads / kCellLanes;
  constexpr int kStrips = kCell / kRowsAtOnce;
  let_next_kernel_start();
  const Quantization& problem = blocks.problem;
  const Place place = blocks.blocks_per_row.split(blockIdx.x);
  const auto spot = [&](int strip) {
    return Strip<kType>::locate(problem.x, place.row * kCell + strip * kRowsAtOnce + threadIdx.x / kCellLanes,
                                place.piece * kCellLanes + threadIdx.x % kCellLanes);
  };
  wait_for_earlier_kernels();

  Strip<kType> strips[kStrips];
#pragma unroll
  for (int i = 0; i < kStrips; ++i) strips[i].load(problem.x, spot(i));
  uint32_t largest = 0;
#pragma unroll
  for (const auto& strip : strips) largest = max(largest, strip.largest());
  const float scale = problem.scale_for(__uint_as_float(team_max(largest, kBlockThreads)));
  if (threadIdx.x == 0) problem.scales.at(place.row * kCell, place.piece) = scale;
  const Quotient quotient(scale);
#pragma unroll
  for (int i = 0; i < kStrips; ++i) strips[i].encode(quotient, problem.codes, spot(i));
}

struct Search {
  Divisor strips_per_row;
  Maxima maxima;
  Matrix x;
};

template <Type kType>
__global__ void __launch_bounds__(kMaximaThreads) maxima_kernel(const __grid_constant__ Search search) {
  constexpr int64_t kAtOnce = kMaximaThreads * kMaximaStrips;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int64_t count = search.x.rows * search.strips_per_row.value();
  uint32_t largest = 0;
  for (int64_t first = blockIdx.x * kAtOnce + threadIdx.x; first < count; first += gridDim.x * kAtOnce) {
    Strip<kType> strips[kMaximaStrips];
#pragma unroll
    for (int i = 0; i < kMaximaStrips; ++i) {
      strips[i].load(search.x, locate<kType>(search.x, search.strips_per_row, first + i * kMaximaThreads));
    }
#pragma unroll
    for (const auto& strip : strips) largest = max(largest, strip.largest());
  }
  largest = team_max(largest, kMaximaThreads);
  if (threadIdx.x == 0) search.maxima.bits[blockIdx.x] = largest;
}

}  // namespace

void quantize_cells(const Quantization& problem, const Maxima& maxima, const Context& context) {
  const Cells cells{strips_per_row(problem.x), maxima, problem};
  const auto kernel = with_float_type(problem.x.type, [&](auto type) {
    if (!is_dense(problem)) return cells_kernel<type(), false, false>;
    return problem.producer == Producer::kSiluMul ? cells_kernel<type(), true> : cells_kernel<type(), false>;
  });
  const dim3 blocks(ceil_div(problem.x.rows * cells.strips_per_row.value(), kCellThreads));
  launch(kernel, {.blocks = blocks, .threads = kCellThreads, .among_products = is_small(problem.x)}, context, cells);
}

void quantize_blocks(const Quantization& problem, const Context& context) {
  const int64_t across = ceil_div(problem.x.cols, kCell);
  const auto kernel = with_float_type(problem.x.type, [](auto type) { return blocks_kernel<type()>; });
  launch(kernel, {dim3(ceil_div(problem.x.rows, kCell) * across), kBlockThreads}, context,
         Blocks{Divisor(across), problem});
}

Maxima find_maxima(const Matrix& x, const Context& context) {
  const Divisor per_row = strips_per_row(x);
  const int64_t blocks = ceil_div(x.rows * per_row.value(), kMaximaThreads * kMaximaStrips);
  const Maxima maxima{reinterpret_cast<uint32_t*>(context.workspace),
                      static_cast<int>(std::min<int64_t>(blocks, Maxima::kMost))};
  const auto kernel = with_float_type(x.type, [](auto type) { return maxima_kernel<type()>; });
  launch(kernel, {.blocks = dim3(maxima.count), .threads = kMaximaThreads, .among_products = is_small(x)}, context,
         Search{per_row, maxima, x});
  return maxima;
}

}  // namespace gemm8::impl::gpu
