// The consumers' main loops: multiply a tile's stages as they land.
#pragma once

#include <array>

#include "cuda/sm90/block.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace gemm8::impl::sm90 {

template <Shape kShape>
using Partial = std::conditional_t<kShape.format == Type::kInt8, int32_t, float>;

template <Shape kShape>
using Total = std::conditional_t<kShape.sums == Sums::kDirect, Partial<kShape>, float>;

template <Shape kShape>
using Totals = Total<kShape>[kShape.width / 2];

// A total's result. Group scales have been applied by now.
template <Shape kShape>
__device__ __forceinline__ float result_of(Total<kShape> total, float token_scale, float channel_scale, float bias) {
  if constexpr (kShape.sums == Sums::kGrouped) return __fadd_rn(total, bias);
  return scaled_sum(static_cast<float>(total), token_scale, channel_scale, bias);
}

template <Shape kShape>
class Multiplier {
 public:
  __device__ __forceinline__ explicit Multiplier(const Block<kShape>& block) : block_(block) {
    const uint32_t weight = block.ring() % (1U << 18) / 16;  // the higher bits are the block's rank in its cluster
    const uint32_t activation = weight + block.p.layout.activation / 16;
    rows_ = (kShape.swapped() ? weight : activation) + (kShape.relays() ? 0 : block.warp / 4 * kBandOver16);
    cols_ = kShape.swapped() ? activation : weight;
    empty_ = in_block(block.empty(0), block.paired() ? lane() % 2 : block.split_rank);
    if (kTakesTurns && block.warp >= 4) pass_turn();
  }

  // A shifting kernel calls this before each tile.
  __device__ __forceinline__ void aim_at(Tile tile) {
    const Shifting& shifting = block_.p.shifting;
    const int band = kShape.relays() ? 0 : block_.warp / 4;
    for (int i = 0; i < 2; ++i) first_cols_[i] = shifting.first_row(tile, band + i);
    back_ = shifting.back(tile, band) - 2 * (lane() % 4);
  }

  // The decode family's loop. Memory is its limit, so a stage is given back at once.
  __device__ __forceinline__ void stream(Totals<kShape>& totals) {
    const int depth = block_.depth.count;
    clear(totals);
    int step = 0;
    if constexpr (kShape.width <= 32) {
#pragma unroll 1
      for (; step + 2 <= depth; step += 2) multiply_two_stages(totals);
    }
#pragma unroll 1
    for (; step < depth; ++step) {
      const int stage = next_stage();
      if constexpr (kShape.sums == Sums::kDirect) {
        start(totals, stage, 0, true);
        wait_for_wgmma<0>();
        release(stage);
      } else {
        Partials partials;
        start(partials, stage, 0, false);
        promote<0, 0>(totals, partials, read_scales(stage), stage);
      }
    }
    claim(totals);
  }

  // The tile family's loop for direct sums. Its warps are idle while the tensor cores work, and lend that time to
  // `idle`.
  template <class Idle>
  __device__ __forceinline__ void accumulate(Totals<kShape>& totals, Idle& idle) {
    // Outside the loop, the compiler can see that the first step overwrites the totals, which frees their registers.
    int previous = next_stage();
    start(totals, previous, 0, false);
    idle.after_start();
#pragma unroll 1
    for (int step = 1; step < block_.depth.count; ++step) {
      const int stage = next_stage();
      start(totals, stage, 0, true);
      wait_for_wgmma<1>();
      release(previous);
      previous = stage;
      idle.beside(step);
    }
    idle.before_end();
    wait_for_wgmma<0>();
    release(previous);
    claim(totals);
  }

  // The relay family's loop. `hand_over` lets the other warpgroup start, once this one's last stage is under way.
  template <class HandOver>
  __device__ __forceinline__ void relay(Totals<kShape> (&bands)[2], const HandOver& hand_over) {
    int previous = next_stage();
    start(bands[0], previous, 0, false);
    start(bands[1], previous, 0, false, 1);
#pragma unroll 1
    for (int step = 1; step < block_.depth.count; ++step) {
      const int stage = next_stage();
      start(bands[0], stage, 0, true);
      start(bands[1], stage, 0, true, 1);
      wait_for_wgmma<2>();
      release(previous);
      previous = stage;
    }
    hand_over();
    wait_for_wgmma<0>();
    release(previous);
    claim(bands[0]);
    claim(bands[1]);
  }

  __device__ __forceinline__ void skip_tile() { cursor_.advance(block_.p.schedule.stages, block_.depth.count); }

  // The tile family's loop for promoted sums. The two warpgroups take turns, and one must promote and start again while
  // the other multiplies. So nothing but the promotion lies between a wait and the next start: the loop's own branch
  // and the wait for the next stage come while wgmma runs. In the plain order, the loop is 10-15% slower.
  template <class Idle>
  __device__ __forceinline__ void alternate(Totals<kShape>& totals, Idle& idle) {
    Partials partials;
    int stage = next_stage();
    start(partials, stage, 0, false);
    idle.after_start();
    clear(totals);
#pragma unroll 1
    for (int left = block_.depth.count - 1;; --left) {
      const StageScales scales = read_scales(stage);
      if constexpr (kPieces == 2) {
        promote<0, 0>(totals, partials, scales, stage);
        start(partials, stage, kPieceWidth, false);
      }
      if (left == 0) {
        idle.before_end();
        return promote<0, kPieces - 1>(totals, partials, scales, stage);
      }
      const int next = next_stage();
      promote<0, kPieces - 1>(totals, partials, scales, stage);
      stage = next;
      start(partials, stage, 0, false);
    }
  }

  __device__ __forceinline__ void finish() const {
    if (kTakesTurns && block_.warp < 4) take_turn();
  }

 private:
  static constexpr bool kTakesTurns = !kShape.swapped() && kShape.sums != Sums::kDirect;
  static constexpr int kBandOver16 = 64 * kStageDepth / 16;
  static constexpr int kPieces = kShape.pieces();
  static constexpr int kPieceWidth = kShape.width / kPieces;
  using Partials = Partial<kShape>[kPieceWidth / 2];

  // A stage's group scales for this thread. The decode family has too many column scales to keep in registers.
  struct StageScales {
    static constexpr int kSpan = kShape.scale_span();
    static constexpr int kSpans = kShape.swapped() ? 1 : kShape.width / kSpan;
    // Whether they are multiplied out while wgmma runs. A narrow tile's is over before they have been read.
    static constexpr bool kEarly = !kShape.swapped() && kShape.width >= 128;
    float rows[2];
    uint32_t cols;
    float kept[kSpans];
    float spans[2 * kSpans];   // the products for each of the two rows
    float firsts[4 * kSpans];  // for a shifted span's first group of columns, which may begin in the span before

    __device__ __forceinline__ void multiply_out(float before, int back) {
#pragma unroll
      for (int span = 0; span < kSpans; before = kept[span++]) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          spans[2 * span + i / 2] = rows[i / 2] * kept[span];
          firsts[4 * span + i] = rows[i / 2] * (back > i % 2 ? before : kept[span]);
        }
      }
      claim(spans);
      if constexpr (kShape.shifts()) claim(firsts);
    }

    // For this thread's four sums in a group of eight columns.
    __device__ __forceinline__ std::array<float, 4> at(int group) const {
      const int span = kShape.swapped() ? 0 : 8 * group / kSpan;
      if constexpr (!kEarly) {
        const float2 pair = kShape.swapped() ? load_floats(cols + 32 * group) : float2{kept[span], kept[span]};
        return {rows[0] * pair.x, rows[0] * pair.y, rows[1] * pair.x, rows[1] * pair.y};
      }
      if (kShape.shifts() && 8 * group % kSpan == 0) {
        return {firsts[4 * span], firsts[4 * span + 1], firsts[4 * span + 2], firsts[4 * span + 3]};
      }
      return {spans[2 * span], spans[2 * span], spans[2 * span + 1], spans[2 * span + 1]};
    }
  };

  __device__ __forceinline__ static void clear(Totals<kShape>& totals) {
#pragma unroll
    for (Total<kShape>& total : totals) total = 0;
  }

  __device__ __forceinline__ void take_turn() const { sync_named(2 + block_.warp / 4, 256); }
  __device__ __forceinline__ void pass_turn() const { arrive_named(3 - block_.warp / 4, 256); }

  __device__ __forceinline__ int next_stage() {
    const int stage = cursor_.stage;
    wait_for_phase(block_.full(stage), cursor_.parity);
    cursor_.advance(block_.p.schedule.stages);
    return stage;
  }

  __device__ __forceinline__ void release(int stage) const {
    if constexpr (kShape.sums == Sums::kGrouped) __syncwarp();  // every lane has read its scales
    if (releases_) arrive_in_cluster(empty_ + 8 * stage);
  }

  template <class Sums>
  __device__ __forceinline__ void start(Sums& sums, int stage, int first_col, bool add, int band = 0) const {
    const uint32_t offset = stage * (block_.stage_bytes() >> 4);
    if (kShape.shifts()) first_col += first_cols_[band];
    if (kTakesTurns) take_turn();
    start_wgmma(sums, rows_ + offset + band * kBandOver16, cols_ + offset + first_col * (kStageDepth / 16), add);
    if (kTakesTurns) pass_turn();
  }

  __device__ __forceinline__ StageScales read_scales(int stage) const {
    StageScales scales{};
    if constexpr (kShape.sums == Sums::kGrouped) {
      const uint32_t staged = block_.stage_scales(stage);
      scales.rows[0] = load_float(staged + 4 * (16 * block_.warp + lane() / 4));
      scales.rows[1] = load_float(staged + 4 * (16 * block_.warp + lane() / 4 + 8));
      scales.cols = staged + 4 * (kShape.height() + 2 * (lane() % 4));
      if constexpr (!kShape.swapped()) {
        const uint32_t kept = staged + 4 * (kShape.height() + (kShape.shifts() ? 1 : 0));
#pragma unroll
        for (int i = 0; i < StageScales::kSpans; ++i) scales.kept[i] = load_float(kept + 4 * i);
        if constexpr (StageScales::kEarly) scales.multiply_out(kShape.shifts() ? load_float(kept - 4) : 0, back_);
      }
    }
    return scales;
  }

  // Waits for the partial sums, with `kPending` later ones still running, and adds them to the totals. The stage is
  // released as early as its scales allow.
  template <int kPending, int kPiece>
  __device__ __forceinline__ void promote(Totals<kShape>& totals, Partials& partials, const StageScales& scales,
                                          int stage) const {
    constexpr bool kReadsStage = kShape.sums == Sums::kGrouped && kShape.swapped();
    wait_for_wgmma<kPending>();
    if (!kReadsStage && kPiece == kPieces - 1) release(stage);
    claim(partials);
#pragma unroll
    for (int group = 0; group < kPieceWidth / 8; ++group) {
      const int whole_group = kPiece * kPieceWidth / 8 + group;
      std::array<float, 4> products{};
      if constexpr (kShape.sums == Sums::kGrouped) products = scales.at(whole_group);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto partial = static_cast<float>(partials[4 * group + i]);
        float& total = totals[4 * whole_group + i];
        if constexpr (kShape.sums == Sums::kGrouped) {
          total = fmaf(partial, products[i], total);  // as scaled_sum does
        } else {
          total += partial;
        }
      }
    }
    claim(totals);  // or the additions might be put off past the next start, which overwrites the partial sums
    if (kReadsStage) release(stage);
  }

  // A narrow wgmma is mostly latency, which two at once share.
  __device__ __forceinline__ void multiply_two_stages(Totals<kShape>& totals) {
    const int first_stage = next_stage();
    if constexpr (kShape.sums == Sums::kDirect) {
      start(totals, first_stage, 0, true);
      const int second_stage = next_stage();
      start(totals, second_stage, 0, true);
      wait_for_wgmma<1>();
      release(first_stage);
      wait_for_wgmma<0>();
      release(second_stage);
    } else {
      Partials first;
      Partials second;
      start(first, first_stage, 0, false);
      const int second_stage = next_stage();
      start(second, second_stage, 0, false);
      const StageScales first_scales = read_scales(first_stage);
      const StageScales second_scales = read_scales(second_stage);
      promote<1, 0>(totals, first, first_scales, first_stage);
      promote<0, 0>(totals, second, second_scales, second_stage);
    }
  }

  const Block<kShape>& block_;
  Cursor cursor_;
  uint32_t rows_;  // where this warpgroup's operands lie in stage 0, as wgmma's descriptors count
  uint32_t cols_;
  int first_cols_[2]{};  // of a shifted tile's bands
  int back_ = 0;         // how far this thread's first column has moved back past the tile's first channel
  uint32_t empty_;       // lane i signals block i of a pair
  bool releases_ = lane() < (block_.paired() ? 2 : 1);
};

}  // namespace gemm8::impl::sm90
