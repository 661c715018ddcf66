// How a grouped kernel's roles get their tiles. Finding one takes loads and divisions, so the weight's producer does it
// once, and passes the tile on through a queue in shared memory. The queue is longer than any role can fall behind, so
// no barrier guards its places against the next lap.
#pragma once

#include "cuda/device/dynamic_scheduler.cuh"

#include "cuda/sm90/kernel/load_tma.cuh"

namespace gemm8::impl::sm90 {

template <Config kConfig>
class TileIterator<kConfig, true> {
 public:
  __device__ __forceinline__ explicit TileIterator(const Cta<kConfig>& cta) : cta_(cta) {}

  __device__ __forceinline__ void wait_for_table() const {
    if (!cta_.p.table_is_ready) gpu::wait_for_earlier_kernels();
  }

  // Every role asks this first.
  __device__ __forceinline__ bool none() const { return wait_for_table(), token(index_) < 0; }
  __device__ __forceinline__ bool is_last() const { return token(index_ + 1) < 0; }
  __device__ __forceinline__ bool advance() { return token(++index_) >= 0; }

  // Or the one before it.
  __device__ __forceinline__ WorkTile current(int offset = 0) const {
    return cta_.p.scheduler.unpacked({token(index_ + offset), word(index_ + offset, 1)}, cta_.k_blocks);
  }

 private:
  static constexpr unsigned kLength = kConfig.queued_tiles();

  __device__ __forceinline__ int token(unsigned index) const {
    wait_for_phase(cta_.spare_barrier(index % kLength), index / kLength % 2);
    return word(index, 0);
  }

  __device__ __forceinline__ int word(unsigned index, int which) const {
    return uniform(load_element<int>(cta_.queued_tile(index % kLength) + 4 * which));
  }

  const Cta<kConfig>& cta_;
  unsigned index_ = 0;
};

// Once the table is known, nothing holds its loads back. As a rule it keeps the queue one tile ahead of them, the table
// two and the counter three.
//
// But the tiles of an expert layer's first GEMM are long, and unequal. Claimed so soon, neighbours would start far
// apart, and each would read their common operands from memory. So there a tile is claimed just before it is needed.
template <Config kConfig>
requires(kConfig.grouped()) __device__ __forceinline__ void load_weight(const Cta<kConfig>& cta) {
  constexpr bool kLate = kConfig.claims_late();
  constexpr int kLatency = 2;                       // of L2, in stages
  constexpr unsigned kFewestWaves = kLate ? 5 : 8;  // with fewer, one tile more on some CTA costs too much
  const Schedule& schedule = cta.p.schedule;
  TileIterator<kConfig> tiles(cta);
  TmaLoader<kConfig, Operand::kWeight> loader(cta);
  tiles.wait_for_table();
  gpu::DynamicScheduler scheduler(cta.p.scheduler, cluster_index(), schedule.clusters, kFewestWaves);
  unsigned dealt = 0;
  const auto deal = [&] {
    const auto [token, rest] = scheduler.tile(cta.rank);
    const unsigned place = dealt++ % kConfig.queued_tiles();
    if (elect_one()) {
      store_shared(cta.queued_tile(place), __int_as_float(token), __int_as_float(rest));
      arrive(cta.spare_barrier(place));
    }
    if (!kLate && token >= 0) scheduler.look_up(2), scheduler.claim();
  };
  deal();
  for (bool more = !tiles.none(); more; more = tiles.advance()) {
    const WorkTile tile = tiles.current();
#pragma unroll 1
    for (int pass = 0; pass < kConfig.passes(); ++pass) {
      const int first_lap = dealt == 1 ? min(schedule.stages, cta.k_blocks.count) : 0;
      int left = cta.k_blocks.count - first_lap;
      const auto load_all_but = [&](int stages) {
        loader.load(left - stages);
        left = min(left, stages);
      };
      loader.aim_at(tile, pass);
      loader.template load<true>(first_lap);
      if constexpr (kLate) {
        load_all_but(2 * kLatency + 1);
        scheduler.claim();
        load_all_but(kLatency + 1);
        scheduler.look_up(1);
        load_all_but(1);
      }
      if (pass == 0) deal();
      loader.load(left);
    }
  }
  loader.finish();
}

}  // namespace gemm8::impl::sm90
