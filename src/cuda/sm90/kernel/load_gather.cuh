// Loads a tile's tokens row by row with cp.async, so that they may lie anywhere, and no row is read that is not real.
// The rest of the stage holds garbage, whose sums are dropped. Eight lanes take a row.
#pragma once

#include "cuda/sm90/kernel/tiles_grouped.cuh"

namespace gemm8::impl::sm90 {

template <Config kConfig>
class GatherLoader {
 public:
  // `index` counts the gathering warps.
  __device__ __forceinline__ GatherLoader(const Cta<kConfig>& cta, int index)
      : cta_(cta), p_(cta.p), first_row_(kRows * index) {}

  // It also lets the next kernel start, shortly before its last loads.
  __device__ __forceinline__ void run() {
    TileIterator<kConfig> tiles(cta_);
    if (tiles.none()) return;
    do {
      const WorkTile tile = tiles.current();
      if (!kConfig.activates()) gpu::wait_for_earlier_kernels();  // a first GEMM's table has been waited for
      int left = kConfig.passes() * tile.k_blocks.count;
      const int lead = min(p_.schedule.lead, left - 1);
#pragma unroll 1
      for (int pass = 0; pass < kConfig.passes(); ++pass) {
        aim_at(tile);
#pragma unroll 1
        for (int step = 0; step < tile.k_blocks.count; ++step) {
          load();
          if (--left == lead && tiles.is_last()) gpu::let_next_kernel_read();
        }
      }
    } while (tiles.advance());
    wait_for_copies();
  }

 private:
  static constexpr int kRows = round_up(ceil_div(kConfig.tokens(), kConfig.activation_needs().warps), 8);  // of a warp
  static constexpr int kRuns = ceil_div(kRows, 32);

  __device__ __forceinline__ void aim_at(const WorkTile& tile) {
    const GroupStrides offsets = cta_.offsets(tile);
    const GemmProblem& gemm = p_.gemm;
    int sources[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      sources[i] = cta_.activation_row(tile, first_row_ + 32 * i + lane());
      scales_[i] = &gemm.scale_a.at(sources[i], tile.k_blocks.first) + offsets.scale_a;
    }
    rows_left_ = tile.tokens - first_row_ - lane() / 8;
    const int col = tile.k_blocks.first * kBlockK + 16 * (lane() % 8);
    cols_left_ =
        round_up(static_cast<int>(gemm.k()), kConfig.widens() ? kBlockK : 1) - col;  // shuffled rows are padded
    const uint8_t* first = static_cast<const uint8_t*>(gemm.a.data) + offsets.a + (cols_left_ > 0 ? col - kBlockK : 0);
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const unsigned source = __shfl_sync(~0U, sources[i / 8], 4 * (i % 8) + lane() / 8);
      from_[i] = first + uint64_t{source} * static_cast<uint32_t>(gemm.a.row_stride);
    }
  }

  // Columns past K become zeros, since garbage there might be NaN. Each row keeps a pointer of its own: a copy holds
  // its address register for some 100 cycles, and the next must not wait for that.
  __device__ __forceinline__ void load() {
    const uint32_t to = cta_.stages() + state_.stage * cta_.stage_bytes() + p_.layout.activation +
                        (first_row_ + lane() / 8) * kBlockK + 16 * (lane() % 8 ^ lane() / 8);
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      from_[i] += cols_left_ > 0 ? kBlockK : 0;
      asm volatile("" : "+l"(from_[i]));
    }
    wait_for_phase(cta_.empty(state_.stage), state_.parity ^ 1);
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      asm volatile(
          "{ .reg .pred real, outside;\n"
          "  setp.gt.s32 real, %2, %3;\n"
          "  setp.le.s32 outside, %4, 0;\n"
          "  @real cp.async.cg.shared.global.L2::256B [%0], [%1], 16, outside; }" ::"r"((to ^ i % 2 * 64) +
                                                                                        4 * i * kBlockK),
          "l"(from_[i]), "r"(rows_left_), "r"(4 * i), "r"(cols_left_)
          : "memory");
    }
    if constexpr (kConfig.block_scaled()) {
      const uint32_t scales = cta_.stage_scales(state_.stage, !kConfig.swapped()) + 4 * (first_row_ + lane());
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        copy_float_if(32 * i + lane() < min(kRows, kConfig.tokens() - first_row_), scales + 4 * 32 * i, scales_[i]);
        scales_[i] += p_.gemm.scale_a.group_stride;
      }
    }
    arrive_when_copied(cta_.full(state_.stage));
    state_.advance(p_.schedule.stages);
    cols_left_ -= kBlockK;
  }

  const Cta<kConfig>& cta_;
  const Parameters<kConfig>& p_;
  int first_row_;
  PipelineState state_;
  int cols_left_;
  int rows_left_;  // from this lane's first on
  const uint8_t* from_[kRows / 4];
  const float* scales_[kRuns];
};

// The ids can be read a microsecond or two before the table. Meanwhile each consumer warp keeps memory busy with the
// first two stages of some tile that the first slots will need.
template <Config kConfig>
__device__ __forceinline__ void prefetch_by_ids(const Cta<kConfig>& cta) {
  const ExpertParameters& p = cta.p;
  const unsigned index = cta.warp * gridDim.x + blockIdx.x;
  if (2 * index >= p.early_boxes) return;
  const unsigned split = p.schedule.tile.split;
  const unsigned rows = ceil_div(static_cast<unsigned>(p.gemm.n()), kScaleBlock);
  const unsigned per_token = p.routing.slots();
  const unsigned slots = per_token * static_cast<unsigned>(p.gemm.m());
  const unsigned slot = index / split / rows % slots;
  const int k_block = p.scheduler.k_blocks[index % split].first + 2 * (index / split / rows / slots);
  const int expert = p.routing.expert_of(slot / per_token, slot % per_token);
  const int row = static_cast<int>(index / split % rows) * kScaleBlock;
  if (expert < 0 || !elect_one()) return;
  for (int step = 0; step < 2; ++step) {
    prefetch_box<kConfig.widens() ? 4 : 3>(p.weight, {(k_block + step) * kBlockK, row, p.strides.w != 0 ? expert : 0});
  }
}

template <Config kConfig>
requires(kConfig.gathers()) __device__ __forceinline__ void load_activation(const Cta<kConfig>& cta, int index) {
  GatherLoader<kConfig>(cta, index).run();
}

}  // namespace gemm8::impl::sm90
