// What all warps of a CTA share: its shared memory, the pipeline's barriers, and its way through the tiles.
//
//   full[stage]   completes when both operands' bytes have landed, and their block scales if there are any.
//   empty[stage]  completes when every consumer warp that reads the stage is done: in both CTAs, under multicast.
//   spare_barrier[place]   completes when a grouped kernel's next tile has been queued, or a split's sums are in.
//   terms_full, terms_empty   do the same for a tile's scales and bias, except under swap-AB.
//   staged_full[warpgroup], staged_empty[warpgroup]   pass staged results to a store warp, and their space back.
//
// A cluster meets at its start under multicast. Under split-K it meets when there is space for the partial sums.
#pragma once

#include "cuda/device/dependency.cuh"
#include "cuda/sm90/kernel/parameters.hpp"
#include "cuda/sm90/kernel/ptx.cuh"

namespace gemm8::impl::sm90 {

using gpu::WorkTile;

static __device__ float unit_scale = 1;  // what is copied in place of a scale that is applied elsewhere

// One 16-byte load gives a thread the epilogue's terms for two neighbouring channels.
struct alignas(16) ChannelPair {
  float scale[2];
  float bias[2];
};

template <Config kConfig>
struct SharedHeader {
  uint64_t full[kMaxStages];
  uint64_t empty[kMaxStages];
  uint64_t terms_full;
  uint64_t terms_empty;
  uint64_t staged_full[2];
  uint64_t staged_empty[2];
  ChannelPair channels[kConfig.channels() / 2];
  float token_scales[kConfig.tokens()];
};

struct PipelineState {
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

template <Config kConfig>
struct Cta {
  using Header = SharedHeader<kConfig>;
  static_assert(sizeof(Header) <= kConfig.header_bytes());
  static constexpr int kConsumerThreads = 32 * kConfig.consumer_warps();

  const Parameters<kConfig>& p;
  int warp = uniform(static_cast<int>(threadIdx.x / 32));
  uint32_t base = uniform(shared_address(memory()));
  gpu::ClusterRank rank{multicasts() ? rank_in_cluster() : 0, multicasts() ? 0 : rank_in_cluster()};
  Share k_blocks = p.scheduler.k_blocks[rank.split];  // of each of its tiles

  __device__ __forceinline__ bool multicasts() const {
    return !kConfig.swapped() && !kConfig.gathers() && p.schedule.tile.multicast > 1;
  }
  __device__ __forceinline__ int scale_mask() const { return kConfig.swapped() ? p.scale_mask : 0; }
  __device__ __forceinline__ bool delegates_stores() const { return kConfig.delegates_stores(p.gemm.out.type); }

  __device__ __forceinline__ static std::byte* memory() {
    extern __shared__ __align__(1024) std::byte shared_memory[];
    return shared_memory;
  }
  __device__ __forceinline__ static Header& header() { return *reinterpret_cast<Header*>(memory()); }
  __device__ __forceinline__ uint32_t full(int stage) const { return base + offsetof(Header, full) + 8 * stage; }
  __device__ __forceinline__ uint32_t empty(int stage) const { return base + offsetof(Header, empty) + 8 * stage; }
  __device__ __forceinline__ uint32_t spare_barrier(int place) const { return full(kConfig.max_stages() + place); }
  __device__ __forceinline__ uint32_t queued_tile(int place) const { return empty(kConfig.max_stages() + place); }
  __device__ __forceinline__ uint32_t terms_full() const { return base + offsetof(Header, terms_full); }
  __device__ __forceinline__ uint32_t terms_empty() const { return base + offsetof(Header, terms_empty); }
  __device__ __forceinline__ uint32_t staged_full(int i) const { return base + offsetof(Header, staged_full) + 8 * i; }
  __device__ __forceinline__ uint32_t staged_empty(int i) const {
    return base + offsetof(Header, staged_empty) + 8 * i;
  }
  __device__ __forceinline__ uint32_t stages() const { return base + kConfig.stages_offset(); }

  __device__ __forceinline__ int stage_bytes() const {
    return kConfig.swapped() ? p.layout.stage_bytes : (kConfig.tokens() + kConfig.channels()) * kBlockK;
  }

  // The scales of wgmma's rows come first, then those of its columns.
  __device__ __forceinline__ uint32_t stage_scales(int stage, bool of_rows = true) const {
    constexpr int kOfRows = kConfig.staged_scales(kConfig.swapped() ? Operand::kWeight : Operand::kActivation);
    return base + p.layout.stage_scales + stage * kConfig.stage_scale_bytes() + (of_rows ? 0 : 4 * kOfRows);
  }

  // From group 0's operands to a tile's, in elements.
  __device__ __forceinline__ GroupStrides offsets(const WorkTile& tile) const {
    if constexpr (!kConfig.grouped()) {
      return {};
    } else {
      const auto [a, scale_a, out, w, scale_w, bias] = p.strides;
      const int64_t group = tile.group;
      return {a * group, scale_a * group, out * group, w * group, scale_w * group, bias * group};
    }
  }

  // The operands' rows for a tile's channel or token `index`. Past an edge they repeat the last.
  __device__ __forceinline__ int weight_row(const WorkTile& tile, int index) const {
    return min(unclamped_weight_row(tile, index), static_cast<int>(p.gemm.n()) - 1);
  }
  __device__ __forceinline__ int unclamped_weight_row(const WorkTile& tile, int index) const {
    if constexpr (kConfig.activates()) return p.hidden.weight_row(tile.channel, index);
    return tile.channel + index;
  }
  __device__ __forceinline__ int activation_row(const WorkTile& tile, int index) const {
    const int row = tile.token + min(index, tile.tokens - 1);
    if constexpr (kConfig.gathers() && kConfig.activates()) return p.token_of_row[row];
    return row;
  }

  // A weight's scales by channel are left to the epilogue where a stage has no room for them.
  __device__ __forceinline__ bool scales_channels_last() const {
    if (!kConfig.block_scaled()) return true;
    return !kConfig.swapped() && p.gemm.scale_w.granularity == Granularity::kRow;
  }

  __device__ __forceinline__ void start() const {
    constexpr int kArrivals = kConfig.weight_needs().arrivals + kConfig.activation_needs().arrivals;
    // Barriers are set up one by one whatever the lanes do, so several warps share the work.
    if (warp < 4 && elect_one()) {
#pragma unroll 1
      for (int stage = warp; stage < p.schedule.stages; stage += 4) {
        init_barrier(full(stage), kArrivals);
        init_barrier(empty(stage), kConfig.warps_on_a_tile() * (multicasts() ? 2 : 1));
      }
      publish_barriers();
    }
    if (warp == kConfig.consumer_warps() && elect_one()) {
      if (!kConfig.realigns()) prefetch_map(p.weight);
      if (kConfig.activation == ActivationLoader::kTma) prefetch_map(p.activation);
      if constexpr (!kConfig.swapped()) {
        init_barrier(terms_full(), 32);
        init_barrier(terms_empty(), 32 * kConfig.warps_on_a_tile());
      }
    }
    if (kConfig.has_store_warps() && warp / 2 == 2 && elect_one()) {
      init_barrier(staged_full(warp % 2), 128);
      init_barrier(staged_empty(warp % 2), 1);
    }
    if (kConfig.grouped() && warp >= 6 && warp < 8 && lane() < kConfig.queued_tiles() / 2) {
      init_barrier(spare_barrier(2 * lane() + warp % 2), 1);
    }
    __syncthreads();
    if (multicasts()) {
      cluster_arrive();
      cluster_wait();
    }
  }

  __device__ __forceinline__ static void sync_consumers() { sync_named(1, kConsumerThreads); }

  // The cluster's barrier counts every warp, whether it takes part in a split's sum or not.
  __device__ __forceinline__ void join_split() const {
    __syncwarp();
    if (p.schedule.tile.split > 1) cluster_arrive();
  }
  __device__ __forceinline__ void leave_split() const {
    __syncwarp();
    if (p.schedule.tile.split > 1) cluster_wait();
  }
  __device__ __forceinline__ void meet_if_split() const {
    join_split();
    leave_split();
  }
  __device__ __forceinline__ void attend_split() const {
    meet_if_split();
    if (kConfig.sorts_sums()) meet_if_split();  // their sums are read from afar, so no CTA may end before that
  }
};

// A CTA's tiles. Every role walks them by itself. The grouped kernels have a form of their own, which may give none.
template <Config kConfig, bool kGrouped = kConfig.grouped()>
class TileIterator {
 public:
  __device__ __forceinline__ explicit TileIterator(const Cta<kConfig>& cta) : cta_(cta), p_(cta.p) {}

  __device__ __forceinline__ bool none() const {
    return kConfig.activates() && kConfig.persistent() && unit_ >= p_.schedule.clusters;
  }
  __device__ __forceinline__ bool is_last() const { return !exists(unit_ + p_.schedule.clusters); }
  __device__ __forceinline__ bool advance() { return exists(unit_ += p_.schedule.clusters); }

  // Or a neighbour of it. A swap-AB CTA's place in the grid is its tile's, which takes no division.
  __device__ __forceinline__ WorkTile current(int offset = 0) const {
    const TileIndex place{static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.z)};
    const int unit = unit_ + offset * p_.schedule.clusters;
    return p_.scheduler.at(kConfig.persistent() ? p_.scheduler.order[unit] : place, cta_.rank);
  }

 private:
  __device__ __forceinline__ bool exists(int unit) const { return kConfig.persistent() && unit < p_.scheduler.count(); }

  const Cta<kConfig>& cta_;
  const DenseParameters& p_;
  int unit_ = kConfig.persistent() ? cluster_index() : 0;
};

}  // namespace gemm8::impl::sm90
