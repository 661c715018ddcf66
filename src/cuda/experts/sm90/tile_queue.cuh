// How a grouped kernel's roles get their tiles. Finding one takes loads and divisions, so the weight's producer does it
// once, and passes the tile on through a queue in shared memory. The queue is longer than any role can fall behind, so
// no barrier guards its places against the next lap.
#pragma once

#include "cuda/common/tile_dealer.cuh"
#include "cuda/experts/sm90/products.hpp"
#include "cuda/sm90/mainloop.cuh"

namespace gemm8::impl::sm90 {

template <Config kConfig>
class Tiles<kConfig, true> {
 public:
  __device__ __forceinline__ explicit Tiles(const Block<kConfig>& block) : block_(block) {
    if (!block.p.table_is_ready) gpu::wait_for_earlier_kernels();
  }

  __device__ __forceinline__ bool none() const { return token(index_) < 0; }
  __device__ __forceinline__ bool is_last() const { return token(index_ + 1) < 0; }
  __device__ __forceinline__ bool advance() { return token(++index_) >= 0; }

  // Or the one before it.
  __device__ __forceinline__ WorkTile current(int offset = 0) const {
    return block_.p.scheduler.unpacked({token(index_ + offset), word(index_ + offset, 1)}, block_.k_blocks);
  }

 private:
  static constexpr unsigned kLength = kConfig.queued_tiles();

  __device__ __forceinline__ int token(unsigned index) const {
    wait_for_phase(block_.spare_barrier(index % kLength), index / kLength % 2);
    return word(index, 0);
  }

  __device__ __forceinline__ int word(unsigned index, int which) const {
    return uniform(load_element<int>(block_.queued_tile(index % kLength) + 4 * which));
  }

  const Block<kConfig>& block_;
  unsigned index_ = 0;
};

// Once the table is known, nothing holds its loads back. As a rule it keeps the queue one tile ahead of them, the table
// two and the counter three.
//
// But the tiles of an expert layer's first product are long, and unequal. Claimed so soon, neighbours would start far
// apart, and each would read their common operands from memory. So there a tile is claimed just before it is needed.
template <Config kConfig>
requires(kConfig.grouped()) __device__ __forceinline__ void produce_weight(const Block<kConfig>& block) {
  constexpr bool kLate = kConfig.claims_late();
  constexpr int kLatency = 2;                       // of L2, in stages
  constexpr unsigned kFewestWaves = kLate ? 5 : 8;  // with fewer, one tile more on some block costs too much
  const Schedule& schedule = block.p.schedule;
  Tiles<kConfig> tiles(block);
  Producer<kConfig, Operand::kWeight> producer(block);
  gpu::TileDealer dealer(block.p.scheduler, cluster_index(), schedule.clusters, kFewestWaves);
  unsigned dealt = 0;
  const auto deal = [&] {
    const auto [token, rest] = dealer.tile(block.rank);
    const unsigned place = dealt++ % kConfig.queued_tiles();
    if (elect_one()) {
      store_shared(block.queued_tile(place), __int_as_float(token), __int_as_float(rest));
      arrive(block.spare_barrier(place));
    }
    if (!kLate && token >= 0) dealer.look_up(2), dealer.claim();
  };
  deal();
  for (bool more = !tiles.none(); more; more = tiles.advance()) {
    WorkTile tile = tiles.current();
#pragma unroll 1
    for (int pass = 0; pass < kConfig.passes(); ++pass, tile.channel += static_cast<int>(block.p.product.out.cols)) {
      const int first_lap = dealt == 1 ? min(schedule.stages, block.k_blocks.count) : 0;
      int left = block.k_blocks.count - first_lap;
      const auto load_all_but = [&](int stages) {
        producer.load(left - stages);
        left = min(left, stages);
      };
      producer.aim_at(tile);
      producer.template load<true>(first_lap);
      if constexpr (kLate) {
        load_all_but(2 * kLatency + 1);
        dealer.claim();
        load_all_but(kLatency + 1);
        dealer.look_up(1);
        load_all_but(1);
      }
      if (pass == 0) deal();
      producer.load(left);
    }
  }
  producer.finish();
}

}  // namespace gemm8::impl::sm90
