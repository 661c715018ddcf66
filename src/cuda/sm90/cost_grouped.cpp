// The estimates of the grouped kernels, and of the expert layers that sort nothing. They assume uniform routing.
#include <cmath>

#include "cuda/sm90/cost.hpp"

namespace gemm8::impl::sm90 {
namespace {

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

GroupedKind kind_of(const Variant& variant) {
  const Config& config = variant.config;
  if (config.widens()) return config.trades_registers() ? GroupedKind::kMxfp4Tall : GroupedKind::kMxfp4Short;
  if (config.swapped()) return variant.is_half_size() ? GroupedKind::kSwapAB16 : GroupedKind::kSwapAB32;
  return config.pingpong() ? GroupedKind::kPingpong : config.direct() ? GroupedKind::kDirect : GroupedKind::kPromoted;
}

double bytes_per_weight(const Matrix& w) {
  return w.type == Type::kMxfp4 ? 1.0 * mxfp4::kPatchBytes / (mxfp4::kStripRows * mxfp4::kGroup) : 1;
}

}  // namespace

double grouped_microseconds(const Variant& variant, const GemmProblem& gemm, const GroupSizes& sizes,
                            const Hardware& hardware, const CostModel& model) {
  const Config& config = variant.config;
  const GroupedCosts& costs = model.grouped.at(static_cast<size_t>(kind_of(variant)));
  const double tile_rows = expected_tile_rows(sizes, variant.cluster_tokens());
  const double units = tile_rows * static_cast<double>(variant.tile_cols(gemm));
  const double load = units / variant.resident_clusters(hardware);
  const double waves = sizes.equal || load < 2 ? std::ceil(load) : load + 0.5;
  const double stages = config.passes() * std::ceil(static_cast<double>(gemm.k()) / kBlockK / variant.split);
  // A tile of MXFP4 leaves out its empty pieces, and on average half of its last is empty.
  const double filled = static_cast<double>(sizes.tokens) / tile_rows + 16;
  const double columns =
      config.pieces() > 1 && config.widens() ? std::clamp<double>(filled, 32, config.width) : config.width;
  const double stage_us =
      costs.stage_us + (variant.multicast > 1 ? 0 : costs.unicast_us) + costs.columns_us * columns / 128;
  const double work = waves * (stages * stage_us + costs.tile_us);

  const double touched = expected_tile_rows(sizes, kMaxSide);
  const double reads = touched + costs.reread_share * (tile_rows - touched);
  const double memory = reads * static_cast<double>(gemm.n() * gemm.k()) * bytes_per_weight(gemm.w) *
                        (1 + costs.token_share * static_cast<double>(sizes.tokens) / tile_rows / 16) *
                        (1 + costs.tail_share / std::max(load, 1.0)) /
                        (costs.bandwidth_factor * hardware.memory_bytes_per_us);
  const double split =
      variant.split == 1 ? 0 : variant.split * (costs.split_us + costs.split_cta_us * units / hardware.multiprocessors);
  return costs.launch_us + split + smooth_max(work, memory, costs.overlap_exponent);
}

// The first GEMM may be bound by its busiest multiprocessor.
double unsorted_microseconds(const ExpertLayer& layer, int split, const Hardware& hardware, const CostModel& model) {
  const ExpertCosts& costs = model.experts_of(layer.w13.w.type);
  const auto slots = static_cast<double>(layer.tokens() * layer.routing.slots());
  const auto experts = static_cast<double>(layer.routing.experts);
  const double missed = std::max(1 - static_cast<double>(layer.routing.slots()) / experts, 0.0);
  const double touched = experts * (1 - std::pow(missed, layer.tokens()));
  const double row_us = std::lerp(touched, slots, costs.reread_share) * static_cast<double>(layer.hidden()) *
                        bytes_per_weight(layer.w13.w) / (costs.bandwidth_factor * hardware.memory_bytes_per_us);
  const double load =
      slots * static_cast<double>(ceil_div(layer.w13.w.rows, 2 * kScaleBlock)) / hardware.clusters[split];
  const double streamed = static_cast<double>(layer.hidden()) / 256 / split;  // by a CTA, in 64 KB
  const double first =
      smooth_max(row_us * static_cast<double>(layer.w13.w.rows), costs.stream_us * streamed * std::ceil(load), 4);
  const double late = load > 2 ? costs.second_wave_us * std::max(1.5 - load / 2, 0.0) : 0;
  return costs.launches_us + first + row_us * static_cast<double>(layer.inner()) + costs.tail_us * streamed +
         costs.cta_us * load + late;
}

}  // namespace gemm8::impl::sm90
