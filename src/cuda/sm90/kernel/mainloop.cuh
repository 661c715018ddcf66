// The consumers' mainloops, which multiply the pipeline's stages as they land.
#pragma once

#include <array>

#include "cuda/sm90/kernel/pipeline.cuh"
#include "cuda/sm90/kernel/wgmma.cuh"
#include "numeric/epilogue.hpp"

namespace gemm8::impl::sm90 {

template <Config kConfig>
using Partial = std::conditional_t<kConfig.format == Type::kInt8, int32_t, float>;

template <Config kConfig>
using Total = std::conditional_t<kConfig.direct(), Partial<kConfig>, float>;

template <Config kConfig>
using Totals = Total<kConfig>[kConfig.width / 2];

// Each loop takes one tile's blocks of K. The cooperative ones lend their idle time to the epilogue of the tile before.
template <Config kConfig>
class Consumer {
 public:
  __device__ __forceinline__ explicit Consumer(const Cta<kConfig>& cta) : cta_(cta) {
    const uint32_t weight = cta.stages() % (1U << 18) / 16;  // the higher bits are the CTA's rank in its cluster
    const uint32_t activation = weight + cta.p.layout.activation / 16;
    rows_ = (kConfig.swapped() ? weight : activation) + (kConfig.pingpong() ? 0 : cta.warp / 4 * k64RowsOver16);
    cols_ = kConfig.swapped() ? activation : weight;
    empty_ = cta.multicasts() ? in_cta(cta.empty(0), lane() % 2) : cta.empty(0);
    if (kTakesTurns && cta.warp >= 4) pass_turn();
  }

  // Loading is the limit, so a stage is released at once. It adds to `totals`.
  __device__ __forceinline__ void stream(Totals<kConfig>& totals) {
    int left = k_blocks_;
    if constexpr (kConfig.double_buffers()) {
      constexpr int kTogether = kConfig.grouped() ? 2 : 4;
#pragma unroll 1
      for (; left >= kTogether; left -= kTogether) multiply_stages<kTogether>(totals);
    }
#pragma unroll 1
    for (; left > 0; --left) multiply_stages<1>(totals);
    fence_operands(totals);
  }

  // Gives whether this warpgroup has any of the tile's tokens. If not, it only releases the stages.
  template <class TileEnd>
  __device__ __forceinline__ bool cooperative(Totals<kConfig>& totals, const WorkTile& tile, TileEnd& epilogue) {
    alone_ = kConfig.grouped() && tile.tokens <= 64;
    if (alone_ != 0 && cta_.warp >= 4) {
      epilogue.after_start();
#pragma unroll 1
      for (int step = 0; step < k_blocks_; ++step) release(next_stage());
      epilogue.before_end();
      return false;
    }
    if constexpr (kConfig.direct()) {
      accumulate(totals, epilogue);
    } else if constexpr (kTakesTurns) {
      alternate(totals, epilogue);
    } else {
      for (float& total : totals) total = 0;
      stream(totals);
      epilogue.before_end();
    }
    return true;
  }

  // `hand_over` lets the other warpgroup start, once this one's last stage is under way.
  template <class HandOver>
  __device__ __forceinline__ void pingpong(Totals<kConfig> (&halves)[2], const HandOver& hand_over) {
    int previous = next_stage();
    start(halves[0], previous, 0, kConfig.zero_points);
    start(halves[1], previous, 0, kConfig.zero_points, 1);
#pragma unroll 1
    for (int step = 1; step < k_blocks_; ++step) {
      const int stage = next_stage();
      start(halves[0], stage, 0, true);
      start(halves[1], stage, 0, true, 1);
      wait_for_wgmma<2>();
      release(previous);
      previous = stage;
    }
    hand_over();
    wait_for_wgmma<0>();
    release(previous);
    fence_operands(halves[0]);
    fence_operands(halves[1]);
  }

  __device__ __forceinline__ void skip_tile() { state_.advance(cta_.p.schedule.stages, k_blocks_); }

  __device__ __forceinline__ void finish() {
    alone_ = 0;
    if (kTakesTurns && cta_.warp < 4) take_turn();
  }

 private:
  static constexpr bool kTakesTurns = !kConfig.swapped() && !kConfig.direct() && !kConfig.double_buffers();
  static constexpr int k64RowsOver16 = 64 * kBlockK / 16;
  static constexpr int kParts = kConfig.promotions();
  static constexpr int kPartWidth = kConfig.width / kParts;
  using Partials = Partial<kConfig>[kPartWidth / 2];

  // A stage's block scales for this thread. Two warpgroups have no registers for one of each column.
  struct StageScales {
    static constexpr int kSpan =
        kConfig.scales_columns() ? 4 : kConfig.scale_span();  // columns for each that a thread needs
    static constexpr bool kKept =
        !kConfig.scales_columns() || (kConfig.warpgroups == 1 && kConfig.width <= 64 && !kConfig.realigns());
    static constexpr int kSpans = kKept ? kConfig.width / kSpan : 1;
    float rows[2];
    uint32_t cols;
    float kept[round_up(kSpans, 4)];
    float products[2 * kSpans];

    // While wgmma runs.
    __device__ __forceinline__ void multiply_out() {
      if constexpr (kConfig.block_scaled() && !kConfig.scales_columns()) {
#pragma unroll
        for (int i = 0; i < 2 * kSpans; ++i) products[i] = rows[i % 2] * kept[i / 2];
        fence_operands(products);
      }
    }

    // For this thread's four sums in a run of eight columns.
    __device__ __forceinline__ std::array<float, 4> at(int run) const {
      if constexpr (kConfig.scales_columns()) {
        const float2 pair = kKept ? float2{kept[2 * run], kept[2 * run + 1]} : load_floats(cols + 32 * run);
        return {rows[0] * pair.x, rows[0] * pair.y, rows[1] * pair.x, rows[1] * pair.y};
      }
      const int span = 8 * run / kSpan;
      return {products[2 * span], products[2 * span], products[2 * span + 1], products[2 * span + 1]};
    }
  };

  template <class TileEnd>
  __device__ __forceinline__ void accumulate(Totals<kConfig>& totals, TileEnd& epilogue) {
    // Outside the loop, the compiler can see that the first step overwrites the totals, which frees their registers.
    int previous = next_stage();
    start(totals, previous, 0, kConfig.zero_points);
    epilogue.after_start();
#pragma unroll 1
    for (int step = 1; step < k_blocks_; ++step) {
      const int stage = next_stage();
      start(totals, stage, 0, true);
      wait_for_wgmma<1>();
      release(previous);
      previous = stage;
      epilogue.beside(step);
    }
    epilogue.before_end();
    wait_for_wgmma<0>();
    release(previous);
    fence_operands(totals);
  }

  // The two warpgroups take turns, and one must promote and start again while the other multiplies. So nothing but the
  // promotion lies between a wait and the next start: the loop's own branch and the wait for the next stage come while
  // wgmma runs. In the plain order, the loop is 10-15% slower.
  template <class TileEnd>
  __device__ __forceinline__ void alternate(Totals<kConfig>& totals, TileEnd& epilogue) {
    Partials partials;
    int stage = next_stage();
    start(partials, stage, 0, false);
    epilogue.after_start();
#pragma unroll
    for (float& total : totals) total = 0;
    // A narrow wgmma is over before its scales could be read, so they are read a stage ahead.
    constexpr bool kReadsAhead = kConfig.width < 128;
    StageScales upcoming = kReadsAhead ? read_scales(stage) : StageScales{};
#pragma unroll 1
    for (int left = k_blocks_ - 1;; --left) {
      StageScales scales = kReadsAhead ? upcoming : read_scales(stage);
      scales.multiply_out();
      if constexpr (kParts == 2) {
        promote<0, 0>(totals, partials, scales, stage);
        start(partials, stage, kPartWidth, false);
      }
      if (left == 0) {
        epilogue.before_end();
        return promote<0, kParts - 1>(totals, partials, scales, stage);
      }
      const int next = next_stage();
      if (kReadsAhead) upcoming = read_scales(next);
      promote<0, kParts - 1>(totals, partials, scales, stage);
      stage = next;
      start(partials, stage, 0, false);
    }
  }

  // A warpgroup that is alone meets only itself. A barrier under a condition would be moved before the promotion.
  __device__ __forceinline__ void take_turn() const { sync_named(2 + cta_.warp / 4 + 2 * alone_, 256 >> alone_); }
  __device__ __forceinline__ void pass_turn() const { arrive_named(3 - cta_.warp / 4 + 2 * alone_, 256 >> alone_); }

  __device__ __forceinline__ int next_stage() {
    const int stage = state_.stage;
    wait_for_phase(cta_.full(stage), state_.parity);
    if (kConfig.gathers()) fence_before_tma();  // cp.async wrote the tokens
    state_.advance(cta_.p.schedule.stages);
    return stage;
  }

  __device__ __forceinline__ void release(int stage) const {
    if constexpr (kConfig.block_scaled()) __syncwarp();  // every lane has read its scales
    if (releases_) arrive_in_cluster(empty_ + 8 * stage);
  }

  template <class Sums>
  __device__ __forceinline__ void start(Sums& sums, int stage, int first_col, bool add, int half = 0) const {
    const uint32_t offset = stage * (cta_.stage_bytes() >> 4);
    if (kTakesTurns) take_turn();
    // A narrow wgmma would be over before the other warpgroup had woken.
    start_wgmma(sums, rows_ + offset + half * k64RowsOver16, cols_ + offset + first_col * (kBlockK / 16), add, [&] {
      if (kTakesTurns && kConfig.width < 128) pass_turn();
    });
    if (kTakesTurns && kConfig.width >= 128) pass_turn();
  }

  __device__ __forceinline__ StageScales read_scales(int stage) const {
    StageScales scales{};
    if constexpr (kConfig.block_scaled()) {
      const uint32_t rows = row_scales_ + stage * kConfig.stage_scale_bytes();
      const uint32_t cols = col_scales_ + stage * kConfig.stage_scale_bytes();
      scales.rows[0] = load_float(rows);
      scales.rows[1] = load_float(rows + 4 * 8);
      scales.cols = cols;
#pragma unroll
      for (int i = 0; StageScales::kKept && i < StageScales::kSpans; i += kConfig.swapped() ? 2 : 4) {
        if constexpr (kConfig.swapped()) {
          const float2 pair = load_floats(scales.cols + 16 * i);
          scales.kept[i] = pair.x, scales.kept[i + 1] = pair.y;
        } else if constexpr (StageScales::kSpans == 1) {
          scales.kept[i] = load_float(cols);
        } else {
          const uint4 four = load_shared(cols + 4 * i);
          memcpy(scales.kept + i, &four, sizeof four);
        }
      }
    }
    return scales;
  }

  // Waits for the partial sums, with `kPending` later ones still running, and adds them to the totals. The stage is
  // released as early as its scales allow.
  template <int kPending, int kPart>
  __device__ __forceinline__ void promote(Totals<kConfig>& totals, Partials& partials, const StageScales& scales,
                                          int stage) const {
    constexpr bool kReadsStage = kConfig.block_scaled() && !StageScales::kKept;
    wait_for_wgmma<kPending>();
    if (!kReadsStage && kPart == kParts - 1) release(stage);
    fence_operands(partials);
#pragma unroll
    for (int run = 0; run < kPartWidth / 8; ++run) {
      const int whole_run = kPart * kPartWidth / 8 + run;
      std::array<float, 4> products{};
      if constexpr (kConfig.block_scaled()) products = scales.at(whole_run);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& total = totals[4 * whole_run + i];
        const auto partial = static_cast<float>(partials[4 * run + i]);
        total = kConfig.block_scaled() ? scaled_sum(partial, products[i], 1, total) : total + partial;
      }
    }
    fence_operands(totals);  // or the additions might be put off past the next start, which overwrites the partial sums
    if (kReadsStage && kPart == kParts - 1) release(stage);
  }

  // A narrow wgmma is mostly latency, so each starts before the one before it has ended. None may still be running when
  // a loop turns, or the compiler waits for every one.
  template <int kStages>
  __device__ __forceinline__ void multiply_stages(Totals<kConfig>& totals) {
    Partials partials[2];
    int stages[2];
    const auto begin = [&](int i) {
      stages[i] = next_stage();
      if constexpr (kConfig.direct()) {
        start(totals, stages[i], 0, true);
      } else {
        start(partials[i], stages[i], 0, false);
      }
    };
    const auto end = [&]<int kPending>(int i, const StageScales& scales) {
      if constexpr (kConfig.direct()) {
        wait_for_wgmma<kPending>();
        release(stages[i]);
      } else {
        promote<kPending, 0>(totals, partials[i], scales, stages[i]);
      }
    };
    begin(0);
#pragma unroll
    for (int i = 1; i < kStages; ++i) {
      const StageScales scales = read_scales(stages[(i - 1) % 2]);  // or their latency holds up the next wgmma
      begin(i % 2);
      end.template operator()<1>((i - 1) % 2, scales);
    }
    end.template operator()<0>((kStages - 1) % 2, read_scales(stages[(kStages - 1) % 2]));
  }

  const Cta<kConfig>& cta_;
  int k_blocks_ = cta_.k_blocks.count;
  PipelineState state_;
  uint32_t rows_;  // where this warpgroup's operands lie in stage 0, as wgmma's descriptors count
  uint32_t cols_;
  uint32_t empty_;  // under multicast, lane i signals CTA i
  int alone_ = 0;   // 1 while the other warpgroup sits this tile out
  // Of stage 0. They are opaque to the compiler, which would work them out again for every stage.
  uint32_t row_scales_ = cta_.stage_scales(0) + 4 * (16 * cta_.warp + (fresh_lane() / 4 & ~cta_.scale_mask()));
  uint32_t col_scales_ = uniform(cta_.stage_scales(0, false)) + (kConfig.scales_columns() ? 8 * (fresh_lane() % 4) : 0);
  bool releases_ = fresh_lane() < (cta_.multicasts() ? 2 : 1);
};

}  // namespace gemm8::impl::sm90
