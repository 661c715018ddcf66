// The quantizers that need no whole row: static, by group, by block, and the two passes by tensor.
#include <algorithm>

#include "cuda/device/dependency.cuh"
#include "cuda/host/launch.hpp"
#include "cuda/ops/quantize/fragment.cuh"
#include "numeric/divisor.hpp"

namespace gemm8::impl::gpu {
namespace {

constexpr int kCellThreads = 128;
constexpr int kBlockThreads = 512;
constexpr int kMaximaThreads = 1024;
constexpr int kMaximaFragments = 2;

Divisor fragments_per_row(const Matrix& x) { return Divisor(round_up(x.cols, kScaleBlock) / kFragmentLength); }

template <Type kType, bool kDense = true>
__device__ __forceinline__ Spot locate(const Matrix& x, const Divisor& fragments_per_row, int64_t index) {
  // The bound keeps the row of a thread beyond the matrix from overflowing.
  const Place place = fragments_per_row.split(min(index, x.rows * fragments_per_row.value()));
  return Fragment<kType, kDense>::locate(x, place.row, place.piece);
}

struct Cells {
  Divisor fragments_per_row;
  Maxima maxima;
  Quantization problem;
};

// A thread takes one fragment. The bound on blocks leaves registers enough to have x and `up` under way together.
template <Type kType, bool kGates, bool kDense = true>
__global__ void __launch_bounds__(kCellThreads, kGates ? 9 : 0) cells_kernel(const __grid_constant__ Cells cells) {
  let_gemm_start();
  const Quantization& problem = cells.problem;
  const bool by_tensor = cells.maxima.count > 0;
  // A second pass starts where the first one ended, with what is still in the cache.
  const int64_t block = by_tensor ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const Spot spot = locate<kType, kDense>(problem.x, cells.fragments_per_row, block * kCellThreads + threadIdx.x);
  wait_for_earlier_kernels();

  Fragment<kType, kDense> fragment;
  fragment.load(problem.x, spot);
  if constexpr (kGates) {
    Fragment<kType> up;
    up.load(problem.up, spot);
    fragment.produce(SigmoidUnit(problem.activation), up);
  }
  const float scale = by_tensor ? tensor_scale(problem, cells.maxima) : fragment.cell_scale(problem, spot);
  fragment.encode(Quotient(scale), problem.codes, spot);
}

struct Blocks {
  Divisor blocks_per_row;
  Quantization problem;
};

// A block of threads takes a block of x.
template <Type kType>
__global__ void __launch_bounds__(kBlockThreads) blocks_kernel(const __grid_constant__ Blocks blocks) {
  constexpr int kRowsAtOnce = kBlockThreads / kGroupLanes;
  constexpr int kFragments = kScaleBlock / kRowsAtOnce;
  let_gemm_start();
  const Quantization& problem = blocks.problem;
  const Place place = blocks.blocks_per_row.split(blockIdx.x);
  const auto spot = [&](int fragment) {
    return Fragment<kType>::locate(problem.x,
                                   place.row * kScaleBlock + fragment * kRowsAtOnce + threadIdx.x / kGroupLanes,
                                   place.piece * kGroupLanes + threadIdx.x % kGroupLanes);
  };
  wait_for_earlier_kernels();

  Fragment<kType> fragments[kFragments];
#pragma unroll
  for (int i = 0; i < kFragments; ++i) fragments[i].load(problem.x, spot(i));
  uint32_t largest = 0;
#pragma unroll
  for (const auto& fragment : fragments) largest = max(largest, fragment.largest());
  const float scale = problem.scale_for(__uint_as_float(team_max(largest, kBlockThreads)));
  if (threadIdx.x == 0) problem.scales.at(place.row * kScaleBlock, place.piece) = scale;
  const Quotient quotient(scale);
#pragma unroll
  for (int i = 0; i < kFragments; ++i) fragments[i].encode(quotient, problem.codes, spot(i));
}

struct Search {
  Divisor fragments_per_row;
  Maxima maxima;
  Matrix x;
};

template <Type kType>
__global__ void __launch_bounds__(kMaximaThreads) maxima_kernel(const __grid_constant__ Search search) {
  constexpr int64_t kAtOnce = kMaximaThreads * kMaximaFragments;
  let_gemm_start();
  wait_for_earlier_kernels();
  const int64_t count = search.x.rows * search.fragments_per_row.value();
  uint32_t largest = 0;
  for (int64_t first = blockIdx.x * kAtOnce + threadIdx.x; first < count; first += gridDim.x * kAtOnce) {
    Fragment<kType> fragments[kMaximaFragments];
#pragma unroll
    for (int i = 0; i < kMaximaFragments; ++i) {
      fragments[i].load(search.x, locate<kType>(search.x, search.fragments_per_row, first + i * kMaximaThreads));
    }
#pragma unroll
    for (const auto& fragment : fragments) largest = max(largest, fragment.largest());
  }
  largest = team_max(largest, kMaximaThreads);
  if (threadIdx.x == 0) search.maxima.bits[blockIdx.x] = largest;
}

}  // namespace

void quantize_cells(const Quantization& problem, const Maxima& maxima, const Context& context) {
  const Cells cells{fragments_per_row(problem.x), maxima, problem};
  const auto kernel = with_float_type(problem.x.type, [&](auto type) {
    if (!is_dense(problem)) return cells_kernel<type(), false, false>;
    return problem.prologue == Prologue::kGate ? cells_kernel<type(), true> : cells_kernel<type(), false>;
  });
  const dim3 blocks(ceil_div(problem.x.rows * cells.fragments_per_row.value(), kCellThreads));
  launch(kernel, {.blocks = blocks, .threads = kCellThreads, .among_gemms = is_small(problem.x)}, context, cells);
}

void quantize_blocks(const Quantization& problem, const Context& context) {
  const int64_t across = ceil_div(problem.x.cols, kScaleBlock);
  const auto kernel = with_float_type(problem.x.type, [](auto type) { return blocks_kernel<type()>; });
  launch(kernel, {dim3(ceil_div(problem.x.rows, kScaleBlock) * across), kBlockThreads}, context,
         Blocks{Divisor(across), problem});
}

Maxima find_maxima(const Matrix& x, const Context& context) {
  const Divisor per_row = fragments_per_row(x);
  const int64_t blocks = ceil_div(x.rows * per_row.value(), kMaximaThreads * kMaximaFragments);
  const Maxima maxima{reinterpret_cast<uint32_t*>(context.workspace),
                      static_cast<int>(std::min<int64_t>(blocks, Maxima::kMost))};
  const auto kernel = with_float_type(x.type, [](auto type) { return maxima_kernel<type()>; });
  launch(kernel, {.blocks = dim3(maxima.count), .threads = kMaximaThreads, .among_gemms = is_small(x)}, context,
         Search{per_row, maxima, x});
  return maxima;
}

}  // namespace gemm8::impl::gpu
