// Embedding and dequantizing: rows of a table, converted on their way to the result.
#include <algorithm>
#include <bit>

#include "cuda/device/convert.cuh"
#include "cuda/device/dependency.cuh"
#include "cuda/host/launch.hpp"
#include "cuda/ops/operators.hpp"
#include "numeric/divisor.hpp"

namespace gemm8::impl::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kPiecesPerThread = 4;

// A piece is 16 bytes of the wider side.
__host__ __device__ constexpr int piece_width(Type from, Type to) {
  return 16 / std::max(bytes_of(from), bytes_of(to));
}

// A team of lanes takes a span of one row, so that a thread reads one id for all its pieces.
struct Spans {
  Divisor spans_per_row;
  int64_t count;
  int team_shift;
  Lookup problem;
};

struct Share {
  int64_t row;
  int first_piece;
  int step;
};

// The next kernel is let in only after the wait. Else a row of lookups would queue up in the slots that happen to be
// free, and each would crowd onto a few multiprocessors.
__device__ __forceinline__ bool begin_share(const Spans& spans, Share& share) {
  const int64_t span = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> spans.team_shift;
  const Place place = spans.spans_per_row.split(span);
  const int team = 1 << spans.team_shift;
  share = {place.row, place.piece * team * kPiecesPerThread + static_cast<int>(threadIdx.x & (team - 1)), team};
  wait_for_earlier_kernels();
  let_next_kernel_start();
  return span < spans.count;
}

template <Type kFrom, Type kTo, int kWidth = piece_width(kFrom, kTo)>
__device__ __forceinline__ auto convert(Bytes<kWidth * bytes_of(kFrom)> piece, float scale) {
  if constexpr (kFrom == kTo) {
    return piece;
  } else {
    PairOf<kTo> results[kWidth / 2];
    std::conditional_t<is_code(kFrom), uint32_t[kWidth / 4], PairOf<kFrom>[kWidth / 2]> parts;
    memcpy(parts, &piece, sizeof piece);
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      if constexpr (is_code(kFrom)) {
        const float2 values = from_codes<kFrom>(parts[i / 2], i % 2);
        results[i] = narrow<kTo>(values.x * scale, values.y * scale);
      } else {
        results[i] = narrow<kTo>(widen(parts[i]).x, widen(parts[i]).y);
      }
    }
    Bytes<sizeof results> bytes;
    memcpy(&bytes, results, sizeof bytes);
    return bytes;
  }
}

template <Type kFrom, Type kTo>
__global__ void __launch_bounds__(kThreads) dense_lookup_kernel(const __grid_constant__ Spans spans) {
  constexpr int kWidth = piece_width(kFrom, kTo);
  using Source = Bytes<kWidth * bytes_of(kFrom)>;
  using Target = Bytes<kWidth * bytes_of(kTo)>;
  const Lookup& problem = spans.problem;
  Share share;
  if (!begin_share(spans, share)) return;

  const int64_t row = problem.source_row(share.row);
  const int end = static_cast<int>(problem.out.cols) / kWidth;
  const Source* source = static_cast<const Source*>(problem.table.data) + row * (problem.table.row_stride / kWidth);
  Target* target = static_cast<Target*>(problem.out.data) + share.row * (problem.out.row_stride / kWidth);
  Source pieces[kPiecesPerThread] = {};
  float scales[kPiecesPerThread] = {};
#pragma unroll
  for (int i = 0; i < kPiecesPerThread; ++i) {
    const int piece = share.first_piece + i * share.step;
    if (row < 0 || piece >= end) continue;
    pieces[i] = source[piece];
    if constexpr (is_code(kFrom)) scales[i] = problem.scales.at(row, piece / (kScaleBlock / kWidth));
  }
#pragma unroll
  for (int i = 0; i < kPiecesPerThread; ++i) {
    const int piece = share.first_piece + i * share.step;
    if (piece < end) target[piece] = convert<kFrom, kTo>(pieces[i], scales[i]);
  }
}

// Here a piece is one element.
__global__ void __launch_bounds__(kThreads) strided_lookup_kernel(const __grid_constant__ Spans spans) {
  const Lookup& problem = spans.problem;
  Share share;
  if (!begin_share(spans, share)) return;

  const int64_t row = problem.source_row(share.row);
  float values[kPiecesPerThread] = {};
#pragma unroll
  for (int i = 0; i < kPiecesPerThread; ++i) {
    const int col = share.first_piece + i * share.step;
    if (row < 0 || col >= problem.out.cols) continue;
    values[i] = problem.table.at(row, col);
    if (is_code(problem.table.type)) values[i] *= problem.scales.at(row, col / kScaleBlock);
  }
#pragma unroll
  for (int i = 0; i < kPiecesPerThread; ++i) {
    const int col = share.first_piece + i * share.step;
    if (col < problem.out.cols) problem.out.set(share.row, col, values[i]);
  }
}

auto dense_kernel(Type from, Type to) {
  return with_float_type(to, [&](auto result) {
    constexpr Type kTo = result();
    if (from == Type::kFp8) return dense_lookup_kernel<Type::kFp8, kTo>;
    if (from == Type::kInt8) return dense_lookup_kernel<Type::kInt8, kTo>;
    return with_float_type(from, [](auto table) { return dense_lookup_kernel<table(), kTo>; });
  });
}

}  // namespace

void look_up(const Lookup& problem, const Context& context) {
  const Matrix& table = problem.table;
  const Matrix& out = problem.out;
  const int width = piece_width(table.type, out.type);
  const bool dense = out.cols % width == 0 && table.has_aligned_rows(width * bytes_of(table.type)) &&
                     out.has_aligned_rows(width * bytes_of(out.type));
  const int64_t threads_per_row = ceil_div(dense ? out.cols / width : out.cols, kPiecesPerThread);
  const auto team = std::bit_ceil<uint32_t>(std::min<int64_t>(threads_per_row, 32));
  const Divisor spans_per_row(ceil_div(threads_per_row, team));
  const Spans spans{spans_per_row, out.rows * spans_per_row.value(), std::countr_zero(team), problem};
  launch(dense ? dense_kernel(table.type, out.type) : strided_lookup_kernel,
         {dim3(ceil_div(spans.count * team, kThreads)), kThreads}, context, spans);
}

}  // namespace gemm8::impl::gpu
