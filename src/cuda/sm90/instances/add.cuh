// Compiles kernels of one format and one set of policies, and lists them for the tables.
#pragma once

#include "cuda/sm90/instances/list.hpp"
#include "cuda/sm90/kernel/gemm_pingpong.cuh"
#include "cuda/sm90/kernel/gemm_swap_ab.cuh"

namespace gemm8::impl::sm90 {

template <Type kFormat, Accumulation kAccumulation, Policies kPolicies = Policies{}>
struct Add {
  Instances& list;

  // One for each number of tokens.
  template <int kChannels, int... kTokens>
  void swap_ab() const {
    (add<Family::kSwapAB, kChannels / (kFormat == Type::kMxfp4 ? 128 : 64), kTokens>(), ...);
  }

  // These have 128 tokens: one for each number of channels.
  template <int... kChannels>
  void cooperative() const {
    (add<Family::kCooperative, 2, kChannels>(), ...);
  }
  template <int... kChannels>
  void pingpong() const {
    (add<Family::kPingpong, 2, kChannels>(), ...);
  }

  template <Family kFamily, int kWarpgroups, int kWidth, bool kZeroPoints = false>
  static Instance instance() {
    using C = Configured<kFamily, kFormat, kAccumulation, kWarpgroups, kWidth, kPolicies.scheduler,
                         kPolicies.activation, kPolicies.weight, kPolicies.epilogue, kZeroPoints>;
    if constexpr (kFamily == Family::kSwapAB) {
      return {C::kConfig, reinterpret_cast<const void*>(gemm_swap_ab<C>)};
    } else if constexpr (kFamily == Family::kCooperative) {
      return {C::kConfig, reinterpret_cast<const void*>(gemm_cooperative<C>)};
    } else {
      return {C::kConfig, reinterpret_cast<const void*>(gemm_pingpong<C>)};
    }
  }

  template <Family kFamily, int kWarpgroups, int kWidth>
  void add() const {
    list.push_back(instance<kFamily, kWarpgroups, kWidth>());
    constexpr Config kConfig{{kFamily, kFormat, kAccumulation, kWarpgroups, kWidth}, kPolicies};
    if constexpr (kConfig.takes_zero_points() && !kConfig.swapped()) {
      list.back().twin = instance<kFamily, kWarpgroups, kWidth, true>().kernel;
    }
  }
};

}  // namespace gemm8::impl::sm90
