// Copies codes of any layout into aligned rows, in pieces of 16 bytes.
#include <algorithm>
#include <cstdlib>

#include "cuda/device/dependency.cuh"
#include "cuda/host/launch.hpp"
#include "cuda/ops/operators.hpp"
#include "numeric/divisor.hpp"

namespace gemm8::impl::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kPiecesPerThread = 4;

struct Copy {
  Matrix from;
  Matrix to;
  Divisor pieces_per_line;  // a line is a row, or a column of pieces if `downwards`
  int64_t pieces;
  bool downwards;
  const uint8_t* begin;  // the bytes that the source spans
  const uint8_t* end;

  __device__ const uint8_t* source(Place place) const {
    return static_cast<const uint8_t*>(from.data) + from.offset(place.row, 16 * place.piece);
  }
  __device__ uint4& target(Place place) const {
    return static_cast<uint4*>(to.data)[place.row * (to.row_stride / 16) + place.piece];
  }
};

__device__ __forceinline__ uint4 gather(const Copy& copy, Place place) {
  const uint8_t* source = copy.source(place);
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if (16 * place.piece + i < copy.from.cols) words[i / 4] |= uint32_t{source[i * copy.from.col_stride]} << i % 4 * 8;
  }
  return {words[0], words[1], words[2], words[3]};
}

// Bytes `skip` to `skip` + 15 of 32.
__device__ __forceinline__ uint4 shifted(uint4 low, uint4 high, uint32_t skip) {
  uint32_t words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = (skip & 8) != 0 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = (skip & 4) != 0 ? words[i + 1] : words[i];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * skip);
  return {words[0], words[1], words[2], words[3]};
}

// Contiguous rows: a piece is cut from the two aligned ones that it straddles.
__global__ void __launch_bounds__(kThreads) realign_kernel(const __grid_constant__ Copy copy) {
  let_next_kernel_start();
  const int64_t first = int64_t{blockIdx.x} * kThreads * kPiecesPerThread + threadIdx.x;
  Place places[kPiecesPerThread];
#pragma unroll
  for (int i = 0; i < kPiecesPerThread; ++i) {
    places[i] = copy.pieces_per_line.split(min(first + i * kThreads, copy.pieces - 1));
    // Memory is idle while the GEMM of the last panel runs from the cache.
    if (threadIdx.x % 4 == 0) prefetch_to_l2(copy.source(places[i]));
  }
  wait_for_earlier_kernels();

  uint4 low[kPiecesPerThread] = {};
  uint4 high[kPiecesPerThread] = {};
  uint32_t skip[kPiecesPerThread];
  bool at_edge[kPiecesPerThread];
#pragma unroll
  for (int i = 0; i < kPiecesPerThread; ++i) {
    skip[i] = reinterpret_cast<uintptr_t>(copy.source(places[i])) % 16;
    const uint8_t* window = copy.source(places[i]) - skip[i];
    at_edge[i] = window < copy.begin || window + 32 > copy.end;
    if (at_edge[i]) continue;
    low[i] = __ldcs(reinterpret_cast<const uint4*>(window));
    high[i] = __ldcs(reinterpret_cast<const uint4*>(window) + 1);
  }
#pragma unroll
  for (int i = 0; i < kPiecesPerThread; ++i) {
    if (first + i * kThreads >= copy.pieces) return;
    copy.target(places[i]) = at_edge[i] ? gather(copy, places[i]) : shifted(low[i], high[i], skip[i]);
  }
}

// Any other layout. Neighbouring threads go the way of the shorter stride, so that a transpose reads whole sectors.
__global__ void __launch_bounds__(kThreads) gather_kernel(const __grid_constant__ Copy copy) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= copy.pieces) return;
  Place place = copy.pieces_per_line.split(index);
  if (copy.downwards) place = {place.piece, place.row};
  copy.target(place) = gather(copy, place);
}

}  // namespace

void copy_codes(const Matrix& from, const Matrix& to, const Context& context) {
  const int64_t across = ceil_div(from.cols, 16);
  const int64_t pieces = from.rows * across;
  const bool contiguous = from.col_stride == 1;
  const bool downwards = !contiguous && std::abs(from.row_stride) < std::abs(from.col_stride);
  const auto* first_row = static_cast<const uint8_t*>(from.data);
  const uint8_t* last_row = first_row + from.offset(from.rows - 1, 0);
  const Copy copy{from,
                  to,
                  Divisor(downwards ? from.rows : across),
                  pieces,
                  downwards,
                  std::min(first_row, last_row),
                  std::max(first_row, last_row) + from.cols};
  const int per_block = contiguous ? kThreads * kPiecesPerThread : kThreads;
  launch(contiguous ? realign_kernel : gather_kernel, {dim3(ceil_div(pieces, per_block)), kThreads}, context, copy);
}

}  // namespace gemm8::impl::gpu
