// A warp's way out for the results of its 16 tokens: shared memory, in slabs of 128 bytes a token, and then TMA.
#pragma once

#include "cuda/sm90/block.cuh"

namespace gemm8::impl::sm90 {

template <Shape kShape>
class Slabs {
 public:
  static constexpr int kCount = ceil_div(kShape.width, 64);
  static constexpr int kStaged = kShape.holds_results() ? 2 : kCount;  // there is space for so many at once

  __device__ __forceinline__ static constexpr int cols_of(int slab) { return std::min(64, kShape.width - 64 * slab); }

  __device__ __forceinline__ explicit Slabs(const Block<kShape>& block)
      : block_(block), p_(block.p), out_(block.p.product.out) {
    use_space(block.warp);
    if (p_.stores_by_tma && block.warp == 0 && elect_one()) {
      prefetch_map(p_.slab);
      if (kShape.width % 64 != 0) prefetch_map(p_.last_slab);
    }
  }

  __device__ __forceinline__ void use_space(int index) {
    staging_ = uniform(block_.base + p_.layout.results + index * p_.layout.results_per_warp);
  }

  // At tokens 16 * `strip` on. A strip beyond the tile's tokens is aimed past the edge, where nothing is stored.
  __device__ __forceinline__ void aim_at(Tile tile, int strip) {
    corner_ = {16 * strip < p_.schedule.tokens ? tile.token + 16 * strip : static_cast<int>(out_.rows), tile.channel};
  }

  // Until all but the last kPending sends have left it.
  template <int kPending = 0>
  __device__ __forceinline__ void wait_for_space() const {
    if (elect_one()) wait_for_stores<kPending>();
    __syncwarp();
  }

  __device__ __forceinline__ void stage(int slab, const uint32_t (&packed)[16]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (16 * i >= cols_of(slab)) break;
      store_matrices(place(slab, 2 * cols_of(slab), lane() % 16, 32 * i + 16 * (lane() / 16)), packed + 4 * i);
    }
  }

  template <int kFirst, int kEnd>
  __device__ __forceinline__ void send() const {
    if (!p_.stores_by_tma) [[unlikely]] {
      return copy_out<uint16_t, 64 * kFirst, std::min(64 * kEnd, kShape.width)>();
    }
    send_by_tma<kFirst, kEnd>();
  }

  template <int kFirst, int kEnd>
  __device__ __forceinline__ void send_by_tma() const {
    fence_before_tma();
    __syncwarp();
    if (elect_one()) {
#pragma unroll
      for (int slab = kFirst; slab < kEnd; ++slab) {
        store_box(cols_of(slab) == 64 ? p_.slab : p_.last_slab, corner_.channel + 64 * slab, corner_.token,
                  place(slab, 0, 0, 0));
      }
      commit_stores();
    }
  }

  // fp32 results take twice the space, so they pass through it in turns.
  template <int kFirstCol = 0>
  __device__ __forceinline__ void store_floats(const float (&results)[kShape.width / 2]) const {
    constexpr int kWholeSlabs = std::clamp(kShape.width / 64, 1, kStaged);
    constexpr int kEndCol = std::min(kFirstCol + 32 * kWholeSlabs, kShape.width);
#pragma unroll
    for (int col = kFirstCol; col < kEndCol; col += 8) {
      const uint32_t address = place((col - kFirstCol) / 32, 128, lane() / 4, 4 * (col % 32) + 8 * (lane() % 4));
      store_shared(address, results[col / 2], results[col / 2 + 1]);
      store_shared(address + 8 * 128, results[col / 2 + 2], results[col / 2 + 3]);
    }
    copy_out<uint32_t, kFirstCol, kEndCol>();
    if constexpr (kEndCol < kShape.width) store_floats<kEndCol>(results);
  }

 private:
  // A full slab is swizzled as TMA's descriptor says. What the tile's width leaves over is not.
  __device__ __forceinline__ uint32_t place(int slab, int row_bytes, int row, int byte) const {
    return staging_ + slab % kStaged * kSlabBytes + row * row_bytes + (row_bytes == 128 ? byte ^ (row % 8 * 16) : byte);
  }

  // Writes staged columns to a result of any strides and alignment. Instructions are the limit, so contiguous rows have
  // a loop whose offsets are all constants. Cutting aligned pieces of 16 bytes from the slabs takes more of them.
  template <class Element, int kFirstCol, int kEndCol>
  __device__ __forceinline__ void copy_out() const {
    constexpr int kRuns = ceil_div(kEndCol - kFirstCol, 32);
    constexpr int kSlabCols = 128 / sizeof(Element);
    const int member = fresh_lane();
    const auto read = [&](int row, int run) {
      const int slab = 32 * run / kSlabCols;
      const int row_bytes = sizeof(Element) == 4 ? 128 : 2 * cols_of(kFirstCol / 64 + slab);
      return load_element<Element>(place(slab, row_bytes, row, (32 * run % kSlabCols + member) * sizeof(Element)));
    };
    const int rows = min(16, static_cast<int>(out_.rows) - corner_.token);
    const int cols = min(kEndCol, static_cast<int>(out_.cols) - corner_.channel) - kFirstCol;
    Element* to = static_cast<Element*>(out_.data) + out_.offset(corner_.token, corner_.channel + kFirstCol + member);
    __syncwarp();
    if (out_.col_stride == 1 && rows == 16 && cols == kEndCol - kFirstCol) {
      constexpr int kBatch = kShape.holds_results() || kShape.relays() ? 2 : 4;
#pragma unroll 1
      for (int first = 0; first < 16; first += kBatch) {
        Element values[kBatch][kRuns];
#pragma unroll
        for (int i = 0; i < kBatch * kRuns; ++i) values[i / kRuns][i % kRuns] = read(first + i / kRuns, i % kRuns);
#pragma unroll
        for (int row = 0; row < kBatch; ++row, to += out_.row_stride) {
#pragma unroll
          for (int run = 0; run < kRuns; ++run) {
            if (32 * run + 32 <= kEndCol - kFirstCol || 32 * run + member < cols) to[32 * run] = values[row][run];
          }
        }
      }
    } else {
#pragma unroll 1
      for (int row = 0; row < rows; ++row, to += out_.row_stride) {
        Element values[kRuns];
#pragma unroll
        for (int run = 0; run < kRuns; ++run) values[run] = read(row, run);
        Element* run_to = to;
#pragma unroll
        for (int run = 0; run < kRuns; ++run, run_to += 32 * out_.col_stride) {
          if (32 * run + member < cols) *run_to = values[run];
        }
      }
    }
    __syncwarp();
  }

  const Block<kShape>& block_;
  const Parameters& p_;
  const Matrix& out_;
  uint32_t staging_ = 0;
  Tile corner_{};
};

}  // namespace gemm8::impl::sm90
