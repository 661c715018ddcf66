// Compiles kernels of one format, and lists them for the table.
#pragma once

#include "cuda/sm90/kernel/gemm_pingpong.cuh"
#include "cuda/sm90/kernel/gemm_swap_ab.cuh"

namespace gemm8::impl::sm90 {

template <Type kFormat, Accumulation kAccumulation, Form kForm = Form::kDense>
struct Instances {
  std::vector<Instance>& list;

  // One for each number of tokens.
  template <int kChannels, int... kTokens>
  void swap_ab() const {
    (add(Family::kSwapAB, kChannels, kTokens, gemm_swap_ab<kFormat, kAccumulation, kChannels / 64, kTokens, kForm>),
     ...);
  }

  // These have 128 tokens: one for each number of channels.
  template <int... kChannels>
  void cooperative() const {
    (add(Family::kCooperative, 128, kChannels, gemm_cooperative<kFormat, kAccumulation, kChannels, kForm>,
         gemm_cooperative<kFormat, kAccumulation, kChannels, kForm, kTwin<Family::kCooperative, kChannels>>),
     ...);
  }

  template <int... kChannels>
  void pingpong() const {
    (add(Family::kPingpong, 128, kChannels, gemm_pingpong<kFormat, kChannels, kForm>,
         gemm_pingpong<kFormat, kChannels, kForm, kTwin<Family::kPingpong, kChannels>>),
     ...);
  }

  using Kernel = void(ParametersOf<kForm>);
  template <Family kFamily, int kChannels>
  static constexpr bool kTwin = Config{kFamily, kFormat, kAccumulation, 2, kChannels, kForm}.takes_zero_points();

  void add(Family family, int height, int width, Kernel* kernel, Kernel* twin = nullptr) const {
    list.push_back({{family, kFormat, kAccumulation, height / 64, width, kForm},
                    reinterpret_cast<const void*>(kernel),
                    reinterpret_cast<const void*>(twin)});
  }
};

}  // namespace gemm8::impl::sm90
