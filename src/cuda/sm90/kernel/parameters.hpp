// What the host hands to a Hopper kernel.
#pragma once

#include <cuda.h>

#include <vector>

#include "core/experts.hpp"
#include "cuda/host/launch.hpp"
#include "cuda/sm90/schedule.hpp"

namespace gemm8::impl::sm90 {

// What `createpolicy` gives for these priorities of eviction from L2.
inline constexpr uint64_t kEvictNormal = 0x1000000000000000;
inline constexpr uint64_t kEvictFirst = 0x12F0000000000000;

// Each line of these is a miss in the constant cache, so all that the first load needs lies together.
template <class Scheduler>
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
  Scheduler scheduler;
  Divisor split_divisor{1};
  GemmProblem gemm;
};

using DenseParameters = CommonParameters<gpu::DenseScheduler>;

struct GatedParameters;  // these two add to them
struct GroupedParameters;

template <Form kForm>
using ParametersOf =
    std::conditional_t<kForm >= Form::kGrouped, GroupedParameters,
                       std::conditional_t<kForm == Form::kGatedDense, GatedParameters, DenseParameters>>;

template <Config kConfig>
using Parameters = ParametersOf<kConfig.form>;

struct Instance {
  Config config;
  const void* kernel;
  const void* twin = nullptr;  // for zero points, unless `kernel` takes them
};

// Each of these is compiled in a file of its own.
void add_fp8(std::vector<Instance>& list);
void add_fp8_fast(std::vector<Instance>& list);
void add_int8(std::vector<Instance>& list);
void add_block_scaled(std::vector<Instance>& list);
void add_unaligned(std::vector<Instance>& list);

// Each lane's copy of a scale takes time, so where eight rows share one, the first row's copy serves them all.
inline int scale_mask_for(const Scales& scales, int64_t tile_granule) {
  return (scales.row_stride == 0 || scales.granularity == Granularity::kBlock) && tile_granule % 8 == 0 ? 7 : 0;
}

// Fills in the tensor maps, the layout and the GEMM. A dense GEMM is one group.
// L2 fetches the weight 128 or 256 bytes at a time.
template <class Scheduler>
void describe(CommonParameters<Scheduler>& p, const Config& config, const Schedule& schedule, const GroupedGemm& gemm,
              int fetch_bytes);

DenseParameters dense_parameters(const Config& config, const Schedule& schedule, const GemmProblem& gemm);

template <class Scheduler>
void launch(const Instance& instance, const CommonParameters<Scheduler>& p, const Context& context) {
  const dim3 cluster(p.schedule.cluster(), p.schedule.pair);
  const gpu::TileShape& tile = p.schedule.tile;
  const dim3 ctas = instance.config.persistent()
                        ? dim3(p.schedule.clusters / cluster.y * cluster.x, cluster.y)
                        : dim3(cluster.x, ceil_div(p.gemm.m(), tile.tokens), ceil_div(p.gemm.n(), tile.channels));
  gpu::launch_untyped(p.gemm.has_zero_points() && instance.twin != nullptr ? instance.twin : instance.kernel,
                      {ctas, instance.config.threads(), p.layout.total, cluster}, context, &p);
}

}  // namespace gemm8::impl::sm90
