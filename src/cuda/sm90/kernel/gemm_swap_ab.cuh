// The swap-AB kernel, for few tokens, where streaming the weight is all the time. A CTA takes at most half of a
// multiprocessor, so the next launch fits beside it and keeps memory busy while this one ends. It has one tile, unless
// the GEMM is grouped. MXFP4 can only be wgmma's rows, so it also has tiles of many tokens, which fill a
// multiprocessor.
//
//   4 or 8 warps   consumers: multiply 64 to 256 channels by all tokens, and run the epilogue
//   1 warp         loads the weight
//   1 warp         loads the activation; or 8 quantize it, or 3 gather many tokens
//   4 or 8 more    load the weight instead, if its rows are unaligned
#pragma once

#include "cuda/sm90/kernel/epilogue_swap_ab.cuh"

#include "cuda/sm90/kernel/producers.cuh"
#include "cuda/sm90/kernel/split_k.cuh"

namespace gemm8::impl::sm90 {

// A split's cluster meets before the mainloop if its parts have space of their own, and else after it.
template <Config kConfig>
__device__ __forceinline__ bool meets_early(const Cta<kConfig>& cta) {
  return SwapEpilogue<kConfig>::kEarly && cta.p.layout.parts != kConfig.stages_offset();
}

// epilogue_tokens.cuh and epilogue_mxfp4.cuh have overloads of this.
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

// Two CTAs fit a multiprocessor. If their sums allow, they leave 8K registers for a quantizer between them. The widest
// activated tile has so many sums that only a CTA of 64 channels fits beside it.
constexpr int most_registers(const Config& config) {
  if (config.widens()) return config.width <= 16 ? 96 : 168;
  if (config.grouped()) return config.width <= 16 ? 64 : 96;
  if (config.activates() && config.width > 32) return 128;
  return (config.width <= 64 && !config.quantizes() && !config.realigns() ? 57344 : 65536) / 16 / config.threads() * 8;
}

template <class C>
__global__ void __maxnreg__(most_registers(C::kConfig)) gemm_swap_ab(const __grid_constant__ typename C::Parameters p) {
  constexpr Config kConfig = C::kConfig;
  const Cta<kConfig> cta{p};
  cta.start();
  if (cta.warp < kConfig.consumer_warps()) {
    if constexpr (kConfig.trades_registers()) claim_registers<224>();
    return consume_swapped(cta);
  }
  if constexpr (kConfig.trades_registers()) release_registers<56>();
  if constexpr (kConfig.sorts_sums()) {
    produce(cta);
    cta.attend_split();
  } else {  // a producer must not arrive long before the consumers do: that hangs under compute-sanitizer
    if (meets_early(cta)) cta.join_split();
    produce(cta);
    if (!meets_early(cta)) cta.join_split();
    cta.leave_split();
  }
}

}  // namespace gemm8::impl::sm90
