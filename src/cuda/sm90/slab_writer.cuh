// Ends a tile of the tile family without stopping the pipeline. Each warp works alone on its 16 tokens: it lays them
// out in shared memory, in slabs of 128 bytes a token, and leaves the rest to TMA.
#pragma once

#include "cuda/sm90/multiplier.cuh"

namespace gemm8::impl::sm90 {

template <Shape kShape>
class SlabWriter {
 public:
  __device__ __forceinline__ explicit SlabWriter(const Block<kShape>& block)
      : block_(block),
        p_(block.p),
        out_(block.p.product.out),
        staging_(uniform(block.base + p_.layout.results + block.warp * p_.layout.results_per_warp)) {
    if (p_.stores_by_tma && block.warp == 0 && elect_one()) {
      prefetch_map(p_.slab);
      if (kShape.width % 64 != 0) prefetch_map(p_.last_slab);
    }
  }

  // Waits for the tile's scales and bias. Reading them is much of the time that `store` takes, so it starts here.
  __device__ __forceinline__ void before_end() {
    send_held();
    wait_for_phase(block_.factors_full(), parity_);
    parity_ ^= 1;
    if constexpr (kShape.sums != Sums::kGrouped) {
      const uint32_t scales =
          block_.base + offsetof(Control<kShape>, token_scales) + 4 * (16 * block_.warp + lane() / 4);
      token_scales_[0] = load_float(scales);
      token_scales_[1] = load_float(scales + 4 * 8);
    }
#pragma unroll
    for (int group = 0; group < kReadEarly; ++group) early_[group] = read_factors(group);
    wait_for_space();
  }

  __device__ __forceinline__ void store(const Totals<kShape>& totals, Tile tile, bool more_tiles) {
    Results results;
    work_out(results, totals);
    arrive(block_.factors_empty());
    // A warp beyond the tile's tokens aims past the edge, where nothing is stored.
    const bool has_tokens = 16 * block_.warp < p_.schedule.tokens;
    tile_ = {has_tokens ? tile.token + 16 * block_.warp : static_cast<int>(out_.rows), tile.channel};
    if (out_.type == Type::kFloat32) [[unlikely]] {
      store_floats(results);
      if constexpr (kShape.holds_results()) memset(held_, 0, sizeof held_);  // so that no path keeps their registers
    } else {
      out_.type == Type::kBFloat16 ? pack_slabs<Type::kBFloat16>(results) : pack_slabs<Type::kFloat16>(results);
      holding_ = kShape.holds_results();
      deferred_ = kShape.sums == Sums::kDirect && more_tiles;
      if (!deferred_) send<0, kStaged>();
    }
  }

  __device__ __forceinline__ void after_start() {
    if (deferred_) send<0, kStaged>();
  }

  // All blocks end their tiles at about the same time, and memory takes a few steps of the next to absorb the staged
  // slabs. Only then is there room for those that wait in registers.
  __device__ __forceinline__ void beside(int step) {
    if (step == 3) send_held();
  }

  __device__ __forceinline__ void finish() {
    send_held();
    wait_for_space();
  }

 private:
  using Results = float[kShape.width / 2];
  static constexpr int kSlabs = ceil_div(kShape.width, 64);
  static constexpr int kStaged = kShape.holds_results() ? 2 : kSlabs;
  // Groups of eight channels whose factors there are registers for, beside wgmma's.
  static constexpr int kReadEarly = kShape.sums == Sums::kDirect ? std::min(kShape.width / 8, 14) : 0;

  __device__ __forceinline__ static constexpr int cols_of(int slab) { return std::min(64, kShape.width - 64 * slab); }

  // A full slab is swizzled as TMA's descriptor says. What the tile's width leaves over is not.
  __device__ __forceinline__ uint32_t place(int slab, int row_bytes, int row, int byte) const {
    return staging_ + slab % kStaged * kSlabBytes + row * row_bytes + (row_bytes == 128 ? byte ^ (row % 8 * 16) : byte);
  }

  __device__ __forceinline__ void wait_for_space() const {
    if (elect_one()) wait_for_stores();
    __syncwarp();
  }

  __device__ __forceinline__ ChannelPair read_factors(int group) const {
    const uint32_t first = block_.base + offsetof(Control<kShape>, channels);
    return bit_cast<ChannelPair>(load_shared(first + sizeof(ChannelPair) * (4 * group + lane() % 4)));
  }

  __device__ __forceinline__ void work_out(Results& results, const Totals<kShape>& totals) const {
    if constexpr (kShape.sums == Sums::kGrouped) {
      memcpy(results, totals, sizeof results);
      if (p_.product.bias.data == nullptr) return;
    }
#pragma unroll
    for (int group = 0; group < kShape.width / 8; ++group) {
      const ChannelPair pair = group < kReadEarly ? early_[group] : read_factors(group);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        results[4 * group + i] =
            result_of<kShape>(totals[4 * group + i], token_scales_[i / 2], pair.scale[i % 2], pair.bias[i % 2]);
      }
    }
  }

  template <Type kType>
  __device__ __forceinline__ void pack_slabs(const Results& results) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      uint32_t fresh[16];
      uint32_t(&packed)[16] = slab < kStaged ? fresh : held_[slab % 2];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (4 * i < cols_of(slab)) packed[i] = pack<kType>(results[32 * slab + 2 * i], results[32 * slab + 2 * i + 1]);
      }
      if (slab < kStaged) stage(slab, packed);
    }
  }

  __device__ __forceinline__ void stage(int slab, const uint32_t (&packed)[16]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (16 * i >= cols_of(slab)) break;
      store_matrices(place(slab, 2 * cols_of(slab), lane() % 16, 32 * i + 16 * (lane() / 16)), packed + 4 * i);
    }
  }

  __device__ __forceinline__ void send_held() {
    if constexpr (kShape.holds_results()) {
      if (!holding_) return;
      holding_ = false;
      wait_for_space();
      stage(2, held_[0]);
      stage(3, held_[1]);
      send<2, kSlabs>();
    }
  }

  template <int kFirst, int kEnd>
  __device__ __forceinline__ void send() const {
    if (!p_.stores_by_tma) [[unlikely]] {
      return copy_out<uint16_t, 64 * kFirst, std::min(64 * kEnd, kShape.width)>();
    }
    fence_before_tma();
    __syncwarp();
    if (elect_one()) {
#pragma unroll
      for (int slab = kFirst; slab < kEnd; ++slab) {
        store_box(cols_of(slab) == 64 ? p_.slab : p_.last_slab, tile_.channel + 64 * slab, tile_.token,
                  place(slab, 0, 0, 0));
      }
      commit_stores();
    }
  }

  // fp32 results take twice the space, so they pass through it in turns.
  template <int kFirstCol = 0>
  __device__ __forceinline__ void store_floats(const Results& results) const {
    constexpr int kWholeSlabs = std::min(kStaged, kShape.width / 64);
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

  // Writes staged columns to a result of any strides and alignment.
  template <class Element, int kFirstCol, int kEndCol>
  __device__ __forceinline__ void copy_out() const {
    constexpr int kRuns = ceil_div(kEndCol - kFirstCol, 32);
    constexpr int kSlabCols = 128 / sizeof(Element);
    const int rows = min(16, static_cast<int>(out_.rows) - tile_.token);
    const int cols = min(kEndCol, static_cast<int>(out_.cols) - tile_.channel) - kFirstCol;
    Element* to = static_cast<Element*>(out_.data) + out_.offset(tile_.token, tile_.channel + kFirstCol + lane());
    const int64_t step = 32 * out_.col_stride;
    __syncwarp();
#pragma unroll 2
    for (int row = 0; row < rows; ++row, to += out_.row_stride) {
      Element values[kRuns];
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int slab = 32 * run / kSlabCols;
        const int row_bytes = sizeof(Element) == 4 ? 128 : 2 * cols_of(kFirstCol / 64 + slab);
        const uint32_t address = place(slab, row_bytes, row, (32 * run % kSlabCols + lane()) * sizeof(Element));
        values[run] = load_element<Element>(address);
      }
      Element* run_to = to;
#pragma unroll
      for (int run = 0; run < kRuns; ++run, run_to += step) {
        if (32 * run + lane() < cols) *run_to = values[run];
      }
    }
    __syncwarp();
  }

  const Block<kShape>& block_;
  const Parameters& p_;
  const Matrix& out_;
  uint32_t staging_;
  Tile tile_{};  // this warp's corner
  uint32_t parity_ = 0;
  float token_scales_[2]{};
  ChannelPair early_[std::max(kReadEarly, 1)];
  uint32_t held_[2][16];
  bool holding_ = false;
  bool deferred_ = false;  // the staged slabs are sent only once the next tile has started
};

}  // namespace gemm8::impl::sm90
