// The two Hopper kernels. block.cuh gives their warp roles and barrier protocol, schedule.hpp their shared memory.
#pragma once

#include "cuda/sm90/factors.cuh"
#include "cuda/sm90/loaders.cuh"
#include "cuda/sm90/reducer.cuh"
#include "cuda/sm90/slab_writer.cuh"

namespace gemm8::impl::sm90 {

template <Shape kShape>
__device__ __forceinline__ void load_each_tiles_factors(const Block<kShape>& block) {
  Factors<kShape, 32> factors(block);
  gpu::wait_for_earlier_kernels();
  int unit = block.first_unit();
  uint32_t parity = 0;
  do {
    wait_for_phase(block.factors_empty(), parity ^= 1);
    factors.request(block.tile(unit));
    factors.deliver();
    arrive(block.factors_full());
  } while (block.next_unit(unit));
}

template <Shape kShape>
__device__ __forceinline__ void run_loaders(const Block<kShape>& block) {
  const int role = block.warp - kShape.consumer_warps();
  if (role == 0) {
    load_weight(block);
  } else if (role == 1) {
    load_activation(block);
  } else if (!kShape.swapped() && role == 2) {
    load_each_tiles_factors(block);
  }
  if constexpr (kShape.sums == Sums::kGrouped) wait_for_copies();
  block.meet_if_split();  // when the partial sums are written
  block.meet_if_split();  // and when they have been read
}

// For few tokens, where streaming the weight is all the time. A block has one tile and at most half of a
// multiprocessor, so the next launch fits beside it and keeps memory busy while this one ends.
template <Shape kShape>
__device__ __forceinline__ void run_decode(const Parameters& p) {
  const Block<kShape> block{p};
  block.start();
  if (block.warp >= kShape.consumer_warps()) return run_loaders(block);

  const Tile tile = block.tile(block.first_unit());
  Multiplier<kShape> multiplier(block);
  Factors<kShape, Block<kShape>::kConsumerThreads> factors(block);
  const Reducer<kShape> reducer(block, tile);
  gpu::wait_for_earlier_kernels();
  factors.request(tile);
  Totals<kShape> totals;
  multiplier.stream(totals);
  factors.deliver();
  reducer.store(totals);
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
    int unit = block.first_unit();
    gpu::wait_for_earlier_kernels();
    for (bool more = true; more;) {
      const Tile tile = block.tile(unit);
      more = block.next_unit(unit);
      Totals<kShape> totals;
      if constexpr (kShape.sums == Sums::kDirect) {
        multiplier.accumulate(totals, writer);
      } else {
        multiplier.alternate(totals);
        writer.before_end();
      }
      if (p.schedule.split > 1) {
        Reducer<kShape>(block, tile).store(totals);
        break;
      }
      writer.store(totals, tile, more);
    }
    multiplier.finish();
    writer.finish();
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
    (list.push_back(
         {{kFamily, kFormat, kSums, kWarpgroups, kWidths}, product<kFamily, kFormat, kSums, kWarpgroups, kWidths>}),
     ...);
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
