// The swap-AB mainloop for MXFP4 weights. A warp takes a strip, whose two halves it widens and multiplies in turn, so
// that a thread has four neighbouring channels. While one half's wgmma runs, the other's sums are promoted, and its
// next rows widened. The activation's scales go into the promotion, and the weight's are left to the epilogue.
#pragma once

#include "cuda/sm90/kernel/pipeline.cuh"
#include "cuda/sm90/kernel/widen.cuh"

namespace gemm8::impl::sm90 {

template <Config kConfig>
class WideningConsumer {
 public:
  static constexpr int kPieces = kConfig.pieces();
  static constexpr int kTokens = kConfig.width / kPieces;  // of a piece
  using Sums = float[kTokens / 2];
  using Totals = Sums[kPieces][2];

  __device__ __forceinline__ explicit WideningConsumer(const Cta<kConfig>& cta) : cta_(cta) {}

  // Adds to `totals`. A short tile leaves its later pieces out.
  template <int kUsed = kPieces>
  __device__ __forceinline__ void run(Totals& totals, int tokens) {
    if constexpr (kUsed > 1) {
      if (tokens <= (kUsed - 1) * kTokens) return run<kUsed - 1>(totals, tokens);
    }
    multiply<kUsed>(totals);
  }

 private:
  using Scales = float2[kTokens / 8];
  static constexpr int kStageBytes = layout_of(kConfig, {.tile = {.tokens = kConfig.width}}).stage_bytes;

  struct Stage {
    int index;
    uint32_t offset;
  };

  // Two warps to a scheduler hide little latency, so each load from shared memory comes a step before its use. No wgmma
  // may still be running when the loop turns, or the compiler waits for every one.
  template <int kUsed>
  __device__ __forceinline__ void multiply(Totals& totals) {
    WidenedRows rows[2];
    PackedRows packed;
    Sums partials[2];
    Scales scales;
    Stage next = next_stage();
    packed.load(source_, next.offset);
    rows[0].widen(packed);
    packed.load(source_, next.offset, 1);
#pragma unroll 1
    for (int left = cta_.k_blocks.count; left > 0; --left) {
      const Stage stage = next;
      const uint64_t first_cols = descriptor(cols_ + stage.offset / 16);
      const auto cols = [&](int piece) { return first_cols + piece * (kTokens * kBlockK / 16); };
      rows[0].multiply(partials[0], cols(0));
      read_scales(scales, stage, 0);
      rows[1].widen(packed);
#pragma unroll
      for (int piece = 0; piece + 1 < kUsed; ++piece) {
        rows[1].multiply(partials[1], cols(piece));
        promote<1>(totals[piece][0], partials[0], scales);
        rows[0].multiply(partials[0], cols(piece + 1));
        promote<1>(totals[piece][1], partials[1], scales);
        read_scales(scales, stage, piece + 1);
      }
      rows[1].multiply(partials[1], cols(kUsed - 1));
      if (left > 1) next = next_stage();
      packed.load(source_, next.offset);
      promote<1>(totals[kUsed - 1][0], partials[0], scales);
      if (left > 1) rows[0].widen(packed);
      packed.load(source_, next.offset, 1);
      promote<0>(totals[kUsed - 1][1], partials[1], scales);
      release(stage);
    }
  }

  __device__ __forceinline__ Stage next_stage() {
    const int stage = state_.stage;
    wait_for_phase(cta_.full(stage), state_.parity);
    if (kConfig.gathers()) fence_before_tma();  // cp.async wrote the tokens
    state_.advance(cta_.p.schedule.stages);
    return {stage, static_cast<uint32_t>(stage * kStageBytes)};
  }

  __device__ __forceinline__ void release(const Stage& stage) const {
    __syncwarp();  // every lane has read its scales
    if (releases_) arrive(cta_.empty(stage.index));
  }

  __device__ __forceinline__ void read_scales(Scales& scales, const Stage& stage, int piece) const {
#pragma unroll
    for (int run = 0; run < kTokens / 8; ++run) {
      scales[run] = load_floats(scales_ + stage.index * kConfig.stage_scale_bytes() + 4 * (piece * kTokens + 8 * run));
    }
  }

  // Waits for the partial sums, with `kPending` later ones still running.
  template <int kPending>
  __device__ __forceinline__ static void promote(Sums& totals, Sums& partials, const Scales& scales) {
    wait_for_wgmma<kPending>();
    fence_operands(partials);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      totals[i] = fmaf(partials[i], i % 2 == 0 ? scales[i / 4].x : scales[i / 4].y, totals[i]);
    }
    fence_operands(totals);  // or the additions might be put off past the next start, which overwrites the partial sums
  }

  const Cta<kConfig>& cta_;
  PipelineState state_;
  // These are opaque to the compiler, which would work them out again for every stage.
  PackedRows::Source source_{cta_.stages() + cta_.warp * kStripBytes};
  uint32_t cols_ = uniform((cta_.stages() + cta_.p.layout.activation) % (1U << 18) / 16);
  bool releases_ = fresh_lane() == 0;
  uint32_t scales_ = cta_.stage_scales(0, false) + 8 * (fresh_lane() % 4);
};

}  // namespace gemm8::impl::sm90
