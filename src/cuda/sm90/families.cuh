// The two Hopper kernels. block.cuh gives their warp roles and barrier protocol, schedule.hpp their shared memory.
#pragma once

#include "cuda/sm90/loaders.cuh"
#include "cuda/sm90/reducer.cuh"
#include "cuda/sm90/slab_writer.cuh"

namespace gemm8::impl::sm90 {

// For few tokens, where streaming the weight is all the time. A block takes at most half of a multiprocessor, so the
// next launch fits beside it and keeps memory busy while this one ends.
template <Shape kShape>
__device__ __forceinline__ void run_decode(const Parameters& p) {
  const Block<kShape> block{p};
  block.start();
  if (block.warp >= kShape.consumer_warps()) return run_loaders(block);

  Multiplier<kShape> multiplier(block);
  uint32_t parity = 0;
  for (int unit = block.first_unit(); unit < p.order.count(); unit += p.schedule.clusters, parity ^= 1) {
    const Reducer<kShape> reducer(block, block.tile(unit));
    gpu::wait_for_earlier_kernels();
    Totals<kShape> totals{};  // left unset, they would hold their registers all through the last tile's end
    multiplier.multiply(totals, [](int) {});
    reducer.store(totals, parity);
  }
  block.finish();
}

// For many tokens. A block fills a multiprocessor and walks its tiles; the loaders run ahead into the next tile.
template <Shape kShape>
__device__ __forceinline__ void run_tile(const Parameters& p) {
  const Block<kShape> block{p};
  block.start();
  if (block.warp >= kShape.consumer_warps()) {
    // The three warpgroups start with 168 registers a thread. A split that adds up to more hangs.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    run_loaders(block);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Multiplier<kShape> multiplier(block);
    SlabWriter<kShape> writer(block);
    const int flush_step = min(3, block.depth.count - 1);
    uint32_t parity = 0;
    gpu::wait_for_earlier_kernels();
    for (int unit = block.first_unit(); unit < p.order.count(); unit += p.schedule.clusters, parity ^= 1) {
      const Tile tile = block.tile(unit);
      Totals<kShape> totals;
      multiplier.multiply(totals, [&](int step) {
        if (step == flush_step) writer.flush();
      });
      if (p.schedule.split > 1) {
        Reducer<kShape>(block, tile).store(totals, parity);
        break;
      }
      writer.store(totals, tile, parity);
    }
    multiplier.finish();
    writer.finish();
    block.finish();
  }
}

// nvcc cannot launch a kernel whose template argument is a struct, so the shape is spelled out.
template <Family kFamily, Type kFormat, Sums kSums, int kWarpgroups, int kWidth>
__global__ void __launch_bounds__(Shape{kFamily, kFormat, kSums, kWarpgroups, kWidth}.threads(),
                                  kFamily == Family::kDecode ? 2 : 1) product(const __grid_constant__ Parameters p) {
  constexpr Shape kShape{kFamily, kFormat, kSums, kWarpgroups, kWidth};
  if constexpr (kFamily == Family::kDecode) {
    run_decode<kShape>(p);
  } else {
    run_tile<kShape>(p);
  }
}

template <Type kFormat, Sums kSums>
struct Instances {
  template <Family kFamily, int kWarpgroups, int... kWidths>
  static void add(std::vector<Instance>& list) {
    (list.push_back({{kFamily, kFormat, kSums, kWarpgroups, kWidths}, product<kFamily, kFormat, kSums, kWarpgroups, kWidths>}), ...);
  }

  // A decode shape for each number of tokens.
  template <int kChannels, int... kTokens>
  static void decode(std::vector<Instance>& list) {
    add<Family::kDecode, kChannels / 64, kTokens...>(list);
  }

  // A tile of 128 tokens for each number of channels.
  template <int... kChannels>
  static void tile(std::vector<Instance>& list) {
    add<Family::kTile, 2, kChannels...>(list);
  }
};

}  // namespace gemm8::impl::sm90
