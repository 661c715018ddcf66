#include "cuda/sm90/launch.hpp"

#include "cuda/host/tensor_map.hpp"
#include "cuda/sm90/schedule.hpp"

namespace gemm8::impl::sm90 {

using gpu::map_of;

template <class TileScheduler>
void describe(CommonParameters<TileScheduler>& p, const Config& config, const Schedule& schedule,
              const GroupedGemm& gemm, int fetch_bytes) {
  const gpu::TileShape& tile = schedule.tile;
  const GroupStrides& strides = gemm.strides;
  const int64_t groups = config.grouped() ? gemm.groups : 0;
  const Matrix& out = gemm.first.out;
  p.schedule = schedule;
  p.layout = layout_of(config, schedule);
  p.stores_by_tma = !config.swapped() && suits_tma(out) && strides.out % 8 == 0 &&
                    (strides.out == 0 || strides.out >= out.rows * out.row_stride);
  p.stores_quads = takes_quads(gemm);
  p.scale_mask = scale_mask_for(gemm.first.scale_w, 8);
  p.weight_policy = schedule.reads_once ? kEvictFirst : kEvictNormal;
  p.gemm = gemm.first;

  if (config.activation == ActivationLoader::kTma) {  // a group's last tile may need only one warpgroup's rows
    Matrix a = gemm.first.a;
    if (config.widens()) a.cols = round_up(a.cols, kBlockK);  // it is shuffled
    p.activation = map_of({a, groups, strides.a}, config.grouped() ? 64 : tile.tokens, kBlockK);
  }
  if (!config.realigns()) {
    p.weight = map_of({gemm.first.w, groups, strides.w},
                      config.activates() ? kScaleBlock : tile.channels / tile.multicast, kBlockK, fetch_bytes);
  }
  if (p.stores_by_tma) {
    p.subtile = map_of({out, groups, strides.out}, 16, 64);
    if (config.width % 64 != 0) p.last_subtile = map_of({out, groups, strides.out}, 16, config.width % 64);
  }
}

void describe(DenseParameters& p, const Config& config, const Schedule& schedule, const GemmProblem& gemm) {
  // Where memory is the limit, fetching 256 bytes for each 128 costs 3%.
  const bool streams = config.swapped() || gemm.m() <= 3 * config.tokens();
  describe(p, config, schedule, GroupedGemm{.first = gemm, .strides = {}, .offsets = {}}, streams ? 128 : 256);
  p.scheduler = scheduler_for(config, schedule, gemm);
  p.split_divisor = Divisor(schedule.tile.split);
}

template void describe(CommonParameters<gpu::GroupedScheduler>&, const Config&, const Schedule&, const GroupedGemm&,
                       int);

}  // namespace gemm8::impl::sm90
