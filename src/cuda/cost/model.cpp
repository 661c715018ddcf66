#include "cuda/cost/model.hpp"

#include <cmath>

#include "cuda/cost/fitted.hpp"

namespace gemm8::impl::sm90 {
namespace {

// No fit may promise more than the tensor cores can do: an area of a stage takes 512 cycles.
constexpr double kFastestAreaUs = 0.26;

constexpr double kBytesBeforeDrift = 35e6;  // of a weight, which the blocks stream in step

double unaligned_cost(const Config& config, const Product& product, const Costs& costs) {
  if (config.swapped() ? product.out.has_aligned_rows(8) : suits_tma(product.out)) return 0;
  return config.delegates_stores(product.out.type) && rows_copied_by_consumers(ceil_div(product.k(), kBlockK)) == 0
             ? costs.delegated_unaligned_us
             : costs.unaligned_us;
}

}  // namespace

double smooth_max(double first, double second, double exponent) {
  return std::pow(std::pow(first, exponent) + std::pow(second, exponent), 1 / exponent);
}

const Costs& fitted_costs(Family family) {
  return family == Family::kSwapAB ? kSwapABCosts : family == Family::kCooperative ? kCooperativeCosts : kPingpongCosts;
}

double microseconds(const Config& config, const Schedule& schedule, const Product& product, const Hardware& hardware,
                    const Costs& costs) {
  const auto m = static_cast<double>(product.m());
  const auto n = static_cast<double>(product.n());
  const auto k = static_cast<double>(product.k());
  const auto units = static_cast<double>(units_of(schedule, product));
  const double split = schedule.tile.split;
  const double blocks_each = units * schedule.cluster() / hardware.multiprocessors;

  // The busiest multiprocessor has `turns` tiles. Swap-AB runs them two at a time, and a last one faster.
  const double turns = std::ceil(units / hardware.clusters[schedule.cluster()]);
  const double together = config.swapped() ? std::min(turns, 2.0) : 1;
  const double rounds = std::max(turns / together, std::ceil(turns / together) - 0.25);
  const double busy = blocks_each / turns;

  // Multiplying and loading overlap, but both draw power, and the timings fit their sum better than their maximum.
  const double area = config.tokens() * config.channels() / (128.0 * 128);
  const bool block_scaled = config.block_scaled();
  const double promotion = config.direct() ? 0 : block_scaled ? costs.block_scaled_step_us : costs.promoted_step_us;
  const double scaling =
      costs.block_scaled_area_us * area + costs.block_scaled_scale_us * config.staged_scales(Operand::kWeight);
  const double multiply = (promotion * config.pieces() + costs.multiply_us * area + (block_scaled ? scaling : 0)) *
                          (config.format == Type::kInt8 ? costs.integer_factor : 1) * (1 + costs.power_share * busy);
  const double sharers =
      schedule.cluster() == 1 && m > schedule.tile.tokens ? 1 + costs.neighbour_share : schedule.tile.multicast;
  // L2 is as fast as it has slices, and so as it is large. An H100 has 50 MB for 132 multiprocessors.
  const double crowding =
      busy * hardware.multiprocessors / 132 * (50 << 20) / static_cast<double>(hardware.cache_bytes);
  const double fetched = crowding * (schedule.tile.tokens + schedule.tile.channels / sharers) / 128;
  const double feed = costs.load_us * (schedule.tile.tokens + schedule.tile.channels) / 128 + costs.cache_us * fetched;
  const double realign =
      config.realigns() ? costs.realign_step_us + together * costs.realign_us * schedule.tile.channels / 128 : 0;
  const double step = std::max(costs.step_us + realign + together * (multiply + feed),
                               together * std::max(kFastestAreaUs * area, costs.cache_limit_us * fetched));

  const double stored = schedule.tile.tokens * config.channels() / (128.0 * 128) / split;
  const double reduction = (schedule.tile.split % 3 == 0 ? costs.uneven_split_us : 0) + costs.split_us +
                           costs.split_block_us * split +
                           together * (costs.exchange_us * stored * (split - 1) + costs.split_crowd_us * busy * busy);
  const double end = (config.width > 192 ? costs.wide_tile_us : 0) + costs.tile_end_us +
                     together * costs.store_us * stored + (split > 1 ? reduction : 0);
  const double loop = std::ceil(std::ceil(k / kBlockK) / split) * step;
  const double unaligned = together * stored * unaligned_cost(config, product, costs);
  const double later_round = (config.pingpong() ? std::max(loop, end) + costs.hand_over_us : loop + end) +
                             (product.has_zero_points() ? costs.zero_point_us * area : 0);
  const double work = loop + end + (rounds - 1) * later_round + rounds * unaligned;

  const double rereads = 1 - 1 / std::ceil(m / (schedule.tile.tokens * schedule.tile.multicast));
  const double bytes =
      n * k * (1 + costs.reread_share * rereads) + costs.result_share * m * n * bytes_of(product.out.type);
  const double streaming = bytes / (costs.bandwidth_factor * hardware.memory_bytes_per_us);
  // Memory serves the multiprocessors alike, so those with a block more stream that one alone.
  const double last_streaming = streaming * (1 - (std::ceil(blocks_each) - 1) / blocks_each);
  const double one_block = costs.stream_us * schedule.tile.channels / 128 * k / kBlockK / split;
  const double tail = turns > 2 ? 2 * std::ceil(blocks_each / 2) / blocks_each - 1 : 0;
  const double lone = (config.warpgroups > 1 ? costs.tall_share : 0) +
                      costs.drift_share * std::max(0.0, 1 - kBytesBeforeDrift / (n * k));
  const double slack = costs.idle_share * (1 - busy) + costs.tail_share * tail + (blocks_each <= 1 ? lone : 0);
  const double memory = (1 + slack) * (streaming - last_streaming + smooth_max(last_streaming, one_block, 6));
  const auto slower = [&](double first, double second) { return smooth_max(first, second, costs.overlap_exponent); };

  // A swap-AB launch starts and ends while memory works for its neighbours. A persistent one does not.
  if (config.swapped()) {
    const double gap = costs.second_block_us * std::clamp(blocks_each - 1, 0.0, 1.0) +
                       costs.coarseness_us * busy * schedule.tile.channels / 128;
    return slower(costs.launch_us + work, memory + gap) + (split > 2 && turns > 1 ? costs.packing_us : 0);
  }
  const double starts = costs.launch_us * (config.has_one_tile(schedule.tile.split) ? turns : 1) +
                        (schedule.tile.multicast > 1 ? costs.multicast_us : 0);
  return starts + slower(work - end, memory) + end + costs.drain_us * busy * stored;
}

}  // namespace gemm8::impl::sm90
