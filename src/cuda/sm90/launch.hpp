// Fills in a launch's parameters, and launches.
#pragma once

#include "cuda/host/launch.hpp"
#include "cuda/sm90/kernel/parameters.hpp"
#include "cuda/sm90/variant.hpp"

namespace gemm8::impl::sm90 {

// Each lane's copy of a scale takes time, so where eight rows share one, the first row's copy serves them all.
inline int scale_mask_for(const Scales& scales, int64_t tile_granule) {
  return (scales.row_stride == 0 || scales.granularity == Granularity::kBlock) && tile_granule % 8 == 0 ? 7 : 0;
}

// A tensor map wants each side's stride to span the sides before it.
inline bool stacks_for_tma(const Matrix& matrix, int64_t stride) {
  return matrix.has_aligned_rows() && stride % 16 == 0 &&
         (stride == 0 || stride >= matrix.stored().rows * matrix.row_stride);
}

// Whether four channels of a token can be written at once.
inline bool takes_quads(const GroupedGemm& gemm) {
  const Matrix& out = gemm.first.out;
  return out.has_aligned_rows(4 * bytes_of(out.type)) && out.cols % 4 == 0 && gemm.strides.out % 4 == 0;
}

// Fills in the tensor maps, the layout and the GEMM. A dense GEMM is one group. L2 fetches the weight 128 or 256 bytes
// at a time.
template <class TileScheduler>
void describe(CommonParameters<TileScheduler>& p, const Config& config, const Schedule& schedule,
              const GroupedGemm& gemm, int fetch_bytes);

void describe(DenseParameters& p, const Config& config, const Schedule& schedule, const GemmProblem& gemm);

// `p` is the start of the parameters that the kernel takes.
template <class TileScheduler>
void launch(const Instance& instance, const CommonParameters<TileScheduler>& p, const Context& context) {
  const dim3 cluster(p.schedule.cluster(), p.schedule.pair);
  const gpu::TileShape& tile = p.schedule.tile;
  const dim3 ctas =
      instance.config.persistent()
          ? dim3((p.schedule.clusters + p.schedule.spares) / cluster.y * cluster.x, cluster.y)
          : dim3(cluster.x, ceil_div(p.gemm.m(), tile.tokens), ceil_div(tiled_channels(p.gemm), tile.channels));
  gpu::launch_untyped(p.gemm.has_zero_points() && instance.twin != nullptr ? instance.twin : instance.kernel,
                      {ctas, instance.config.threads(), p.layout.total, cluster}, context, &p);
}

}  // namespace gemm8::impl::sm90
