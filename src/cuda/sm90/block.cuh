// What the warps of a block share, in all families: its place in the grid, its shared memory and its barriers.
//
// Warp roles: the first 4 or 8 warps multiply and store (the consumers), the next loads the weight, and the next the
// activation. Outside the decode family two more follow: they load each tile's scales and bias, and are its senders.
// A realigning kernel ends with as many warps as multiply, which load the weight instead.
//
// Barriers:
//   full[stage]   completes when both operands' bytes have landed, and their group scales if there are any.
//   empty[stage]  completes when every consumer warp that reads the stage is done: in both blocks, under multicast.
//   factors_full, factors_empty   do the same for a tile's scales and bias, outside the decode family.
//   slabs_full[warpgroup], slabs_empty[warpgroup]   pass staged results to a sender, and their space back.
// A cluster meets at its start under multicast. Under a split it meets when the partial sums are written, and again
// when they have been read.
#pragma once

#include "cuda/common/dependency.cuh"
#include "cuda/sm90/parameters.hpp"
#include "cuda/sm90/ptx.cuh"

namespace gemm8::impl::sm90 {

// One 16-byte load gives a thread all that it needs for two neighbouring channels.
struct alignas(16) ChannelPair {
  float scale[2];
  float bias[2];
};

template <Shape kShape>
struct Control {
  uint64_t full[kMaxStages];
  uint64_t empty[kMaxStages];
  uint64_t factors_full;
  uint64_t factors_empty;
  uint64_t slabs_full[2];
  uint64_t slabs_empty[2];
  ChannelPair channels[kShape.loaded_channels() / 2];
  float token_scales[kShape.tokens()];
};

// A place in the ring of stages.
struct Cursor {
  int stage = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }

  __device__ __forceinline__ void advance(int stages, int steps) {
    parity ^= (stage + steps) / stages % 2;
    stage = (stage + steps) % stages;
  }
};

template <Shape kShape>
struct Block {
  static_assert(sizeof(Control<kShape>) <= kShape.control_bytes());
  static_assert(!kShape.shifts() || kShape.width % 64 == 0);
  static constexpr int kConsumerThreads = 32 * kShape.consumer_warps();
  static constexpr int kScaleLanes =
      std::min(32, kShape.staged_scales(Operand::kWeight)) + std::min(32, kShape.staged_scales(Operand::kActivation));

  const Parameters& p;
  int warp = uniform(static_cast<int>(threadIdx.x / 32));
  uint32_t base = uniform(shared_address(memory()));
  int pair_rank = paired() ? rank_in_cluster() : 0;
  int split_rank = paired() ? 0 : rank_in_cluster();
  Share depth = p.depth_shares[split_rank];

  __device__ __forceinline__ bool paired() const { return !kShape.swapped() && p.schedule.pair > 1; }

  // Whether this warp does.
  __device__ __forceinline__ bool realigns() const {
    return kShape.realigns() && warp >= kShape.consumer_warps() + kShape.loader_warps();
  }

  __device__ __forceinline__ bool sends() const { return kShape.sends(p.product.out.type); }

  __device__ __forceinline__ static std::byte* memory() {
    extern __shared__ __align__(1024) std::byte shared_memory[];
    return shared_memory;
  }
  __device__ __forceinline__ static Control<kShape>& control() { return *reinterpret_cast<Control<kShape>*>(memory()); }
  __device__ __forceinline__ uint32_t full(int stage) const {
    return base + offsetof(Control<kShape>, full) + 8 * stage;
  }
  __device__ __forceinline__ uint32_t empty(int stage) const {
    return base + offsetof(Control<kShape>, empty) + 8 * stage;
  }
  __device__ __forceinline__ uint32_t factors_full() const { return base + offsetof(Control<kShape>, factors_full); }
  __device__ __forceinline__ uint32_t factors_empty() const { return base + offsetof(Control<kShape>, factors_empty); }
  __device__ __forceinline__ uint32_t slabs_full(int group) const {
    return base + offsetof(Control<kShape>, slabs_full) + 8 * group;
  }
  __device__ __forceinline__ uint32_t slabs_empty(int group) const {
    return base + offsetof(Control<kShape>, slabs_empty) + 8 * group;
  }
  __device__ __forceinline__ uint32_t raw_lines() const { return base + kShape.control_bytes(); }
  __device__ __forceinline__ uint32_t ring() const { return base + kShape.ring_offset(); }

  __device__ __forceinline__ int stage_bytes() const {
    return kShape.swapped() ? p.layout.stage_bytes : (kShape.tokens() + kShape.loaded_channels()) * kStageDepth;
  }

  // The scales of wgmma's rows, then those of its columns.
  __device__ __forceinline__ uint32_t stage_scales(int stage) const {
    return base + p.layout.stage_scales + stage * kShape.stage_scale_bytes();
  }

  __device__ __forceinline__ static int first_unit() { return cluster_index(); }
  __device__ __forceinline__ bool next_unit(int& unit) const {
    return !kShape.swapped() && (unit += p.schedule.clusters) < p.tiling.order.count();
  }

  __device__ __forceinline__ Tile tile(int unit) const {
    if constexpr (kShape.shifts()) return p.tiling.at(p.schedule, p.shifting, unit, pair_rank);
    return p.tiling.at(p.schedule, unit, pair_rank);
  }

  __device__ __forceinline__ int token_at(Tile tile, int row) const {
    return kShape.shifts() ? p.shifting.token_at(tile, row) : tile.token + row;
  }

  __device__ __forceinline__ void start() const {
    // Barriers are set up one by one whatever the lanes do, so several warps share the work.
    if (warp < 4 && elect_one()) {
#pragma unroll 1
      for (int stage = warp; stage < p.schedule.stages; stage += 4) {
        init_barrier(full(stage), 1 + kShape.realigning_warps() + (kShape.sums == Sums::kGrouped ? kScaleLanes : 0));
        init_barrier(empty(stage), kShape.warps_on_a_tile() * p.schedule.pair);
      }
      publish_barriers();
    }
    if (warp == kShape.consumer_warps() && elect_one()) {
      if (!kShape.realigns()) prefetch_map(p.weight);
      prefetch_map(p.activation);
      if constexpr (!kShape.swapped()) {
        init_barrier(factors_full(), 32);
        init_barrier(factors_empty(), 32 * kShape.warps_on_a_tile());
      }
    }
    if (kShape.has_senders() && warp / 2 == 2 && elect_one()) {
      init_barrier(slabs_full(warp % 2), 128);
      init_barrier(slabs_empty(warp % 2), 1);
    }
    __syncthreads();
    if (paired()) {
      cluster_arrive();
      cluster_wait();
    }
  }

  __device__ __forceinline__ static void sync_consumers() { sync_named(1, kConsumerThreads); }

  __device__ __forceinline__ void meet_if_split() const {
    if (p.schedule.split == 1) return;
    __syncwarp();
    cluster_arrive();
    cluster_wait();
  }
};

}  // namespace gemm8::impl::sm90
