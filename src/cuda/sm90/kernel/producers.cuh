// Gives each warp after the consumers its role. A loader's file defines its overload of load_activation, load_weight or
// write_weight, and an epilogue's that of assist_epilogue. A file of instances includes those that it uses.
#pragma once

#include "cuda/sm90/kernel/load_tma.cuh"

namespace gemm8::impl::sm90 {

// For the producers' first warpgroup, or under swap-AB all of them.
template <Config kConfig>
__device__ __forceinline__ void produce(const Cta<kConfig>& cta) {
  const int index = cta.warp - kConfig.consumer_warps();
  if constexpr (kConfig.swapped() && kConfig.weight_needs().more_warps > 0) {
    if (index >= kConfig.producer_warps()) return write_weight(cta);
  }
  if (index == 0) {
    if (!kConfig.realigns() || kConfig.block_scaled()) load_weight(cta);
  } else if (!kConfig.trades_registers() || index < kConfig.loading_warps()) {
    load_activation(cta, index - 1);
  } else if constexpr (!kConfig.swapped()) {
    const int assistant = index - kConfig.loading_warps();
    if (assistant == 0 || cta.delegates_stores()) assist_epilogue(cta, assistant);
  }
}

}  // namespace gemm8::impl::sm90
