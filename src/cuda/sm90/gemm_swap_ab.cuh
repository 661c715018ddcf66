// The swap-AB kernel, for few tokens, where streaming the weight is all the time. A block has one tile and at most half
// of a multiprocessor, so the next launch fits beside it and keeps memory busy while this one ends.
//
//   4 or 8 warps   consumers: multiply 64 or 128 channels by all tokens, and run the split-K epilogue
//   2 warps        producers: the weight, and the activation
//   4 or 8 more    load the weight instead, if its rows are unaligned
#pragma once

#include "cuda/sm90/epilogue_split_k.cuh"
#include "cuda/sm90/producer_unaligned.cuh"

namespace gemm8::impl::sm90 {

template <Config kConfig>
__device__ __forceinline__ void run_swap_ab(const DenseParameters& p) {
  const Block<kConfig> block{p};
  block.start();
  const int producer = block.warp - kConfig.consumer_warps();
  if (producer >= 0) {
    if (kConfig.realigns() && producer >= kConfig.producer_warps()) {
      produce_unaligned_weight(block);
    } else if (producer == 1) {
      produce_activation(block);
    } else if (!kConfig.realigns() || kConfig.block_scaled()) {
      produce_weight(block);
    }
    return block.attend_split();
  }

  const WorkTile tile = Tiles<kConfig>(block).current();
  Consumer<kConfig> consumer(block);
  TermLoader<kConfig, Block<kConfig>::kConsumerThreads> terms(block, tile);
  const SplitKEpilogue<kConfig> epilogue(block, tile);
  gpu::wait_for_earlier_kernels();
  terms.request();
  Totals<kConfig> totals{};
  if constexpr (kConfig.takes_zero_points()) {  // while the first stage lands
    if (p.product.has_zero_points()) ZeroPoints<kConfig>(block, tile, block.warp).remove_from(totals);
  }
  consumer.swap_ab(totals);
  terms.deliver();
  epilogue.store(totals);
}

// nvcc cannot launch a kernel whose template argument is a struct, so the configuration is spelled out.
template <Type kFormat, Accumulation kAccumulation, int kWarpgroups, int kWidth, Form kForm>
__global__ void __launch_bounds__(Config{Family::kSwapAB, kFormat, kAccumulation, kWarpgroups, kWidth, kForm}.threads(),
                                  2) gemm_swap_ab(const __grid_constant__ DenseParameters p) {
  run_swap_ab<Config{Family::kSwapAB, kFormat, kAccumulation, kWarpgroups, kWidth, kForm}>(p);
}

}  // namespace gemm8::impl::sm90
