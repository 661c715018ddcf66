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
    use_space(block.warp % 8);
    if ((kShape.shifts() || p_.stores_by_tma) && block.warp == 0 && elect_one()) {
      prefetch_map(p_.slab);
      if (kShape.width % 64 != 0) prefetch_map(p_.last_slab);
    }
  }

  __device__ __forceinline__ void use_space(int index) {
    staging_ = uniform(block_.base + p_.layout.results + index * p_.layout.results_per_warp);
  }

  // At the tile's rows 16 * `strip` on. A strip beyond the tile's tokens is aimed past the edge, where nothing is
  // stored.
  __device__ __forceinline__ void aim_at(Tile tile, int strip) {
    if constexpr (kShape.shifts()) {
      corner_ = {block_.token_at(tile, 16 * strip), tile.channel - p_.shifting.back(tile, strip / 4)};
      token_step_ = p_.shifting.spreads(tile) ? 8 : 1;
      on_pieces_ = p_.shifting.moves(tile) && corner_.channel <= static_cast<int>(out_.cols) - kShape.width;
    } else {
      corner_ = {16 * strip < p_.schedule.tokens ? tile.token + 16 * strip : static_cast<int>(out_.rows), tile.channel};
    }
  }

  // For the strip that it is aimed at.
  __device__ __forceinline__ bool uses_tma() const { return kShape.shifts() ? on_pieces_ : p_.stores_by_tma; }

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
    if (!uses_tma()) [[unlikely]] {
      return copy_out<uint16_t, 64 * kFirst, std::min(64 * kEnd, kShape.width)>();
    }
    send_by_tma<kFirst, kEnd>();
  }

  template <int kFirst, int kEnd>
  __device__ __forceinline__ void send_by_tma() const {
    fence_before_tma();
    __syncwarp();
    start_stores<kFirst, kEnd>();
  }

  // Without TMA, the rows that the senders have no time for.
  __device__ __forceinline__ void copy_own_rows(Tile tile) {
    aim_at(tile, block_.warp);
    if (!uses_tma()) copy_out<uint16_t, 0, kShape.width>(0, own_rows());
  }

  // For a sender: the slabs that a warpgroup has staged.
  __device__ __forceinline__ void send_for(int group, Tile tile, uint32_t parity) {
    wait_for_phase(block_.slabs_full(group), parity);
    fence_before_tma();
#pragma unroll 1
    for (int strip = 4 * group; strip < 4 * group + 4; ++strip) {
      use_space(strip);
      aim_at(tile, strip);
      uses_tma() ? start_stores<0, kCount>() : copy_out<uint16_t, 0, kShape.width>(own_rows(), 16);
    }
    wait_for_space();
    if (elect_one()) arrive(block_.slabs_empty(group));
  }

  template <int kFirst, int kEnd>
  __device__ __forceinline__ void start_stores() const {
    if (elect_one()) {
      const int row = kShape.shifts() ? corner_.token >> 3 : corner_.token;
      const int col = corner_.channel + (kShape.shifts() ? p_.shifting.lead_in(corner_.token) : 0);
#pragma unroll
      for (int slab = kFirst; slab < kEnd; ++slab) {
        store_box(cols_of(slab) == 64 ? p_.slab : p_.last_slab, col + 64 * slab, row, place(slab, 0, 0, 0));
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
  __device__ __forceinline__ int own_rows() const { return rows_copied_in_line(block_.depth.count); }

  // A full slab is swizzled as TMA's descriptor says. What the tile's width leaves over is not.
  __device__ __forceinline__ uint32_t place(int slab, int row_bytes, int row, int byte) const {
    return staging_ + slab % kStaged * kSlabBytes + row * row_bytes + (row_bytes == 128 ? byte ^ (row % 8 * 16) : byte);
  }

  // Writes staged columns to a result of any strides and alignment. Whole, contiguous rows have a loop whose offsets
  // are constants, since one warp issues it. Wider or better aligned stores gain nothing.
  template <class Element, int kFirstCol, int kEndCol>
  __device__ __forceinline__ void copy_out(int first_row = 0, int end_row = 16) const {
    constexpr int kCols = kEndCol - kFirstCol;
    constexpr int kRuns = ceil_div(kCols, 32);
    constexpr int kSlabCols = 128 / sizeof(Element);
    const int member = fresh_lane();
    const auto read = [&](int row, int run) {
      const int slab = 32 * run / kSlabCols;
      const int row_bytes = sizeof(Element) == 4 ? 128 : 2 * cols_of(kFirstCol / 64 + slab);
      return load_element<Element>(place(slab, row_bytes, row, (32 * run % kSlabCols + member) * sizeof(Element)));
    };
    const int rows = min(end_row, static_cast<int>(out_.rows) - corner_.token);
    const int cols = min(kEndCol, static_cast<int>(out_.cols) - corner_.channel) - kFirstCol;
    const int64_t pitch = token_step_ * out_.row_stride;
    Element* to = static_cast<Element*>(out_.data) +
                  out_.offset(corner_.token + token_step_ * first_row, corner_.channel + kFirstCol + member);
    __syncwarp();
    if (out_.col_stride == 1 && rows == end_row && cols == kCols) {
#pragma unroll 1
      for (int row = first_row; row < end_row; row += 2) {
        Element values[2][kRuns];
#pragma unroll
        for (int i = 0; i < 2 * kRuns; ++i) values[i / kRuns][i % kRuns] = read(row + i / kRuns, i % kRuns);
#pragma unroll
        for (int i = 0; i < 2; ++i, to += pitch) {
#pragma unroll
          for (int run = 0; run < kRuns; ++run) {
            if (32 * run + 32 <= kCols || 32 * run + member < kCols) to[32 * run] = values[i][run];
          }
        }
      }
    } else {
#pragma unroll 1
      for (int row = first_row; row < rows; ++row, to += pitch) {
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
  int token_step_ = 1;
  bool on_pieces_ = false;
};

}  // namespace gemm8::impl::sm90
