// The ring of stages in shared memory, and the copies that fill it.
//
// A stage is the tile's weight rows and then its token rows, `depth` bytes long, with the 16-byte chunks of row r in
// the order chunk ^ (r % 8).
#pragma once

#include <type_traits>

#include "cuda/sm80/instructions.cuh"

namespace gemm8::impl::sm80 {

struct DenseTiles {
  static constexpr auto kAll = kTiles;
};

template <Sums kSums, size_t kIndex, class Tiles = DenseTiles>
struct Shape {
  static constexpr int kChannels = Tiles::kAll[kIndex].channels;
  static constexpr int kTokens = Tiles::kAll[kIndex].tokens;
  static constexpr int kWarpChannels = Tiles::kAll[kIndex].warp_channels;
  static constexpr int kWarpTokens = Tiles::kAll[kIndex].warp_tokens(kSums);
  static constexpr int kDepth = Tiles::kAll[kIndex].depth;
  static constexpr int kStages = Tiles::kAll[kIndex].stages;
  static constexpr int kThreads = Tiles::kAll[kIndex].threads(kSums);
  static constexpr int kTeams = Tiles::kAll[kIndex].teams(kSums);
  static constexpr int kTeamWarps = Tiles::kAll[kIndex].team_warps(kSums);
  static constexpr bool kDecodes = Tiles::kAll[kIndex].decodes();
  static constexpr bool kExact = kSums == Sums::kExact;
  static constexpr int kRows = kChannels + kTokens;
  static constexpr int kCells = kDepth / kScaleBlock;
  static constexpr int kStageBytes = Tiles::kAll[kIndex].stage_bytes();
  static constexpr bool kUnaligned = Tiles::kAll[kIndex].unaligned;
  static constexpr int kPitch = Tiles::kAll[kIndex].pitch();
  static constexpr int kWeightBytes = kChannels * kPitch;

  using Fp8Sum = std::conditional_t<widens_by_hand(Tiles::kAll[kIndex]), ShrunkSum, float>;
  using Partial = std::conditional_t<kSums == Sums::kFp8Cells, Fp8Sum, int32_t>;
  using Total = std::conditional_t<kExact, int32_t, float>;

  struct Shared {
    union {
      uint8_t codes[kStages][kStageBytes];
      Total sums[kTeams][kTokens][kChannels + kQuad];  // the padding spreads a fragment over the banks
    };
    float scales[kStages][kCells][kRows];  // or the tokens' scales in stage 0, and their zero points in stage 1
  };
  static_assert(sizeof(Shared) == Tiles::kAll[kIndex].shared_bytes());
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
    rows_ = kRows < kPass && row >= kRows ? 0 : static_cast<int>(matrix.rows) - first_row - row;
    cols_ = static_cast<int>(matrix.cols) - 16 * chunk;
  }

  static __device__ __forceinline__ bool is_whole(const Matrix& matrix, int step) {
    return step < static_cast<int>(matrix.cols / S::kDepth);
  }

  // The copies of a whole step, in parts. They have no branch, so they can go between multiplications.
  // Rows beyond the matrix are left as they are: their sums are never stored.
  struct Copies {
    const uint8_t* source;
    uint32_t target;
    int rows;

    // Parts go in order.
    __device__ __forceinline__ void issue(const Matrix& matrix, int part, int parts) {
#pragma unroll
      for (int row = 0; row < kRows; row += kPass) {
        if (row * parts / kRows != part) continue;
        copy_async_if(rows > 0, target, source, kPass * matrix.row_stride);
        target += kPass * S::kDepth;
        rows -= kPass;
      }
    }
  };

  __device__ __forceinline__ Copies copies(int step, int stage, bool wanted) const {
    return {source_ + static_cast<uint32_t>(step) * S::kDepth, target_ + stage * S::kStageBytes, wanted ? rows_ : 0};
  }

  __device__ __forceinline__ void load(const Matrix& matrix, int step, int stage) const {
    if (is_whole(matrix, step)) return copies(step, stage, true).issue(matrix, 0, 1);
    const uint32_t target = target_ + stage * S::kStageBytes;
    const int col = step * S::kDepth;
    const int bytes = min(max(cols_ - col, 0), 16);
    const uint8_t* source = source_ + (bytes > 0 ? col : cols_ - static_cast<int>(matrix.cols));  // always mapped
#pragma unroll 1
    for (int row = 0; row < min(kRows, rows_); row += kPass, source += kPass * matrix.row_stride) {
      gpu::copy_tail<S::kDecodes>(target + row * S::kDepth, source, bytes, matrix);
    }
  }

 private:
  static constexpr int kChunks = S::kDepth / 16;
  static constexpr int kPass = S::kThreads / kChunks;
  static_assert(kPass % 8 == 0 && (kRows % kPass == 0 || kRows < kPass));

  const uint8_t* source_;
  uint32_t target_;
  int rows_;
  int cols_;
};

// Copies the aligned chunks that a step of each weight row straddles, in plain order. The first may begin before the
// row, but never before the allocation, which is aligned.
template <class S>
class UnalignedLoader {
 public:
  __device__ __forceinline__ UnalignedLoader(const Matrix& matrix, int first_row, uint32_t ring)
      : source_(static_cast<const uint8_t*>(matrix.data) + first_row * matrix.row_stride),
        ring_(ring),
        rows_(min(S::kChannels, static_cast<int>(matrix.rows) - first_row)) {}

  __device__ __forceinline__ void load(const Matrix& matrix, int step, int stage) const {
    const int first = step * S::kDepth;
    const int left = static_cast<int>(matrix.cols) - first;
    const auto target = [&](int row, int chunk) {
      return ring_ + stage * S::kStageBytes + row * S::kPitch + 16 * chunk;
    };
    const auto start = [&](int row) { return source_ + row * matrix.row_stride + first; };
    const auto skip = [&](int row) { return static_cast<int>(reinterpret_cast<uintptr_t>(start(row)) % 16); };
    if (left >= S::kPitch) {
      const auto copy = [&](int row, int chunk) {
        const uint8_t* source = start(row) - skip(row) + 16 * chunk;
        copy_async_if(row < rows_, target(row, chunk), source, 0);
      };
#pragma unroll
      for (int row = 0; row < S::kChannels; row += S::kThreads / kChunks) {
        copy(row + threadIdx.x / kChunks, threadIdx.x % kChunks);
      }
      copy(threadIdx.x, kChunks);
      return;
    }
#pragma unroll 1
    for (int index = threadIdx.x; index < rows_ * (kChunks + 1); index += S::kThreads) {
      const int row = index / (kChunks + 1);
      const int chunk = index % (kChunks + 1);
      const int col = 16 * chunk - skip(row);
      gpu::copy_tail<S::kDecodes>(target(row, chunk), start(row) + col, min(max(left - col, 0), 16), matrix);
    }
  }

 private:
  static constexpr int kChunks = S::kDepth / 16;

  const uint8_t* source_;
  uint32_t ring_;
  int rows_;
};

template <class S>
__device__ __forceinline__ void load_cell_scales(float (&scales)[S::kCells][S::kRows], const GemmProblem& gemm,
                                                 int first_channel, int first_token, int step) {
#pragma unroll
  for (int first = 0; first < S::kCells * S::kRows; first += S::kThreads) {
    const int cell = (first + threadIdx.x) / S::kRows;
    const int row = (first + threadIdx.x) % S::kRows;
    const int group = step * S::kCells + cell;
    if (cell >= S::kCells || group * kScaleBlock >= gemm.k()) return;
    if (row < S::kChannels) {
      if (first_channel + row < gemm.n()) copy_async(&scales[cell][row], &gemm.scale_w.at(first_channel + row, group));
    } else if (const int token = first_token + row - S::kChannels; token < gemm.m()) {
      copy_async(&scales[cell][row], &gemm.scale_a.at(token, group));
    }
  }
}

}  // namespace gemm8::impl::sm80
