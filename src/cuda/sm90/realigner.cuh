// Loads a weight whose rows start at any byte, which TMA cannot.
//
// Each row streams into a small ring of its own, in whole cache lines, so that each byte is fetched once.
// A stage's 128 bytes are then cut from two of them. Eight lanes keep to a row, so no warp waits for another.
#pragma once

#include "cuda/common/pieces.cuh"
#include "cuda/sm90/block.cuh"

namespace gemm8::impl::sm90 {

template <Shape kShape>
class Realigner {
 public:
  __device__ __forceinline__ explicit Realigner(const Block<kShape>& block)
      : block_(block),
        w_(block.p.product.w),
        row_(4 * (block.warp - kShape.consumer_warps() - kShape.loader_warps()) + lane() / 8),
        byte_(16 * (lane() % 8)) {}

  __device__ __forceinline__ void run() {
    const Schedule& schedule = block_.p.schedule;
    if (schedule.early == 0) gpu::wait_for_earlier_kernels();
    Cursor cursor;
    int unit = block_.first_unit();
    do {
      aim_at(block_.tile(unit));
#pragma unroll 1
      for (int step = -kRawLines; step < block_.depth.count; ++step) {
        if (step >= 0) {
          gpu::wait_for_copies<kRawLines - 2>();
          wait_for_phase(block_.empty(cursor.stage), cursor.parity ^ 1);
          __syncwarp();
          cut(step, block_.ring() + cursor.stage * block_.stage_bytes());
          fence_before_tma();
          __syncwarp();
          if (elect_one()) arrive(block_.full(cursor.stage));
          cursor.advance(schedule.stages);
        }
        if (step + kRawLines <= block_.depth.count) copy(step + kRawLines);
        gpu::commit_copies();
      }
    } while (block_.next_unit(unit));
  }

 private:
  static constexpr int kLine = 128;
  static constexpr int kRawLines = kShape.raw_lines();
  static constexpr int kRawBytes = kRawLines * kLine;
  static constexpr int kRowsApart = 4 * kRealigners;
  static constexpr int kRows = kShape.channels() / kRowsApart;  // of a thread
  static_assert(kRowsApart == 16, "so that a thread's rows are misaligned alike, and swizzled alike");

  __device__ __forceinline__ void aim_at(Tile tile) {
    const int col = block_.depth.first * kStageDepth;
    start_ = static_cast<const uint8_t*>(w_.data) + (tile.channel + row_) * w_.row_stride + col;
    rows_left_ = static_cast<int>(w_.rows) - tile.channel - row_;
    cols_left_ = static_cast<int>(w_.cols) - col;
  }

  __device__ __forceinline__ const uint8_t* start(int i) const { return start_ + i * kRowsApart * w_.row_stride; }
  __device__ __forceinline__ int skip(int i) const { return reinterpret_cast<uintptr_t>(start(i)) % kLine; }
  __device__ __forceinline__ uint32_t raw(int i, uint32_t byte) const {
    return block_.raw_lines() + (row_ + i * kRowsApart) * kRawBytes + byte % kRawBytes;
  }

  // A row's first line may begin before it, but never before the allocation, which is aligned. What follows its end
  // becomes zeros, since it might be NaN. Rows beyond the matrix are left as they are: their sums are never stored.
  __device__ __forceinline__ void copy(int line) const {
    const int byte = line * kLine + byte_;
    if ((line + 1) * kLine <= cols_left_) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const uint8_t* from = start(i) - skip(i) + byte;
        gpu::copy_async_if(i * kRowsApart < rows_left_, raw(i, byte), from, 0);
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i < kRows && i * kRowsApart < rows_left_; ++i) {
      const int bytes = min(max(cols_left_ + skip(i) - byte, 0), 16);
      gpu::copy_tail<false>(raw(i, byte), start(i) - skip(i) + (bytes > 0 ? byte : 0), bytes, w_);
    }
  }

  __device__ __forceinline__ void cut(int step, uint32_t stage) const {
    constexpr int kBatch = kRows <= 5 ? kRows : kRows / 2;
    const uint32_t to = stage + row_ * kStageDepth + (byte_ ^ row_ % 8 * 16);
#pragma unroll
    for (int first = 0; first < kRows; first += kBatch) {
      uint4 pieces[kBatch][2];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t byte = step * kLine + byte_ + skip(first + i) / 16 * 16;
        pieces[i][0] = load_shared(raw(first + i, byte));
        pieces[i][1] = load_shared(raw(first + i, byte + 16));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        store_shared(to + (first + i) * kRowsApart * kStageDepth,
                     bit_cast<float4>(gpu::shifted(pieces[i][0], pieces[i][1], skip(0) % 16)));
      }
    }
  }

  const Block<kShape>& block_;
  const Matrix& w_;
  int row_;   // this thread's first, in a tile
  int byte_;  // of its piece, in a line
  const uint8_t* start_ = nullptr;
  int rows_left_ = 0;
  int cols_left_ = 0;
};

}  // namespace gemm8::impl::sm90
