#include "cuda/sm90/grouped.hpp"

#include <cmath>

#include "cuda/sm90/cost.hpp"

namespace gemm8::impl::sm90 {
namespace {

// The cost model's constants. They were read off timings of drawn layers on an H100 and an H200.
struct GroupedCosts {
  double launch_us;
  double stage_us;
  double unicast_us;  // more for each stage without multicast
  double column_us;   // more for each stage and each of wgmma's columns
  double tile_us;
  double memory_share;  // of the card's peak bandwidth
  double token_share;   // of memory's time more, for each token of a tile
};
constexpr GroupedCosts kSwapAB16{1, 0.33, 0, 0, 0.5, 0.93, 0.006};
constexpr GroupedCosts kSwapAB32{1.6, 0.28, 0, 0, 0.5, 0.925, 0.001};
constexpr GroupedCosts kPromoted{4, 0.1, 0, 0.0028, 0.8, 0.9, 0};
constexpr GroupedCosts kDirect{4, 0.02, 0, 0.0028, 1.2, 0.9, 0};
constexpr GroupedCosts kPingpong{4, 0.075, 0.045, 0.0023, 0.1, 0.9, 0};
constexpr double kRereadShare = 0.5;   // of a weight's time, for a group's later tiles, which find it in L2
constexpr double kSplitUs = 0.1;       // for each CTA of a split
constexpr double kSplitBlockUs = 0.6;  // for each CTA that a multiprocessor starts and ends
constexpr double kOverlap = 8;         // an exponent: how fully the slower of work and memory hides the other

constexpr int kSmallGroupRows = 80;  // on average

// Whether two CTAs share a multiprocessor. An expert layer's first GEMM leaves the other half to its second.
bool is_half_size(const Config& config) { return config.swapped() && config.width <= 16; }

// How many tiles of `height` tokens the groups make. A group's size is taken to be Poisson, and its tail normal.
double expected_tile_rows(const GroupSizes& sizes, int64_t height) {
  const auto groups = static_cast<double>(sizes.groups);
  if (sizes.equal) return groups * static_cast<double>(ceil_div(sizes.tokens / sizes.groups, height));
  const double mean = static_cast<double>(sizes.tokens) / groups;
  const double spread = std::sqrt(2 * mean);
  const auto step = static_cast<double>(height);
  const auto certain = static_cast<int64_t>(std::max((mean - 3 * spread) / step, 0.0));
  auto rows = static_cast<double>(certain);
  for (int64_t row = certain; static_cast<double>(row) * step < mean + 3 * spread; ++row) {
    rows += row == 0 ? 1 - std::pow(1 - 1 / groups, sizes.tokens)
                     : std::erfc((static_cast<double>(row) * step + 0.5 - mean) / spread) / 2;
  }
  return groups * rows;
}

}  // namespace

int64_t GroupedLaunch::tile_cols(const GroupedGemm& gemm) const {
  return ceil_div(gemm.first.out.cols, variant_.config.gated() ? kScaleBlock : variant_.config.channels());
}

int64_t GroupedLaunch::most_units(const GroupedGemm& gemm, const GroupSizes& sizes) const {
  const int64_t rows = sizes.equal ? sizes.groups * ceil_div(sizes.tokens / sizes.groups, cluster_tokens())
                                   : gpu::BandTable::capacity_for(sizes.tokens, sizes.groups, cluster_tokens());
  return rows * tile_cols(gemm);
}

const char* GroupedLaunch::declines(const GroupedGemm& gemm, const GroupSizes& sizes, const Hardware& hardware) const {
  const Config& config = variant_.config;
  const GemmProblem& first = gemm.first;
  const bool integer = config.format == Type::kInt8;
  if (hardware.capability != 90) return "needs compute capability 9.0";
  if (first.w.type != config.format) return "is for the other 8-bit format";
  if (first.k() == 0) return "K is zero";
  if (!stacks_for_tma(first.w, gemm.strides.w)) return "needs stacked weights with aligned rows";
  if (config.gathering_warps() > 0 ? !first.a.has_aligned_rows() || gemm.strides.a % 16 != 0 || first.k() % 16 != 0 ||
                                         first.a.row_stride > INT32_MAX
                                   : !stacks_for_tma(first.a, gemm.strides.a)) {
    return "needs aligned rows of the activation";
  }
  const bool takes_any_scales = config.block_scaled() && (config.gated() || (config.swapped() && !integer));
  if (first.block_scaled() != config.block_scaled() && !takes_any_scales) {
    return first.block_scaled() ? "takes tensor and row scales only" : "is for group and block scales";
  }
  if (config.direct() && !integer && !first.fast_accum) return "needs fast_accum";
  if (!config.swapped() && first.scale_w.granularity == Granularity::kGroup)
    return "takes no group scales on the weight";
  if (const char* reason = !config.swapped() && config.gated() ? declines_gated_tile(first) : nullptr) return reason;
  if (variant_.split > ceil_div(first.k(), kBlockK)) return "K is too short for its split";
  if (hardware.clusters[variant_.split * variant_.multicast] == 0) return "its cluster does not fit this device";
  return std::max(most_units(gemm, sizes), sizes.groups * tile_cols(gemm)) > (1 << 24) ? "too many tiles" : nullptr;
}

int GroupedLaunch::resident_clusters(const Hardware& hardware) const {
  const Config& config = variant_.config;
  const bool two_each = is_half_size(config) && (!config.gated() || variant_.split > 1);
  return hardware.clusters[variant_.split * variant_.multicast] * (two_each ? 2 : 1);
}

double GroupedLaunch::microseconds(const GroupedGemm& gemm, const GroupSizes& sizes, const Hardware& hardware) const {
  const Config& config = variant_.config;
  const GemmProblem& first = gemm.first;
  const GroupedCosts& costs = config.swapped()    ? (is_half_size(config) ? kSwapAB16 : kSwapAB32)
                              : config.pingpong() ? kPingpong
                              : config.direct()   ? kDirect
                                                  : kPromoted;
  const double tile_rows = expected_tile_rows(sizes, cluster_tokens());
  const double units = tile_rows * static_cast<double>(tile_cols(gemm));
  const double load = units / resident_clusters(hardware);
  const double waves = sizes.equal || load < 2 ? std::ceil(load) : load + 0.5;
  const double stages = config.passes() * std::ceil(static_cast<double>(first.k()) / kBlockK / variant_.split);
  const double stage_us =
      costs.stage_us + (variant_.multicast > 1 ? 0 : costs.unicast_us) + costs.column_us * config.width;
  const double work = waves * (stages * stage_us + costs.tile_us);

  const double touched = expected_tile_rows(sizes, kMaxSide);
  const double reads = touched + (config.swapped() ? kRereadShare * (tile_rows - touched) : 0);
  const double memory = reads * static_cast<double>(first.n() * first.k()) *
                        (1 + costs.token_share * static_cast<double>(sizes.tokens) / tile_rows) /
                        (costs.memory_share * hardware.memory_bytes_per_us);
  const double split =
      variant_.split == 1 ? 0 : variant_.split * (kSplitUs + kSplitBlockUs * units / hardware.multiprocessors);
  return costs.launch_us + split + smooth_max(work, memory, kOverlap);
}

GroupedParameters GroupedLaunch::parameters(const GroupedGemm& gemm, const GroupSizes& sizes,
                                            const gpu::BandTable& table, const Hardware& hardware) const {
  const Config& config = variant_.config;
  const auto k_blocks = static_cast<int>(ceil_div(gemm.first.k(), kBlockK));
  const auto units = static_cast<int>(most_units(gemm, sizes));
  Schedule schedule{};
  schedule.tile = {config.tokens(), config.gated() ? kScaleBlock : config.channels(), variant_.multicast,
                   variant_.split};
  schedule.clusters = variant_.split > 1 ? units : std::min(units, resident_clusters(hardware));
  schedule.pair = pair_if(!config.swapped() && schedule.clusters % 2 == 0, schedule, hardware);
  // Where most groups fit one tile, L2 should keep the results. A gated GEMM gains nothing by that.
  const bool small_groups = !config.swapped() && !config.gated() && sizes.tokens <= kSmallGroupRows * sizes.groups;
  schedule.reads_once = config.swapped() || small_groups;
  fit_stages(schedule, config, kMaxStages,
             is_half_size(config) ? half_multiprocessor_bytes(hardware) : hardware.shared_bytes_per_block);
  schedule.lead = config.claims_late() ? 0 : schedule.stages + 1;  // it cannot know sooner which tile is its last

  GroupedParameters p{};
  // Fetches of 256 bytes are up to 5% faster on an H100. Those of 128 are on an H200, for the short runs of a
  // split, and where results fill L2: it would evict the second half of an evict-first fetch before that is read.
  const bool short_fetches = hardware.memory_bytes_per_us > 4e6 || variant_.split > 1 || small_groups;
  describe(p, config, schedule, gemm, short_fetches ? 128 : 256);
  const int64_t batch_tile_rows = ceil_div(gemm.first.m(), cluster_tokens());
  p.scheduler = {.shape = schedule.tile,
                 .k_blocks = {k_blocks, variant_.split},
                 .cols = Divisor(tile_cols(gemm)),
                 .table = table,
                 .batch_tokens = static_cast<int>(gemm.first.m()),
                 .batch_tile_rows = Divisor(batch_tile_rows),
                 .most_units = units};
  if (table.bands != nullptr && schedule.cluster() == 1) p.scheduler.counter = table.count + (config.gated() ? 1 : 2);
  p.strides = gemm.strides;
  return p;
}

}  // namespace gemm8::impl::sm90
