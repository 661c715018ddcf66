// The cooperative kernel, for many tokens. A persistent CTA fills a multiprocessor, and its two consumer warpgroups
// share each tile. The producers run ahead into the next.
//
//   warps 0-7     consumers: each multiplies 16 tokens, and runs their epilogue
//   warp 8        loads the weight
//   warp 9        loads the activation; with warp 10, if it is gathered
//   the next      loads the epilogue's terms
//   warp 11       stores the tile before, where it is spare. Warp 10 helps where TMA cannot do it.
//   8 more        load the weight instead, if its rows are unaligned
#pragma once

#include "cuda/sm90/kernel/epilogue_tma.cuh"
#include "cuda/sm90/kernel/producers.cuh"
#include "cuda/sm90/kernel/split_k.cuh"

namespace gemm8::impl::sm90 {

// epilogue_gated.cuh has an overload of this.
template <Config kConfig>
__device__ __forceinline__ void consume_cooperatively(const Cta<kConfig>& cta) {
  TmaEpilogue<kConfig> epilogue(cta);
  TileIterator<kConfig> tiles(cta);
  Consumer<kConfig> consumer(cta);
  ZeroPoints<kConfig> zero_points;
  gpu::wait_for_earlier_kernels();
  if constexpr (kConfig.zero_points) zero_points.request(cta, tiles.current());
  for (bool more = !tiles.none(); more; tiles.advance()) {
    more = !tiles.is_last();
    WorkTile tile{};  // a dense one is not needed where a store warp does all the storing
    if (kConfig.grouped() || !kConfig.has_store_warps() || !more || !cta.p.stores_by_tma) tile = tiles.current();
    Totals<kConfig> totals;
    if constexpr (kConfig.zero_points) {
      zero_points.start(totals);
      if (more) zero_points.request(cta, tiles.current(1));
    }
    if (!consumer.cooperative(totals, tile, epilogue)) {
      epilogue.skip(more);
      continue;
    }
    if constexpr (kConfig.grouped()) {
      tile = tiles.current();  // so that it takes no registers in the mainloop
    } else if (kConfig.has_one_tile(cta.p.schedule.tile.split)) {
      if (kConfig.has_one_tile(1)) cta.sync_consumers();  // the staging space is the pipeline's
      SplitK<kConfig> split(cta);
      split.prepare();
      cta.meet_if_split();
      if (!split.reduce(totals)) break;
    }
    epilogue.store(totals, tile, more);
  }
  consumer.finish();
  epilogue.finish();
}

// The epilogue's warps.
template <Config kConfig>
__device__ __forceinline__ void assist_epilogue(const Cta<kConfig>& cta, int index) {
  WarpTileStore<kConfig> stores(cta);
  TileIterator<kConfig> tiles(cta);
  if (tiles.none()) return;
  TermLoader<kConfig> first(cta, tiles.current());
  gpu::wait_for_earlier_kernels();
  uint32_t parity = 1;
  if (index == 0) first.produce(parity);
  while (tiles.advance()) {
    parity ^= 1;
    if (index == 0) TermLoader<kConfig>(cta, tiles.current()).produce(parity);
    if constexpr (kConfig.has_store_warps()) {
      // With TMA one warp is enough, and the stores are better spread out.
      const int end = !cta.delegates_stores() ? 0 : cta.p.stores_by_tma ? 2 * index : index + 1;
#pragma unroll 1
      for (int warpgroup = cta.p.stores_by_tma ? 0 : index; warpgroup < end; ++warpgroup) {
        stores.store_for(warpgroup, tiles.current(-1), parity);
      }
    }
  }
}

// Three warpgroups start with 168 registers a thread, or 128 if they leave room, and five with 96. Shares that add up
// to more hang.
template <Config kConfig, class Consume>
__device__ __forceinline__ void run_persistent(const Cta<kConfig>& cta, const Consume& consume) {
  constexpr bool kHasWriters = kConfig.weight_needs().more_warps > 0;
  constexpr int kProducerRegisters = kConfig.gathers() ? 72 : kConfig.grouped() && kConfig.block_scaled() ? 56 : 40;
  cta.start();
  const int producer = cta.warp - kConfig.consumer_warps();
  if (kHasWriters && producer >= kConfig.producer_warps()) {
    release_registers<64>();
    // NOLINTNEXTLINE(bugprone-redundant-branch-condition): only a loader that has writers defines the function.
    if constexpr (kHasWriters) write_weight(cta);
    cta.attend_split();
  } else if (producer >= 0) {
    release_registers<kProducerRegisters>();
    produce(cta);
    cta.attend_split();
  } else {
    claim_registers<kHasWriters ? 152 : kConfig.leaves_room() ? 168 : (504 - kProducerRegisters) / 2>();
    consume();
  }
}

// In the launch bounds, a warpgroup that is never launched makes the compiler leave its registers free.
template <class C>
__global__ void __launch_bounds__(C::kConfig.threads() + (C::kConfig.leaves_room() ? 128 : 0), 1)
    gemm_cooperative(const __grid_constant__ typename C::Parameters p) {
  const Cta<C::kConfig> cta{p};
  run_persistent(cta, [&] { consume_cooperatively(cta); });
}

}  // namespace gemm8::impl::sm90
