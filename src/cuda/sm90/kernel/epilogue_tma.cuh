// The epilogue of the persistent kernels, which does not stop the pipeline. Each warp works alone on its 16 tokens:
// it stages their results in shared memory, in subtiles of 128 bytes a token, and TMA stores them from there.
#pragma once

#include "cuda/sm90/kernel/epilogue_terms.cuh"
#include "cuda/sm90/kernel/mainloop.cuh"

namespace gemm8::impl::sm90 {

// A warp tile of 16 tokens on its way from shared memory to the result.
template <Config kConfig>
class WarpTileStore {
 public:
  static constexpr int kSubtiles = ceil_div(kConfig.width, 64);
  static constexpr int kStaged = kConfig.holds_results() ? 2 : kSubtiles;  // there is space for so many at once

  __device__ __forceinline__ static constexpr int cols_of(int subtile) {
    return std::min(64, kConfig.width - 64 * subtile);
  }

  __device__ __forceinline__ explicit WarpTileStore(const Cta<kConfig>& cta)
      : cta_(cta), p_(cta.p), out_(cta.p.gemm.out) {
    use_space(cta.warp % 8);
    if (p_.stores_by_tma && cta.warp == 0 && elect_one()) {
      prefetch_map(p_.subtile);
      if (kConfig.width % 64 != 0) prefetch_map(p_.last_subtile);
    }
  }

  __device__ __forceinline__ void use_space(int index) {
    staging_ = uniform(cta_.base + p_.layout.results + index * p_.layout.results_per_warp);
  }

  // At the tile's rows 16 x `warp_tile` on.
  __device__ __forceinline__ void aim_at(const WorkTile& tile, int warp_tile) {
    corner_ = {tile.channel, tile.token + 16 * warp_tile, cta_.offsets(tile).out != 0 ? tile.group : 0};
    rows_ = tile.tokens - 16 * warp_tile;
  }

  // TMA clips a warp tile at the result's edge, but knows no group's.
  __device__ __forceinline__ bool uses_tma() const { return p_.stores_by_tma && (!kConfig.grouped() || rows_ >= 16); }

  // Until all but the last kPending stores have left it.
  template <int kPending = 0>
  __device__ __forceinline__ void wait_for_space() const {
    if (elect_one()) wait_for_stores<kPending>();
    __syncwarp();
  }

  __device__ __forceinline__ void stage(int subtile, const uint32_t (&packed)[16]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (16 * i >= cols_of(subtile)) break;
      store_matrices(place(subtile, 2 * cols_of(subtile), lane() % 16, 32 * i + 16 * (lane() / 16)), packed + 4 * i);
    }
  }

  // What this warp has staged.
  template <int kFirst, int kEnd>
  __device__ __forceinline__ void store() const {
    if (!uses_tma()) [[unlikely]] {
      return copy_halves<kFirst, kEnd>(0);
    }
    store_by_tma<kFirst, kEnd>();
  }

  template <int kFirst, int kEnd>
  __device__ __forceinline__ void store_by_tma() const {
    fence_before_tma();
    __syncwarp();
    start_stores<kFirst, kEnd>();
  }

  // Without TMA, the rows that the store warps have no time for.
  __device__ __forceinline__ void copy_own_rows(const WorkTile& tile) {
    aim_at(tile, cta_.warp);
    copy_elements<uint16_t, 0, kConfig.width>(0, rows_copied_by_consumers(tile.k_blocks.count));
  }

  // For a store warp: what a warpgroup has staged.
  __device__ __forceinline__ void store_for(int warpgroup, const WorkTile& tile, uint32_t parity) {
    wait_for_phase(cta_.staged_full(warpgroup), parity);
    fence_before_tma();
#pragma unroll 1
    for (int warp_tile = 4 * warpgroup; warp_tile < 4 * warpgroup + 4; ++warp_tile) {
      use_space(warp_tile);
      aim_at(tile, warp_tile);
      uses_tma() ? start_stores<0, kSubtiles>()
                 : copy_halves<0, kSubtiles>(rows_copied_by_consumers(tile.k_blocks.count));
    }
    wait_for_space();
    if (elect_one()) arrive(cta_.staged_empty(warpgroup));
  }

  // fp32 results take twice the space, so they pass through it in turns.
  template <int kFirstCol = 0>
  __device__ __forceinline__ void store_floats(const float (&results)[kConfig.width / 2]) const {
    constexpr int kWholeSubtiles = std::clamp(kConfig.width / 64, 1, kStaged);
    constexpr int kEndCol = std::min(kFirstCol + 32 * kWholeSubtiles, kConfig.width);
#pragma unroll
    for (int col = kFirstCol; col < kEndCol; col += 8) {
      const uint32_t address = place((col - kFirstCol) / 32, 128, lane() / 4, 4 * (col % 32) + 8 * (lane() % 4));
      store_shared(address, results[col / 2], results[col / 2 + 1]);
      store_shared(address + 8 * 128, results[col / 2 + 2], results[col / 2 + 3]);
    }
    copy_elements<uint32_t, kFirstCol, kEndCol>(0, 16);
    if constexpr (kEndCol < kConfig.width) store_floats<kEndCol>(results);
  }

 private:
  // A full subtile is swizzled as TMA's descriptor says. What the tile's width leaves over is not.
  __device__ __forceinline__ uint32_t place(int subtile, int row_bytes, int row, int byte) const {
    return staging_ + subtile % kStaged * kSubtileBytes + row * row_bytes +
           (row_bytes == 128 ? byte ^ (row % 8 * 16) : byte);
  }

  template <class Element>
  __device__ __forceinline__ Element* address(int row, int col) const {
    return static_cast<Element*>(out_.data) + cta_.offsets({corner_.group}).out +
           out_.offset(corner_.row + row, corner_.col + col);
  }

  template <int kFirst, int kEnd>
  __device__ __forceinline__ void start_stores() const {
    if (rows_ > 0 && elect_one()) {
#pragma unroll
      for (int subtile = kFirst; subtile < kEnd; ++subtile) {
        store_box<kConfig.grouped() ? 3 : 2>(cols_of(subtile) == 64 ? p_.subtile : p_.last_subtile,
                                             {corner_.col + 64 * subtile, corner_.row, corner_.group},
                                             place(subtile, 0, 0, 0));
      }
      commit_stores();
    }
  }

  // The end of a group goes by whole vectors, a row at a time.
  template <int kFirst, int kEnd>
  __device__ __forceinline__ void copy_halves(int first_unaligned_row) const {
    constexpr int kEndCol = std::min(64 * kEnd, kConfig.width);
    static_assert(!kConfig.grouped() || kConfig.width % 64 == 0);
    if (!kConfig.grouped() || !p_.stores_by_tma) {
      return copy_elements<uint16_t, 64 * kFirst, kEndCol>(first_unaligned_row, 16);
    }
    const int col = 64 * kFirst + 8 * fresh_lane();
    const int rows = col < min(kEndCol, static_cast<int>(out_.cols) - corner_.col) ? rows_ : 0;
    auto* to = address<uint16_t>(0, col);
    __syncwarp();
#pragma unroll 2
    for (int row = 0; row < rows; ++row, to += out_.row_stride) {
      *reinterpret_cast<uint4*>(to) = load_shared(place(col / 64, 128, row, col % 64 * 2));
    }
    __syncwarp();
  }

  // For a result of any strides and alignment. Whole, contiguous rows have a loop whose offsets are constants, since
  // one warp issues it. Wider or better aligned stores gain nothing.
  template <class Element, int kFirstCol, int kEndCol>
  __device__ __forceinline__ void copy_elements(int first_row, int end_row) const {
    constexpr int kCols = kEndCol - kFirstCol;
    constexpr int kRuns = ceil_div(kCols, 32);
    constexpr int kSubtileCols = 128 / sizeof(Element);
    const int member = fresh_lane();
    const auto read = [&](int row, int run) {
      const int subtile = 32 * run / kSubtileCols;
      const int row_bytes = sizeof(Element) == 4 ? 128 : 2 * cols_of(kFirstCol / 64 + subtile);
      return load_element<Element>(
          place(subtile, row_bytes, row, (32 * run % kSubtileCols + member) * sizeof(Element)));
    };
    const int rows = min(end_row, rows_);
    const int cols = min(kEndCol, static_cast<int>(out_.cols) - corner_.col) - kFirstCol;
    Element* to = address<Element>(first_row, kFirstCol + member);
    __syncwarp();
    if (!kConfig.grouped() && out_.col_stride == 1 && rows == end_row && cols == kCols) {
#pragma unroll 1
      for (int row = first_row; row < end_row; row += 2) {
        Element values[2][kRuns];
#pragma unroll
        for (int i = 0; i < 2 * kRuns; ++i) values[i / kRuns][i % kRuns] = read(row + i / kRuns, i % kRuns);
#pragma unroll
        for (int i = 0; i < 2; ++i, to += out_.row_stride) {
#pragma unroll
          for (int run = 0; run < kRuns; ++run) {
            if (32 * run + 32 <= kCols || 32 * run + member < kCols) to[32 * run] = values[i][run];
          }
        }
      }
    } else {
#pragma unroll 1
      for (int row = first_row; row < rows; ++row, to += out_.row_stride) {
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

  const Cta<kConfig>& cta_;
  const Parameters<kConfig>& p_;
  const Matrix& out_;
  uint32_t staging_ = 0;
  Corner corner_{};
  int rows_ = 0;  // that are real, from the warp tile's first on
};

template <Config kConfig>
class TmaEpilogue {
 public:
  __device__ __forceinline__ explicit TmaEpilogue(const Cta<kConfig>& cta)
      : cta_(cta), p_(cta.p), terms_(cta), store_(cta) {}

  // ---- The cooperative mainloop calls these three while wgmma runs. ----

  __device__ __forceinline__ void after_start() {
    if (!kConfig.has_store_warps() && deferred_) store_.template store<0, kStaged>();
  }

  // All CTAs end their tiles at about the same time, and memory takes a few steps of the next to absorb the staged
  // subtiles. Only then is there room for those that wait in registers.
  __device__ __forceinline__ void beside(int step) {
    if (step == 3) store_held();
  }

  // Waits for the tile's terms. Reading them is much of the time that `store` takes, so it starts here.
  __device__ __forceinline__ void before_end() {
    store_held();
    wait_for_phase(cta_.terms_full(), parity_);
    parity_ ^= 1;
    terms_.read_tokens(cta_.warp);
#pragma unroll
    for (int run = 0; run < kReadEarly; ++run) early_[run] = terms_.read_channels(run);
    if constexpr (kConfig.has_store_warps()) {
      if (cta_.delegates_stores()) wait_for_phase(cta_.staged_empty(cta_.warp / 4), parity_);
    } else {
      store_.wait_for_space();
    }
  }

  // ---- A cooperative tile ends in one of these. ----

  __device__ __forceinline__ void store(const Totals<kConfig>& totals, const WorkTile& tile, bool more_tiles) {
    if (more_tiles && cta_.delegates_stores()) return delegate(totals, tile);
    store_.aim_at(tile, cta_.warp);
    // Nothing hides a CTA's last stores, so each subtile leaves as soon as it is ready.
    if (kSubtiles > 1 && !more_tiles && store_.uses_tma()) return store_in_turn(totals);
    Results results;
    work_out(results, totals);
    arrive(cta_.terms_empty());
    write(results, more_tiles && !kConfig.has_store_warps());
  }

  __device__ __forceinline__ void skip(bool more_tiles) {
    arrive(cta_.terms_empty());
    if (more_tiles && cta_.delegates_stores()) arrive(cta_.staged_full(cta_.warp / 4));
    deferred_ = false;
    hold_nothing();
  }

  __device__ __forceinline__ void finish() {
    store_held();
    store_.wait_for_space();
  }

  // A ping-pong tile, whose terms have been waited for. The staging space is the other warpgroup's again afterwards.
  __device__ __forceinline__ void store_halves(Totals<kConfig> (&halves)[2], const WorkTile& tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int warp_tile = 4 * half + cta_.warp % 4;
      terms_.read_tokens(warp_tile);
      Results results;
      work_out(results, halves[half]);
      if (half == 1) arrive(cta_.terms_empty());
      if (half == 1 && kConfig.shares_staging()) store_.wait_for_space();
      store_.use_space(kConfig.shares_staging() ? cta_.warp % 4 : warp_tile);
      store_.aim_at(tile, warp_tile);
      write(results, false);
    }
    store_.wait_for_space();
  }

 private:
  using Results = float[kConfig.width / 2];
  using Store = WarpTileStore<kConfig>;
  static constexpr int kSubtiles = Store::kSubtiles;
  static constexpr int kStaged = Store::kStaged;
  // Runs of eight channels whose terms there are registers for, beside wgmma's.
  static constexpr int kRoomyRuns = kConfig.zero_points ? 4 : kConfig.width > 224 ? 9 : kConfig.leaves_room() ? 12 : 14;
  static constexpr int kReadEarly =
      kConfig.direct() && !kConfig.pingpong() ? std::min(kConfig.width / 8, kRoomyRuns) : 0;

  __device__ __forceinline__ Type out_type() const { return p_.gemm.out.type; }

  template <int kFirstCol = 0, int kEndCol = kConfig.width>
  __device__ __forceinline__ void work_out(Results& results, const Totals<kConfig>& totals) const {
    if constexpr (kConfig.block_scaled()) {
      memcpy(results, totals, sizeof results);
      if (terms_.are_idle()) return;
    }
#pragma unroll
    for (int run = kFirstCol / 8; run < kEndCol / 8; ++run) {
      const ChannelPair pair = run < kReadEarly ? early_[run] : terms_.read_channels(run);
#pragma unroll
      for (int i = 0; i < 4; ++i) results[4 * run + i] = terms_.result(totals[4 * run + i], i, pair);
    }
  }

  template <Type kType>
  __device__ __forceinline__ static void pack(uint32_t (&packed)[16], const Results& results, int subtile) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (4 * i >= Store::cols_of(subtile)) break;
      packed[i] = gpu::narrow<kType>(results[32 * subtile + 2 * i], results[32 * subtile + 2 * i + 1]).bits;
    }
  }

  template <Type kType>
  __device__ __forceinline__ void stage_as(const Results& results) {
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      uint32_t fresh[16];
      uint32_t(&packed)[16] = subtile < kStaged ? fresh : held_[subtile % 2];
      pack<kType>(packed, results, subtile);
      if (subtile < kStaged) store_.stage(subtile, packed);
    }
  }

  __device__ __forceinline__ void stage(const Results& results) {
    out_type() == Type::kBFloat16 ? stage_as<Type::kBFloat16>(results) : stage_as<Type::kFloat16>(results);
  }

  __device__ __forceinline__ void delegate(const Totals<kConfig>& totals, const WorkTile& tile) {
    Results results;
    work_out(results, totals);
    arrive(cta_.terms_empty());
    stage(results);
    arrive(cta_.staged_full(cta_.warp / 4));
    if (!p_.stores_by_tma) [[unlikely]] {
      store_.copy_own_rows(tile);
    }
  }

  // So that no path keeps the registers.
  __device__ __forceinline__ void hold_nothing() {
    if constexpr (kConfig.holds_results()) memset(held_, 0, sizeof held_);
  }

  template <int kSubtile = 0>
  __device__ __forceinline__ void store_in_turn(const Totals<kConfig>& totals) {
    Results results;
    uint32_t packed[16];
    work_out<64 * kSubtile, 64 * kSubtile + Store::cols_of(kSubtile)>(results, totals);
    out_type() == Type::kBFloat16 ? pack<Type::kBFloat16>(packed, results, kSubtile)
                                  : pack<Type::kFloat16>(packed, results, kSubtile);
    if constexpr (kSubtile >= kStaged) store_.template wait_for_space<kStaged - 1>();
    store_.stage(kSubtile, packed);
    store_.template store_by_tma<kSubtile, kSubtile + 1>();
    if constexpr (kSubtile + 1 < kSubtiles) store_in_turn<kSubtile + 1>(totals);
    hold_nothing();
  }

  __device__ __forceinline__ void write(const Results& results, bool defer) {
    if (out_type() == Type::kFloat32) [[unlikely]] {
      store_.store_floats(results);
      hold_nothing();
    } else {
      stage(results);
      holding_ = kConfig.holds_results();
      deferred_ = defer;
      if (!deferred_) store_.template store<0, kStaged>();
    }
  }

  __device__ __forceinline__ void store_held() {
    if constexpr (kConfig.holds_results()) {
      if (!holding_) return;
      holding_ = false;
      store_.wait_for_space();
      store_.stage(2, held_[0]);
      store_.stage(3, held_[1]);
      store_.template store<2, kSubtiles>();
    }
  }

  const Cta<kConfig>& cta_;
  const Parameters<kConfig>& p_;
  TermReader<kConfig> terms_;
  Store store_;
  uint32_t parity_ = 0;
  ChannelPair early_[std::max(kReadEarly, 1)];
  uint32_t held_[2][16];
  bool holding_ = false;
  bool deferred_ = false;  // the staged subtiles are stored only once the next tile has started
};

}  // namespace gemm8::impl::sm90
