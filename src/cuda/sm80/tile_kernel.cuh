// A block makes one tile of the product, over one split of K.
//
// Every thread both copies and multiplies. Shared memory is a ring of stages, each the tile's weight rows and then its
// token rows, `depth` bytes long, with the 16-byte chunks of row r in the order chunk ^ (r % 8). One barrier a step
// says both that this stage has arrived and that everyone has left the last, which is then refilled.
// At the end the sums cross shared memory, so that results are written along channels.
#pragma once

#include <utility>

#include "cuda/common/dependency.cuh"
#include "cuda/common/launch.hpp"
#include "cuda/sm80/finish.cuh"
#include "cuda/sm80/instructions.cuh"

namespace gemm8::impl::sm80 {

template <Sums kSums, size_t kIndex>
struct Shape {
  static constexpr int kChannels = kTiles[kIndex].channels;
  static constexpr int kTokens = kTiles[kIndex].tokens;
  static constexpr int kWarpChannels = kTiles[kIndex].warp_channels;
  static constexpr int kWarpTokens = kTiles[kIndex].warp_tokens(kSums);
  static constexpr int kDepth = kTiles[kIndex].depth;
  static constexpr int kStages = kTiles[kIndex].stages;
  static constexpr int kThreads = kTiles[kIndex].threads(kSums);
  static constexpr bool kDecodes = kTiles[kIndex].decodes();
  static constexpr bool kExact = kSums == Sums::kExact;
  static constexpr int kRows = kChannels + kTokens;
  static constexpr int kCells = kDepth / kCell;
  static constexpr int kStageBytes = kRows * kDepth;

  using Partial = std::conditional_t<kSums == Sums::kFp8Cells, float, int32_t>;
  using Total = std::conditional_t<kExact, int32_t, float>;

  struct Shared {
    union {
      uint8_t codes[kStages][kStageBytes];
      Total sums[kTokens][kChannels + kQuad];  // the padding spreads a fragment over the banks
    };
    float scales[kStages][kCells][kRows];  // without groups, the first holds the tokens' scales
  };
  static_assert(sizeof(Shared) == kTiles[kIndex].shared_bytes());
};

// A thread's part in copying `kRows` rows of an operand: one chunk of every kPass-th row.
template <class S, int kRows>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Matrix& matrix, int first_row, uint32_t ring) {
    const int row = threadIdx.x / kChunks;
    const int chunk = threadIdx.x % kChunks;
    source_ = static_cast<const uint8_t*>(matrix.data) + (first_row + row) * matrix.row_stride + 16 * chunk;
    target_ = ring + row * S::kDepth + 16 * (chunk ^ row % 8);
    rows_ = static_cast<int>(matrix.rows) - first_row - row;
    cols_ = static_cast<int>(matrix.cols) - 16 * chunk;
  }

  // Rows beyond the matrix are left as they are: their sums are never stored.
  __device__ __forceinline__ void load(const Matrix& matrix, int step, int stage) const {
    const uint32_t target = target_ + stage * S::kStageBytes;
    const int col = step * S::kDepth;
    if (col + S::kDepth <= static_cast<int>(matrix.cols)) {
      const uint8_t* source = source_ + col;
#pragma unroll
      for (int row = 0; row < kRows; row += kPass, source += kPass * matrix.row_stride) {
        copy_async_if(row < rows_, target + row * S::kDepth, source);
      }
      return;
    }
    const int bytes = min(max(cols_ - col, 0), 16);
    const uint8_t* source = source_ + (bytes > 0 ? col : cols_ - static_cast<int>(matrix.cols));  // always mapped
#pragma unroll 1
    for (int row = 0; row < min(kRows, rows_); row += kPass, source += kPass * matrix.row_stride) {
      copy_async_padded(target + row * S::kDepth, source, bytes);
    }
  }

 private:
  static constexpr int kChunks = S::kDepth / 16;
  static constexpr int kPass = S::kThreads / kChunks;
  static_assert(kPass % 8 == 0 && kRows % kPass == 0);

  const uint8_t* source_;
  uint32_t target_;
  int rows_;
  int cols_;
};

// A warp's part of the tile, as fragments of 16 channels x 8 tokens. Element e of a lane's fragment is channel
// lane / 4 + 8 (e / 2), token 2 (lane % 4) + e % 2.
template <class S>
class Accumulator {
 public:
  __device__ __forceinline__ explicit Accumulator(uint32_t ring) {
    constexpr int kWarpsDown = S::kChannels / S::kWarpChannels;
    const int lane = threadIdx.x % 32;
    const int top = threadIdx.x / 32 % kWarpsDown * S::kWarpChannels;
    const int left = threadIdx.x / 32 / kWarpsDown * S::kWarpTokens;
    channel_ = top + lane / 4;
    token_ = left + 2 * (lane % 4);
    w_row_ = ring + (top + lane % 16) * S::kDepth + 16 * (lane / 16 ^ lane % 8);
    a_row_ = ring + (S::kChannels + left + lane % 8) * S::kDepth + 16 * (lane / 8 ^ lane % 8);
  }

  // `scales` is null unless they come by cell.
  __device__ __forceinline__ void add_cell(int stage, int cell, const float* scales) {
    const uint32_t offset = stage * S::kStageBytes + cell * kCell;
    if constexpr (S::kExact) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint4 a[kAcross];
        load_tokens(a, offset, half);
#pragma unroll
        for (int i = 0; i < kDown; ++i) multiply_half(totals_[i], a, offset, i, half);
      }
    } else {
      uint4 a[2][kAcross];
      load_tokens(a[0], offset, 0);
      load_tokens(a[1], offset, 1);
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        typename S::Partial partials[kAcross][4] = {};
        multiply_half(partials, a[0], offset, i, 0);
        multiply_half(partials, a[1], offset, i, 1);
        if (scales == nullptr) {
          for_each_in_row(i, [&](int j, int e, int, int) { totals_[i][j][e] += value_of(partials[j][e]); });
        } else {
          for_each_in_row(i, [&](int j, int e, int channel, int token) {
            totals_[i][j][e] =
                scaled_sum(value_of(partials[j][e]), scales[S::kChannels + token], scales[channel], totals_[i][j][e]);
          });
        }
      }
    }
  }

  __device__ __forceinline__ void store(typename S::Shared& shared) const {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      for_each_in_row(i, [&](int j, int e, int channel, int token) { shared.sums[token][channel] = totals_[i][j][e]; });
    }
  }

 private:
  static constexpr int kDown = S::kWarpChannels / 16;
  static constexpr int kAcross = S::kWarpTokens / 8;

  template <class Work>
  __device__ __forceinline__ void for_each_in_row(int i, const Work& work) const {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
#pragma unroll
      for (int e = 0; e < 4; ++e) work(j, e, channel_ + 16 * i + 8 * (e / 2), token_ + 8 * j + e % 2);
    }
  }

  // A half is 64 of K. Rows start on multiples of 128 bytes, so moving along one is an XOR of the swizzled address.
  __device__ __forceinline__ void load_tokens(uint4 (&a)[kAcross], uint32_t offset, int half) const {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) a[j] = load_matrices((a_row_ ^ 64 * half) + offset + 8 * j * S::kDepth);
  }

  template <class Sum>
  __device__ __forceinline__ void multiply_half(Sum (&sums)[kAcross][4], const uint4 (&a)[kAcross], uint32_t offset,
                                                int i, int half) const {
    const uint4 first = load_matrices((w_row_ ^ 64 * half) + offset + 16 * i * S::kDepth);
    const uint4 second = load_matrices((w_row_ ^ (64 * half + 32)) + offset + 16 * i * S::kDepth);
#pragma unroll
    for (int j = 0; j < kAcross; ++j) multiply(sums[j], first, {a[j].x, a[j].y});
#pragma unroll
    for (int j = 0; j < kAcross; ++j) multiply(sums[j], second, {a[j].z, a[j].w});
  }

  typename S::Total totals_[kDown][kAcross][4] = {};
  int channel_;
  int token_;
  uint32_t w_row_;
  uint32_t a_row_;
};

template <class S>
__device__ __forceinline__ void load_cell_scales(float (&scales)[S::kCells][S::kRows], const Product& product,
                                                 int first_channel, int first_token, int step) {
#pragma unroll
  for (int first = 0; first < S::kCells * S::kRows; first += S::kThreads) {
    const int cell = (first + threadIdx.x) / S::kRows;
    const int row = (first + threadIdx.x) % S::kRows;
    const int group = step * S::kCells + cell;
    if (cell >= S::kCells || group * kCell >= product.k()) return;
    if (row < S::kChannels) {
      if (first_channel + row < product.n())
        copy_async(&scales[cell][row], &product.scale_w.at(first_channel + row, group));
    } else if (const int token = first_token + row - S::kChannels; token < product.m()) {
      copy_async(&scales[cell][row], &product.scale_a.at(token, group));
    }
  }
}

template <Sums kSums, size_t kIndex, class S = Shape<kSums, kIndex>>
__global__ void __launch_bounds__(S::kThreads, 1) tile_kernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(128) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(shared_bytes);
  const auto ring = static_cast<uint32_t>(__cvta_generic_to_shared(shared_bytes));
  gpu::let_next_kernel_start();

  const Product& product = job.product;
  const bool grouped = kSums == Sums::kInt8Cells || (kSums == Sums::kFp8Cells && product.grouped());
  const Position position = job.position(blockIdx.x);
  const int first_channel = position.channel_tile * S::kChannels;
  const int first_token = position.token_tile * S::kTokens;
  const int begin = job.first_step(blockIdx.y);
  const int end = job.first_step(blockIdx.y + 1);
  const int depth = static_cast<int>(product.k());

  const Loader<S, S::kChannels> weights(product.w, first_channel, ring);
  const Loader<S, S::kTokens> tokens(product.a, first_token, ring + S::kChannels * S::kDepth);
  const auto fill = [&](int step, int stage, bool with_weights) {
    if (step < end) {
      if (with_weights) weights.load(product.w, step, stage);
      tokens.load(product.a, step, stage);
      if (grouped) load_cell_scales<S>(shared.scales[stage], product, first_channel, first_token, step);
    }
    commit_copies();
  };

  // Weights that are read early join the first group of copies.
  const bool early = S::kDecodes && product.constant_weight;
  const int early_steps = early ? min(S::kStages - 1, end - begin) : 0;
#pragma unroll 1
  for (int stage = 0; stage < early_steps; ++stage) weights.load(product.w, begin + stage, stage);
  if (S::kDecodes && blockIdx.x < job.early_blocks && threadIdx.x < S::kChannels) {
    const int from = (begin + early_steps) * S::kDepth;
    const int bytes = min(job.early_bytes, min(end * S::kDepth, depth & ~15) - from);
    const int channel = first_channel + threadIdx.x;
    if (bytes > 0 && channel < product.n()) {
      prefetch_span(static_cast<const uint8_t*>(product.w.data) + product.w.offset(channel, from), bytes);
    }
  }
  gpu::wait_for_earlier_kernels();
#pragma unroll 1
  for (int stage = 0; stage < S::kStages - 1; ++stage) fill(begin + stage, stage, !early);

  constexpr int kQuads = S::kChannels / kQuad;
  const int quad = threadIdx.x % kQuads * kQuad;
  float* token_scales = shared.scales[0][0];
  Finisher finisher;
  if (job.splits == 1) {
    if (!grouped && threadIdx.x < S::kTokens && first_token + threadIdx.x < product.m()) {
      copy_async(&token_scales[threadIdx.x], &product.scale_a.at(first_token + threadIdx.x));
    }
    if (S::kDecodes) finisher.load(product, first_channel + quad);  // larger tiles cannot spare the registers
  }

  Accumulator<S> accumulator(ring);
#pragma unroll 1
  for (int step = begin, stage = 0, last = S::kStages - 1; step < end; ++step) {
    wait_for_copies<S::kStages - 2>();
    __syncthreads();
    fill(step + S::kStages - 1, last, true);
#pragma unroll
    for (int cell = 0; cell < S::kCells; ++cell) {
      // A cell beyond K holds zeros, but has no scales.
      if (cell > 0 && grouped && step * S::kDepth + cell * kCell >= depth) break;
      accumulator.add_cell(stage, cell, grouped ? shared.scales[stage][cell] : nullptr);
    }
    last = stage;
    stage = stage + 1 < S::kStages ? stage + 1 : 0;
  }

  if (!S::kDecodes) finisher.load(product, first_channel + quad);
  wait_for_copies<0>();
  __syncthreads();
  accumulator.store(shared);
  __syncthreads();
  if (first_channel + quad >= product.n()) return;
  const int rows = min(S::kTokens, static_cast<int>(product.m()) - first_token);
#pragma unroll 1
  for (int row = threadIdx.x / kQuads; row < rows; row += S::kThreads / kQuads) {
    const uint4 sums = *reinterpret_cast<const uint4*>(&shared.sums[row][quad]);
    if (S::kDecodes && job.splits > 1) {
      *reinterpret_cast<uint4*>(job.partials +
                                job.partial_offset(blockIdx.y, first_token + row, first_channel + quad)) = sums;
    } else {
      finisher.store(product, first_token + row, sums, S::kExact, grouped ? 1 : token_scales[row]);
    }
  }
}

template <Sums kSums, size_t kIndex>
constexpr auto kernel_for() -> void (*)(Job) {
  if constexpr (kTiles[kIndex].serves(kSums)) {
    return tile_kernel<kSums, kIndex>;
  } else {
    return nullptr;
  }
}

template <Sums kSums, size_t... kIndices>
auto kernels_for(std::index_sequence<kIndices...> /*indices*/) {
  return std::array{kernel_for<kSums, kIndices>()...};
}

template <Sums kSums>
void launch_tiles(size_t tile, const Job& job, const Context& context) {
  const auto kernels = kernels_for<kSums>(std::make_index_sequence<kTiles.size()>());
  const dim3 blocks(job.token_tiles * job.channel_tiles, job.splits);
  gpu::launch(kernels[tile], {blocks, kTiles[tile].threads(kSums), kTiles[tile].shared_bytes()}, context, job);
}

}  // namespace gemm8::impl::sm80
