// What the host hands to a Hopper kernel: the scheduler's parameters, and then those of the other policies.
#pragma once

#include <cuda.h>

#include "core/experts.hpp"
#include "cuda/device/hidden.hpp"
#include "cuda/sm90/kernel/layout.hpp"

namespace gemm8::impl::sm90 {

// What `createpolicy` gives for these priorities of eviction from L2.
inline constexpr uint64_t kEvictNormal = 0x1000000000000000;
inline constexpr uint64_t kEvictFirst = 0x12F0000000000000;

// Each line of these is a miss in the constant cache, so all that the first load needs lies together.
template <class TileScheduler>
struct CommonParameters {
  CUtensorMap activation;
  CUtensorMap weight;
  CUtensorMap subtile;       // of the result, with `stores_by_tma`
  CUtensorMap last_subtile;  // the same, for what a tile's width leaves over
  Schedule schedule;
  Layout layout;
  bool stores_by_tma;
  bool stores_quads;       // four channels of a token can be written at once
  bool table_is_ready;     // a grouped GEMM may read it before the wait for earlier kernels, and its weights too
  int scale_mask;          // rows of the weight that differ only in these bits share a staged scale
  uint64_t weight_policy;  // for L2's evictions
  TileScheduler scheduler;
  Divisor split_divisor{1};
  GemmProblem gemm;
};

using DenseParameters = CommonParameters<gpu::DenseScheduler>;

// `gemm` is that of group 0. The tensor maps have a third side, for the groups.
struct GroupedParameters : CommonParameters<gpu::GroupedScheduler> {
  GroupStrides strides;
};

struct QuantizeParameters {
  Quantization quantization;
  int team_shift;  // a token has 2 to this power threads
};

// Of 16 values, in each of the quantizing threads. More consumers leave them fewer registers, and so does a norm.
inline constexpr int kQuantizingThreads = 256;
constexpr int held_fragments(const Mainloop& loop, bool norm) { return norm ? 2 : 4 / loop.warpgroups; }

struct GatherParameters {
  const int* token_of_row;  // of an expert layer's first GEMM
  Routing routing;
  int early_boxes;  // of the weights, which are prefetched by the ids while the table is being written
};

struct ActivateParameters {
  gpu::HiddenOutput hidden;
};

// A launch copies only as much of these as its kernel takes.
struct FusedParameters : DenseParameters, ActivateParameters, QuantizeParameters {};
struct ExpertParameters : GroupedParameters, ActivateParameters, GatherParameters {};

template <Scheduler kScheduler, ActivationLoader kActivation, Epilogue kEpilogue>
using ParametersFor = std::conditional_t<
    kScheduler == Scheduler::kGrouped,
    std::conditional_t<kEpilogue == Epilogue::kActivate, ExpertParameters, GroupedParameters>,
    std::conditional_t<kEpilogue == Epilogue::kActivate || kActivation == ActivationLoader::kQuantize, FusedParameters,
                       DenseParameters>>;

template <Config kConfig>
using Parameters = ParametersFor<kConfig.scheduler, kConfig.activation, kConfig.epilogue>;

// nvcc cannot launch a kernel whose template argument is a struct, so a type carries the configuration.
template <Family kFamily, Type kFormat, Accumulation kAccumulation, int kWarpgroups, int kWidth, Scheduler kScheduler,
          ActivationLoader kActivation, WeightLoader kWeight, Epilogue kEpilogue, bool kZeroPoints>
struct Configured {
  static constexpr Config kConfig{{kFamily, kFormat, kAccumulation, kWarpgroups, kWidth},
                                  {kScheduler, kActivation, kWeight, kEpilogue},
                                  kZeroPoints};
  using Parameters = ParametersFor<kScheduler, kActivation, kEpilogue>;
};

}  // namespace gemm8::impl::sm90
