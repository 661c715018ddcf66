// What the warps of a block share, in both families: its place in the grid, its shared memory and its barriers.
//
// Warp roles: the first 4 or 8 warps multiply and store (the consumers); one lane of the next loads operands; the one
// after that loads scales and bias.
//
// Barriers:
//   full[stage]   completes when the stage's bytes have landed, and with group scales when the 32 lanes' copies have.
//   empty[stage]  completes when every consumer warp that reads the stage is done: in both blocks, under multicast.
//   factors_full, factors_empty   do the same for a tile's scales and bias.
// A cluster meets at its start under multicast, after the partial sums are written under a split, and at its end.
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
  ChannelPair channels[kShape.channels() / 2];
  float token_scales[kShape.tokens()];
};

struct Tile {
  int token;
  int channel;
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
};

template <Shape kShape>
struct Block {
  static_assert(sizeof(Control<kShape>) <= kShape.control_bytes());
  static constexpr int kConsumerThreads = 32 * kShape.consumer_warps();

  const Parameters& p;
  int warp = warp_index();
  int pair_rank = rank_in_cluster() & (p.schedule.pair() - 1);
  int split_rank = rank_in_cluster() >> (p.schedule.pair() - 1);
  Share depth = p.depth_shares[split_rank];

  __device__ __forceinline__ static std::byte* memory() {
    extern __shared__ __align__(1024) std::byte shared_memory[];
    return shared_memory;
  }
  __device__ __forceinline__ static Control<kShape>& control() { return *reinterpret_cast<Control<kShape>*>(memory()); }
  __device__ __forceinline__ static uint32_t full(int stage) { return shared_address(control().full) + 8 * stage; }
  __device__ __forceinline__ static uint32_t empty(int stage) { return shared_address(control().empty) + 8 * stage; }
  __device__ __forceinline__ static uint32_t factors_full() { return shared_address(&control().factors_full); }
  __device__ __forceinline__ static uint32_t factors_empty() { return shared_address(&control().factors_empty); }
  __device__ __forceinline__ static uint32_t ring() { return shared_address(memory()) + kShape.control_bytes(); }

  // The scales of wgmma's rows, then those of its columns.
  __device__ __forceinline__ float* stage_scales(int stage) const {
    return reinterpret_cast<float*>(memory() + p.layout.stage_scales + stage * kShape.stage_scale_bytes());
  }

  __device__ __forceinline__ int rank_of(int split_index, int pair_index) const {
    return split_index * p.schedule.pair() + pair_index;
  }

  // A unit of work is a tile, or under multicast a pair of them.
  __device__ __forceinline__ static int first_unit() { return cluster_index(); }

  // The second tile of a pair may lie wholly outside the product. It multiplies zeros and stores nothing.
  __device__ __forceinline__ Tile tile(int unit) const {
    const Schedule& schedule = p.schedule;
    const TileIndex index = p.order[unit];
    const bool shares_weight = schedule.multicast == Multicast::kWeight;
    return {index.row * schedule.tokens_per_cluster() + (shares_weight ? pair_rank * schedule.tokens : 0),
            index.col * schedule.channels_per_cluster() + (shares_weight ? 0 : pair_rank * schedule.channels)};
  }

  __device__ __forceinline__ void start() const {
    // Barriers are set up one by one whatever the lanes do, so several warps share the work.
    if (warp < 4 && elect_one()) {
#pragma unroll 1
      for (int stage = warp; stage < p.schedule.stages; stage += 4) {
        init_barrier(full(stage), kShape.sums == Sums::kGrouped ? 1 + 32 : 1);
        init_barrier(empty(stage), kShape.consumer_warps() * p.schedule.pair());
      }
      publish_barriers();
    }
    if (warp == kShape.consumer_warps() && elect_one()) {
      prefetch_map(p.weight);
      prefetch_map(p.activation);
      init_barrier(factors_full(), 32);
      init_barrier(factors_empty(), kConsumerThreads);
    }
    __syncthreads();
    if (p.schedule.multicast != Multicast::kNone) {
      cluster_arrive();
      cluster_wait();
    }
  }

  __device__ __forceinline__ static void sync_consumers() { sync_named(1, kConsumerThreads); }

  // No block may end while another can still read its sums or signal its barriers.
  __device__ __forceinline__ void finish() const {
    if (p.schedule.cluster() == 1) return;
    __syncwarp();
    cluster_arrive();
    cluster_wait();
  }
};

}  // namespace gemm8::impl::sm90
