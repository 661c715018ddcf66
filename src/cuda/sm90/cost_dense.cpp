// The estimates of the dense kernels.
#include <cmath>

#include "cuda/sm90/cost_fitted.hpp"
#include "cuda/sm90/kernels.hpp"

namespace gemm8::impl::sm90 {
namespace {

// No fit may promise more than the tensor cores can do: an area of a stage takes 512 cycles.
constexpr double kFastestAreaUs = 0.26;

constexpr double kBytesBeforeDrift = 35e6;  // of a weight, which the CTAs stream in step
constexpr double kLimitExponent = 6;        // for a rate that is felt a little before it is reached

struct Estimate {
  const Config& config;
  const Schedule& schedule;
  const GemmProblem& gemm;
  const Hardware& hardware;
  const Costs& costs;

  const gpu::TileShape& tile = schedule.tile;
  double units = static_cast<double>(units_of(schedule, gemm));
  double ctas_each = units * schedule.cluster() / hardware.multiprocessors;
  double steps = static_cast<double>(ceil_div(ceil_div(gemm.k(), kBlockK), tile.split));

  // The busiest multiprocessor has `turns` tiles. Swap-AB runs them two at a time, and a last one faster.
  double turns = std::ceil(units / hardware.clusters[schedule.cluster()]);
  double together = config.swapped() ? std::min(turns, 2.0) : 1;
  double rounds = std::max(turns / together, std::ceil(turns / together) - 0.25);
  double busy = ctas_each / turns;

  double area = config.tokens() * config.channels() / (128.0 * 128);
  double stored = tile.tokens * config.channels() / (128.0 * 128) / tile.split;  // areas, by each CTA
  double loaded = (tile.tokens + tile.channels) / 128.0;                         // for each stage, in 128 rows

  double multiply_us() const {
    const double promotion = config.block_scaled() ? costs.block_scaled_step_us : costs.promoted_step_us;
    const double scaling =
        costs.block_scaled_area_us * area + costs.block_scaled_scale_us * config.staged_scales(Operand::kWeight);
    const double us = costs.multiply_us * area + (config.direct() ? 0 : promotion * config.promotions()) +
                      (config.block_scaled() ? scaling : 0);
    return us * (1 + costs.power_share * busy);
  }

  // Multiplying and loading overlap, but both draw power, and the timings fit their sum better than their maximum.
  double step_us() const {
    // L2 is as fast as it has slices, and so as it is large. An H100 has 50 MB for 132 multiprocessors.
    const double crowding =
        busy * hardware.multiprocessors / 132 * (50 << 20) / static_cast<double>(hardware.cache_bytes);
    const double fetched = crowding * (tile.tokens + 1.0 * tile.channels / tile.multicast) / 128 *
                           (gemm.w.row_stride % kBlockK == 0 ? 1 : 1 + costs.straddle_share);
    const double realign = costs.realign_step_us + together * costs.realign_us * tile.channels / 128;
    const double sum = costs.step_us + (config.double_buffers() ? 0 : costs.single_buffer_us) +
                       (config.realigns() ? realign : 0) +
                       together * (multiply_us() + costs.load_us * loaded + costs.cache_us * fetched);
    const double supplied = smooth_max(std::max(sum, together * kFastestAreaUs * area),
                                       together * costs.cache_limit_us * fetched, kLimitExponent);
    return smooth_max(supplied, steps > schedule.stages ? costs.refill_us / schedule.stages : 0, kLimitExponent);
  }

  double reduction_us() const {
    const bool meets_late = config.swapped() && layout_of(config, schedule).parts == config.stages_offset();
    return costs.split_block_us * tile.split + (tile.split % 3 == 0 ? costs.uneven_split_us : 0) +
           (meets_late ? costs.late_meeting_us : 0) +
           together * (costs.exchange_us * stored * (tile.split - 1) + costs.split_crowd_us * busy * busy);
  }

  double epilogue_us() const {
    return costs.tile_end_us + costs.store_us * config.width / 128 +
           (config.block_scaled() ? 0 : costs.terms_us * area) +
           ((config.swapped() ? area > 0.5 : area > 1.5) ? costs.large_tile_us : 0) +
           (tile.split > 1 ? reduction_us() : 0);
  }

  double unaligned_us() const {
    if (config.swapped() ? gemm.out.has_aligned_rows(8) : suits_tma(gemm.out)) return 0;
    const bool delegated =
        config.delegates_stores(gemm.out.type) && rows_copied_by_consumers(ceil_div(gemm.k(), kBlockK)) == 0;
    return together * stored * (delegated ? costs.delegated_unaligned_us : costs.unaligned_us);
  }

  // Of all tiles, but for the last epilogue.
  double work_us(double epilogue) const {
    const double loop = steps * step_us();
    const double later_round = (config.pingpong() ? std::max(loop, epilogue) : loop + epilogue) + costs.next_tile_us;
    return loop + (rounds - 1) * later_round + rounds * unaligned_us();
  }

  double memory_us() const {
    const auto weight = static_cast<double>(gemm.n() * gemm.k());
    const auto result = static_cast<double>(gemm.m() * gemm.n()) * bytes_of(gemm.out.type);
    const auto readers = static_cast<double>(ceil_div(gemm.m(), tile.cluster_tokens() * schedule.pair));
    // Each half of L2 holds its own copy of what its multiprocessors read.
    const auto activation = static_cast<double>(gemm.m() * gemm.k());
    const double kept =
        2 * (activation + (schedule.reads_once ? 0 : weight)) / static_cast<double>(hardware.cache_bytes);
    const double bytes = weight * (1 + costs.reread_share * (1 - 1 / readers)) + costs.result_share * result +
                         costs.spill_share * std::min(kept, 1.0) * activation;
    const double streaming = bytes / (costs.bandwidth_factor * hardware.memory_bytes_per_us);
    // Memory serves the multiprocessors alike, so those with a CTA more stream that one alone.
    const double last_streaming = streaming * (1 - (std::ceil(ctas_each) - 1) / ctas_each);
    const double one_block = costs.stream_us * tile.channels / 128 * steps;
    const double tail = turns > 2 ? 2 * std::ceil(ctas_each / 2) / ctas_each - 1 : 0;
    const double lone = (config.warpgroups > 1 ? costs.tall_share : 0) +
                        costs.drift_share * std::max(0.0, 1 - kBytesBeforeDrift / weight);
    const double slack = costs.idle_share * (1 - busy) + costs.tail_share * tail + (ctas_each <= 1 ? lone : 0);
    return (1 + slack) * (streaming - last_streaming + smooth_max(last_streaming, one_block, kLimitExponent));
  }

  // A swap-AB launch starts and ends while memory works for its neighbours.
  double overlapped_us() const {
    const double epilogue = epilogue_us();
    const double gap =
        costs.second_block_us * std::clamp(ctas_each - 1, 0.0, 1.0) + costs.coarseness_us * busy * tile.channels / 128;
    return smooth_max(costs.launch_us + work_us(epilogue) + epilogue, memory_us() + gap, costs.overlap_exponent) +
           (tile.split > 2 && turns > 1 ? costs.packing_us : 0);
  }

  double persistent_us() const {
    const double epilogue = epilogue_us();
    const double starts = costs.launch_us * (config.has_one_tile(tile.split) ? turns : 1) +
                          costs.first_stage_us * loaded + (tile.multicast > 1 ? costs.multicast_us : 0) +
                          (gemm.m() <= 128 && (config.width > 128 || config.pingpong()) ? costs.no_room_us : 0);
    return starts + smooth_max(work_us(epilogue), memory_us(), costs.overlap_exponent) + epilogue;
  }
};

}  // namespace

double smooth_max(double first, double second, double exponent) {
  const auto [low, high] = std::minmax(first, second);
  return low > 0 ? high * std::pow(1 + std::pow(low / high, exponent), 1 / exponent) : high;
}

const CostModel& fitted_costs() { return kFittedCosts; }

double microseconds(const Config& config, const Schedule& schedule, const GemmProblem& gemm, const Hardware& hardware,
                    const CostModel& costs) {
  const bool chained = gemm.follows >= Follows::kNorm && gemm.m() <= kMostChainedTokens && !config.realigns() &&
                       gemm.out.has_aligned_rows();
  const Costs& own = chained && config.swapped() ? costs.chained.at(gemm.follows == Follows::kNorm ? 0 : 1)
                                                 : costs.alone.at(static_cast<size_t>(config.family));
  const Estimate estimate{config, schedule, gemm, hardware, own};
  if (config.swapped()) return estimate.overlapped_us();
  if (!chained) return estimate.persistent_us();
  const FusedCosts& more = costs.fused;
  return more.persistent_us + more.persistent_factor * estimate.persistent_us() +
         more.persistent_crowd_us * estimate.busy;
}

// As the plain kernel of the same tile. Under swap-AB, an activated tile's two passes count as a K twice as long.
double fused_microseconds(const Config& config, const Schedule& schedule, const LinearProblem& problem,
                          const Hardware& hardware, const CostModel& costs) {
  const FusedCosts& more = costs.fused;
  const Config plain{config, {}};
  GemmProblem gemm = problem.gemm;
  Schedule tiles = schedule;
  if (config.activates()) {
    tiles.tile.channels = config.channels();
    gemm.w.rows = round_up(tiled_channels(gemm), kScaleBlock) * 2 / config.passes();
    gemm.w.cols *= config.passes();
    gemm.out = {nullptr, Type::kBFloat16, gemm.m(), gemm.n(), gemm.n(), 1};
  }
  double us = microseconds(plain, tiles, gemm, hardware, costs);
  const double waves = std::ceil(static_cast<double>(units_of(tiles, gemm)) / hardware.clusters[tiles.cluster()]);
  if (config.activates() && !config.swapped()) {
    return us * (gemm.m() <= kMostChainedTokens ? more.gate_chain_factor : 1) + more.gate_tile_us * waves;
  }
  if (config.activates()) {
    us = us * (more.gate_factor + (waves > 1 ? more.gate_crowd_share : 0)) + more.gate_us +
         more.gate_tokens_us * tiles.tile.tokens / 16 / tiles.tile.split +
         (tiles.tile.split > 1 ? more.gate_split_us * waves : 0);
  }
  if (!config.quantizes()) return us;
  const double rows = static_cast<double>(tiles.tile.tokens * problem.gemm.k()) / 4096;
  const double steps = static_cast<double>(gemm.k()) / kBlockK / tiles.tile.split;
  const double weight = std::min(static_cast<double>(gemm.n() * gemm.k()) / 16e6, 1.0);
  return us * (waves > 1 ? 1 + more.late_cta_share : 1) + more.quantize_us + more.quantize_weight_us * weight +
         more.quantize_row_us * rows + more.quantize_step_us * steps +
         (problem.input.norm.is_present() ? more.norm_us : 0);
}

}  // namespace gemm8::impl::sm90
