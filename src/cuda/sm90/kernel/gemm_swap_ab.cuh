// The swap-AB kernel, for few tokens, where streaming the weight is all the time. A CTA has one tile and at most half
// of a multiprocessor, so the next launch fits beside it and keeps memory busy while this one ends.
//
//   4 or 8 warps   consumers: multiply 64 or 128 channels by all tokens, and run the epilogue
//   2 warps        producers: the weight, and the activation
//   4 or 8 more    load the weight instead, if its rows are unaligned
#pragma once

#include "cuda/sm90/kernel/epilogue_swap_ab.cuh"
#include "cuda/sm90/kernel/load_unaligned.cuh"
#include "cuda/sm90/kernel/split_k.cuh"

namespace gemm8::impl::sm90 {

// A split's cluster meets before the mainloop if its parts have space of their own, and else after it.
template <Config kConfig>
__device__ __forceinline__ bool meets_early(const Cta<kConfig>& cta) {
  return SwapEpilogue<kConfig>::kEarly && cta.p.layout.parts != kConfig.stages_offset();
}

// A producer must not arrive long before the consumers do: that hangs under compute-sanitizer.
template <Config kConfig, class Produce>
__device__ __forceinline__ void produce_swapped(const Cta<kConfig>& cta, const Produce& produce) {
  if (meets_early(cta)) cta.join_split();
  produce();
  if (!meets_early(cta)) cta.join_split();
  cta.leave_split();
}

template <Config kConfig>
__device__ __forceinline__ void consume_swapped(const Cta<kConfig>& cta) {
  const WorkTile tile = TileIterator<kConfig>(cta).current();
  Consumer<kConfig> consumer(cta);
  SwapEpilogue<kConfig> epilogue(cta, tile);
  SplitK<kConfig> split(cta);
  constexpr bool kEarly = SwapEpilogue<kConfig>::kEarly;
  const bool has_space = meets_early(cta);
  if (kEarly) split.prepare(), epilogue.aim();
  if (has_space) cta.meet_if_split();
  gpu::wait_for_earlier_kernels();
  if (kEarly) epilogue.request();
  Totals<kConfig> totals{};
  if constexpr (kConfig.takes_zero_points()) {
    ZeroPoints<kConfig> zero_points;
    if (cta.p.gemm.has_zero_points()) zero_points.request(cta, tile), zero_points.start(totals);
  }
  consumer.stream(totals);
  if (!kEarly) split.prepare();
  if (!has_space) cta.meet_if_split();
  if (split.reduce(totals)) epilogue.store(totals);
}

template <Config kConfig>
__device__ __forceinline__ void run_swap_ab(const DenseParameters& p) {
  const Cta<kConfig> cta{p};
  cta.start();
  const int producer = cta.warp - kConfig.consumer_warps();
  if (producer >= 0) {
    return produce_swapped(cta, [&] {
      if (kConfig.realigns() && producer >= kConfig.producer_warps()) {
        produce_unaligned_weight(cta);
      } else if (producer == 1) {
        produce_activation(cta);
      } else if (!kConfig.realigns() || kConfig.block_scaled()) {
        produce_weight(cta);
      }
    });
  }
  consume_swapped(cta);
}

// Two CTAs fit a multiprocessor. If their sums allow, so does a quantizer's between them, with 8K registers.
template <int kWarpgroups, int kWidth, Form kForm>
inline constexpr int kMostRegisters =
    (kWidth <= 64 && kForm == Form::kDense ? 57344 : 65536) /
    16 / Config{Family::kSwapAB, Type::kFp8, Accumulation::kDirect, kWarpgroups, kWidth, kForm}.threads() * 8;

// nvcc cannot launch a kernel whose template argument is a struct, so the configuration is spelled out.
template <Type kFormat, Accumulation kAccumulation, int kWarpgroups, int kWidth, Form kForm>
__global__ void __maxnreg__((kMostRegisters<kWarpgroups, kWidth, kForm>))
    gemm_swap_ab(const __grid_constant__ DenseParameters p) {
  run_swap_ab<Config{Family::kSwapAB, kFormat, kAccumulation, kWarpgroups, kWidth, kForm}>(p);
}

}  // namespace gemm8::impl::sm90
