// The three Hopper kernels. block.cuh gives their warp roles and barrier protocol, schedule.hpp their shared memory.
#pragma once

#include "cuda/sm90/factors.cuh"
#include "cuda/sm90/loaders.cuh"
#include "cuda/sm90/realigner.cuh"
#include "cuda/sm90/reducer.cuh"
#include "cuda/sm90/slab_writer.cuh"

namespace gemm8::impl::sm90 {

// Two spare warps. The first loads each tile's scales and bias. They also send the results of the tile before.
template <Shape kShape>
__device__ __forceinline__ void assist(const Block<kShape>& block, int index) {
  Slabs<kShape> slabs(block);
  gpu::wait_for_earlier_kernels();
  int unit = block.first_unit();
  int previous = -1;
  uint32_t parity = 1;
  do {
    if (index == 0) {
      Factors<kShape, 32> factors(block);
      factors.request(block.tile(unit));
      wait_for_phase(block.factors_empty(), parity);
      factors.deliver();
      arrive(block.factors_full());
    }
    if constexpr (kShape.has_senders()) {
      // With TMA one warp is enough, and the stores are better spread out.
      const int end = previous < 0 || !block.sends() ? 0 : block.p.stores_by_tma ? 2 * index : index + 1;
#pragma unroll 1
      for (int group = block.p.stores_by_tma ? 0 : index; group < end; ++group) {
        slabs.send_for(group, block.tile(previous), parity);
      }
    }
    previous = unit;
    parity ^= 1;
  } while (block.next_unit(unit));
}

template <Shape kShape>
__device__ __forceinline__ void run_loaders(const Block<kShape>& block) {
  const int role = block.warp - kShape.consumer_warps();
  if (role == 0) {
    if constexpr (!kShape.realigns() || kShape.sums == Sums::kGrouped) load_weight(block);
  } else if (role == 1) {
    load_activation(block);
  } else if constexpr (!kShape.swapped()) {
    if (role == 2 || (role == 3 && block.sends())) assist(block, role - 2);
  }
  if constexpr (kShape.sums == Sums::kGrouped) wait_for_copies();
  block.meet_if_split();  // when the partial sums are written
  block.meet_if_split();  // and when they have been read
}

template <Shape kShape>
__device__ __forceinline__ void run_realigner(const Block<kShape>& block) {
  if constexpr (kShape.realigns()) Realigner<kShape>(block).run();
  block.meet_if_split();
  block.meet_if_split();
}

// For few tokens, where streaming the weight is all the time. A block has one tile and at most half of a
// multiprocessor, so the next launch fits beside it and keeps memory busy while this one ends.
template <Shape kShape>
__device__ __forceinline__ void run_decode(const Parameters& p) {
  const Block<kShape> block{p};
  block.start();
  if (block.realigns()) return run_realigner(block);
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

// For many tokens. The two warpgroups share each tile.
template <Shape kShape>
__device__ __forceinline__ void consume_tiles(const Block<kShape>& block) {
  Multiplier<kShape> multiplier(block);
  SlabWriter<kShape> writer(block);
  int unit = block.first_unit();
  gpu::wait_for_earlier_kernels();
  for (bool more = true; more;) {
    const int own_unit = unit;
    more = block.next_unit(unit);
    Tile tile{};  // not needed where a sender does all the storing
    if (!kShape.has_senders() || !more || !block.p.stores_by_tma) tile = block.tile(own_unit);
    if constexpr (kShape.shifts()) multiplier.aim_at(tile);
    Totals<kShape> totals;
    if constexpr (kShape.sums == Sums::kDirect) {
      multiplier.accumulate(totals, writer);
    } else {
      multiplier.alternate(totals, writer);
    }
    if (kShape.reduces(block.p.schedule.split)) {
      Reducer<kShape>(block, tile).store(totals);
      break;
    }
    writer.store(totals, tile, more);
  }
  multiplier.finish();
  writer.finish();
}

// The warpgroups take the tiles in turn, so one stores its results while the other multiplies. They meet once for each
// tile: when its owner has started its last stage, and the other is done with the staging space.
template <Shape kShape>
__device__ __forceinline__ void relay_tiles(const Block<kShape>& block) {
  Multiplier<kShape> multiplier(block);
  SlabWriter<kShape> writer(block);
  const int group = block.warp / 4;
  int unit = block.first_unit();
  gpu::wait_for_earlier_kernels();
  int owner = 0;
  // They come from different code, so each waits at a barrier of its own. Two pairs of these are used in turn.
  const auto meet = [&] {
    arrive_named(2 + 2 * owner + (group ^ 1), 256);
    sync_named(2 + 2 * owner + group, 256);
  };
  do {
    if (owner == group) {
      if constexpr (kShape.shifts()) multiplier.aim_at(block.tile(unit));
      Totals<kShape> bands[2];
      multiplier.relay(bands, [&] {
        wait_for_phase(block.factors_full(), group);
        meet();
      });
      writer.store_bands(bands, block.tile(unit));
    } else {
      multiplier.skip_tile();
      meet();
    }
    owner ^= 1;
  } while (block.next_unit(unit));
}

// A block fills a multiprocessor and walks its tiles; the loaders run ahead into the next tile.
template <Shape kShape>
__device__ __forceinline__ void run_tiles(const Parameters& p) {
  // Three warpgroups start with 168 registers a thread, and five with 96. A split that adds up to more hangs.
  constexpr int kConsumerRegisters = kShape.realigns() ? 152 : 232;
  const Block<kShape> block{p};
  block.start();
  if (block.realigns()) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 64;");
    run_realigner(block);
  } else if (block.warp >= kShape.consumer_warps()) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    run_loaders(block);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    if constexpr (kShape.relays()) {
      relay_tiles(block);
    } else {
      consume_tiles(block);
    }
  }
}

// nvcc cannot launch a kernel whose template argument is a struct, so the shape is spelled out.
template <Family kFamily, Type kFormat, Sums kSums, int kWarpgroups, int kWidth, Mends kMends>
__global__ void __launch_bounds__(Shape{kFamily, kFormat, kSums, kWarpgroups, kWidth, kMends}.threads(),
                                  kFamily == Family::kDecode ? 2 : 1) product(const __grid_constant__ Parameters p) {
  constexpr Shape kShape{kFamily, kFormat, kSums, kWarpgroups, kWidth, kMends};
  if constexpr (kFamily == Family::kDecode) {
    run_decode<kShape>(p);
  } else {
    run_tiles<kShape>(p);
  }
}

template <Type kFormat, Sums kSums, Mends kMends = Mends::kNothing>
struct Instances {
  template <Family kFamily, int kWarpgroups, int... kWidths>
  static void add(std::vector<Instance>& list) {
    (list.push_back({{kFamily, kFormat, kSums, kWarpgroups, kWidths, kMends},
                     product<kFamily, kFormat, kSums, kWarpgroups, kWidths, kMends>}),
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

  template <int... kChannels>
  static void relay(std::vector<Instance>& list) {
    add<Family::kRelay, 2, kChannels...>(list);
  }
};

}  // namespace gemm8::impl::sm90
