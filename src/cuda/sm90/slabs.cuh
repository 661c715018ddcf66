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
    start_stores<kFirst, kEnd>();
  }

  template <int kFirst = 0, int kEnd = kCount>
  __device__ __forceinline__ void start_stores() const {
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

  // Writes staged columns to a result of any strides and alignment. L2 is slow to take part of a sector, so each row's
  // runs of 32 elements are shifted to start on a multiple of their size. The first run takes both ends.
  template <class Element, int kFirstCol, int kEndCol>
  __device__ __forceinline__ void copy_out() const {
    constexpr int kSize = sizeof(Element);
    constexpr int kRuns = ceil_div(kEndCol - kFirstCol, 32);
    constexpr int kRunsInSlab = 4 / kSize;
    constexpr int kWholeCols = kSize == 4 || kEndCol % 64 == 0 ? 32 * kRuns : kEndCol / 64 * 64 - kFirstCol;
    // Column `col` + 32 * `run`. Given apart, they let runs a slab apart share their arithmetic.
    const auto read = [&](int row, int col, int run) {
      const int byte = (col + 32 * (run % kRunsInSlab)) * kSize;
      const bool whole =
          kWholeCols == 32 * kRuns || (run > 0 && 32 * run + 32 <= kWholeCols) || col + 32 * run < kWholeCols;
      const int within = whole ? row * 128 + ((byte & 127) ^ (row % 8 * 16)) : row * 2 * (kEndCol % 64) + (byte & 127);
      return load_element<Element>(staging_ + ((byte >> 7) + run / kRunsInSlab) * kSlabBytes + within);
    };
    const int member = fresh_lane();
    const int rows = min(16, static_cast<int>(out_.rows) - corner_.token);
    const int cols = min(kEndCol, static_cast<int>(out_.cols) - corner_.channel) - kFirstCol;
    Element* to = static_cast<Element*>(out_.data) + out_.offset(corner_.token, corner_.channel + kFirstCol);
    __syncwarp();
    if (out_.col_stride == 1) {
#pragma unroll 2
      for (int row = 0; row < rows; ++row, to += out_.row_stride) {
        const int col = member - static_cast<int>(reinterpret_cast<uintptr_t>(to) / kSize % 32);
        const int end = col < 0 ? col + 32 * kRuns : col;
        Element values[kRuns];
#pragma unroll
        for (int run = 0; run < kRuns; ++run) values[run] = read(row, run == 0 ? end : col, run);
        if (end < cols) to[end] = values[0];
#pragma unroll
        for (int run = 1; run < kRuns; ++run) {
          if (col < cols - 32 * run) (to + col)[32 * run] = values[run];
        }
      }
    } else {
#pragma unroll 1
      for (int i = member; i < 16 * cols; i += 32) {  // down the rows, which are the likelier to be neighbours
        if (i % 16 < rows) to[out_.offset(i % 16, i / 16)] = read(i % 16, i / 16, 0);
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

// The sender's part: all tiles but the last, each warpgroup's slabs as they are staged.
template <Shape kShape>
__device__ __forceinline__ void send_each_tiles_slabs(const Block<kShape>& block) {
  Slabs<kShape> slabs(block);
  gpu::wait_for_earlier_kernels();
  uint32_t parity = 0;
  for (int unit = block.first_unit(), next = unit; block.next_unit(next); unit = next, parity ^= 1) {
    const Tile tile = block.tile(unit);
#pragma unroll 1
    for (int strip = 0; strip < 8; ++strip) {
      if (strip % 4 == 0) {
        wait_for_phase(block.slabs_full(strip / 4), parity);
        fence_before_tma();
      }
      slabs.use_space(strip);
      slabs.aim_at(tile, strip);
      slabs.start_stores();
    }
    slabs.wait_for_space();
    if (lane() < 2) arrive(block.slabs_empty(lane()));
  }
}

}  // namespace gemm8::impl::sm90
