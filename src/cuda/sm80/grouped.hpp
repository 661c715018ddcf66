// The family's grouped kernel, which also makes both GEMMs of an expert layer. Plain C++.
#pragma once

#include "core/experts.hpp"
#include "cuda/device/hidden.hpp"
#include "cuda/device/tile_scheduler.hpp"
#include "cuda/sm80/tiles.hpp"

namespace gemm8::impl::sm80 {

// A tile is one cell of channels wide, so that a block finds the scale of a group of hidden values alone.
// Both fit the 99 KB of sm_86, sm_89 and sm_120.
struct GroupedTiles {
  static constexpr std::array<Tile, 2> kAll{
      {{kScaleBlock, 16, 16, 16, kScaleBlock, 5}, {kScaleBlock, 64, 32, 32, kScaleBlock, 4}}};
};

struct GroupedJob {
  GroupedGemm gemm;
  gpu::GroupedScheduler scheduler;
  // Only for an expert layer's first GEMM. Its rows of `a` are gathered, and its results are gated and quantized.
  const int* token_of_row = nullptr;
  gpu::HiddenOutput hidden;

  GEMM8_HOST_DEVICE bool gated() const { return token_of_row != nullptr; }
};

// Starts a block for each unit that the scheduler may have.
void launch_grouped(size_t tile, const GroupedJob& job, int blocks, const Context& context);

}  // namespace gemm8::impl::sm80
