// Loads a weight whose rows start at any byte, which TMA cannot.
//
// Each row streams into a small ring of its own, in whole cache lines, so that each byte is fetched once.
// A stage's 128 bytes are then cut from two of them. Eight lanes keep to a row, so no warp waits for another.
#pragma once

#include "cuda/device/pieces.cuh"
#include "cuda/sm90/kernel/pipeline.cuh"

namespace gemm8::impl::sm90 {

template <Config kConfig>
class UnalignedLoader {
 public:
  __device__ __forceinline__ explicit UnalignedLoader(const Cta<kConfig>& cta)
      : cta_(cta),
        w_(cta.p.gemm.w),
        row_(first_row(cta.warp - kConfig.consumer_warps() - kConfig.producer_warps())),
        byte_(16 * (lane() % 8)),
        cols_left_(static_cast<int>(w_.cols) - cta.k_blocks.first * kBlockK) {}

  // The latency of one warp's instructions bounds the kernel, so most steps run in a loop that has no other branch.
  __device__ __forceinline__ void run() {
    if (cta_.p.schedule.early == 0) gpu::wait_for_earlier_kernels();
    const int steps = cta_.k_blocks.count;
    const int whole_lines = min(cols_left_ / kLine, steps + 1);
    do {
      aim_at(tiles_.current());
      int line = 0;
#pragma unroll 1
      for (; line < min(kAhead, whole_lines); ++line) {
        copy_whole(line);
        gpu::commit_copies();
      }
#pragma unroll 1
      for (; line < whole_lines; ++line) cut(line - kAhead, [&] { copy_whole(line); });
#pragma unroll 1
      for (; line < steps + kAhead; ++line) {
        __syncwarp();
        if (line <= steps) copy_end(line);
        if (line < kAhead) {
          gpu::commit_copies();
        } else {
          cut(line - kAhead, [] {});
        }
      }
    } while (tiles_.advance());
  }

 private:
  static constexpr int kLine = 128;
  static constexpr int kAhead = raw_lines(kConfig) - 1;
  static constexpr int kRawBytes = raw_lines(kConfig) * kLine;
  static constexpr int kRowsApart = 4 * kConfig.weight_needs().more_warps;
  static constexpr int kRows = ceil_div(kConfig.channels(), kRowsApart);  // of a thread
  static_assert(kRowsApart % 16 == 0, "so that a thread's rows are misaligned alike, and swizzled alike");

  __device__ __forceinline__ static int first_row(int warp) { return warp / 4 * 16 + lane() / 8 * 4 + warp % 4; }

  template <class Work>
  __device__ __forceinline__ void for_each_row(const Work& work) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if ((i + 1) * kRowsApart <= kConfig.channels() || row_ < kConfig.channels() % kRowsApart) work(i);
    }
  }

  // Rows beyond the matrix repeat its last one: their sums are never stored.
  __device__ __forceinline__ void aim_at(const WorkTile& tile) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = cta_.weight_row(tile, row_ + i * kRowsApart);
      const uint8_t* start = static_cast<const uint8_t*>(w_.data) + w_.offset(row, 0) + (w_.cols - cols_left_);
      col_[i] = byte_ - static_cast<int>(reinterpret_cast<uintptr_t>(start) % kLine);
      from_[i] = start + col_[i];
    }
  }

  // A row's ring starts with the piece that holds its first byte, so `cut` finds all rows at the same place.
  __device__ __forceinline__ uint32_t raw(int i, int byte) const {
    return (raw_ | (byte & (kRawBytes - 1))) + i * kRowsApart * kRawBytes;
  }
  __device__ __forceinline__ uint32_t raw_piece(int i, int line) const {
    return raw(i, line * kLine + ((col_[i] + 15) & ~15));
  }

  // A row's first line may begin before it, but never before the allocation, which is aligned.
  __device__ __forceinline__ void copy_whole(int line) const {
    for_each_row([&](int i) { gpu::copy_async_piece(raw_piece(i, line), from_[i] + line * kLine); });
  }

  // What follows a row's end becomes zeros, since it might be NaN.
  __device__ __forceinline__ void copy_end(int line) const {
    for_each_row([&](int i) {
      const int bytes = min(max(cols_left_ - line * kLine - col_[i], 0), 16);
      gpu::copy_tail<false>(raw_piece(i, line), from_[i] + (bytes > 0 ? line * kLine : -byte_), bytes, w_);
    });
  }

  __device__ __forceinline__ static uint4 piece_of(const uint32_t (&turned)[5], int turn, int skip) {
    uint32_t half[4];
    uint32_t words[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) half[j] = (turn & 1) != 0 ? turned[(j + 3) % 4] : turned[j];
#pragma unroll
    for (int j = 0; j < 4; ++j) words[j] = (turn & 2) != 0 ? half[(j + 2) % 4] : half[j];
#pragma unroll
    for (int j = 0; j < 4; ++j) words[j] = __funnelshift_r(words[j], j < 3 ? words[j + 1] : turned[4], 8 * skip);
    return {words[0], words[1], words[2], words[3]};
  }

  // Fills the next stage. `meanwhile` may copy over the line before this step's.
  //
  // Shared memory's bandwidth is the limit, so a thread reads only the five words that its piece straddles. A warp's
  // four rows take the first four in rotated orders, to meet different banks. With an odd pitch, so do their fifths.
  template <class Work>
  __device__ __forceinline__ void cut(int step, const Work& meanwhile) {
    const int skip = -col_[0] & 15;
    const int turn = (row_ / 4 - skip / 4) & 3;
    uint32_t words[kRows][5]{};
    gpu::wait_for_copies<kAhead - 2>();
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 5; ++j) {
      const int word = skip / 4 + (j < 4 ? (j + turn) & 3 : 4);
      for_each_row([&](int i) { words[i][j] = load_element<uint32_t>(raw(i, step * kLine + byte_ + 4 * word)); });
    }
    meanwhile();
    gpu::commit_copies();
    wait_for_phase(cta_.empty(state_.stage), state_.parity ^ 1);
    const uint32_t stage = cta_.stages() + state_.stage * cta_.stage_bytes();
    const uint32_t to = stage + row_ * kBlockK + (byte_ ^ row_ % 8 * 16);
    for_each_row(
        [&](int i) { store_shared(to + i * kRowsApart * kBlockK, bit_cast<float4>(piece_of(words[i], turn, skip))); });
    fence_before_tma();
    __syncwarp();
    if (elect_one()) arrive(cta_.full(state_.stage));
    state_.advance(cta_.p.schedule.stages);
  }

  const Cta<kConfig>& cta_;
  TileIterator<kConfig> tiles_{cta_};
  const Matrix& w_;
  int row_;   // this thread's first, in a tile
  int byte_;  // of its piece, in a line
  int cols_left_;
  uint32_t raw_ = cta_.base + kConfig.header_bytes() + row_ * kRawBytes;  // a multiple of its size
  PipelineState state_;
  const uint8_t* from_[kRows];  // its piece of each row's first line
  int col_[kRows];              // where that piece begins, from the row's start
};

template <Config kConfig>
requires(kConfig.realigns()) __device__ __forceinline__ void write_weight(const Cta<kConfig>& cta) {
  UnalignedLoader<kConfig>(cta).run();
}

}  // namespace gemm8::impl::sm90
