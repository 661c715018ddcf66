#include "cuda/sm90/cost.hpp"

#include <cmath>

namespace gemm8::impl::sm90 {
namespace {

// By family, fitted to an H100 and an H200. A zero is a term that the family does not have.
constexpr std::array<Costs, kFamilies> kCosts{{
    {0.987, 0.0705, 0.314, 0.0157, 0.001, 0.369, 0,    0.25, 0.001, 0.973, 0.0016, 0.0697, 0,     0,     0.68,  2.07, 0,
     0.326, 0.0525, 1.61,  0.36,   0.001, 1.06,  1.09, 1.13, 0.001, 0.122, 0.322,  0.504,  0.592, 0.079, 0.208, 3.15},
    {1.64,   0.0288, 0.259, 0.0406, 0.0719, 0.001, 0.0031, 0.08,   0.2, 0.926, 0.00109,
     0.0427, 0.353,  0,     0.188,  0.905,  0.678, 0.011,  0.0979, 3,   0,     0,
     0,      1,      0.602, 0.283,  0.166,  1.44,  0.233,  0,      0,   0.452, 3.11},
    {1.71, 0.0631, 0.233, 0, 0, 0, 0,     0,     0,     0.934, 0.00612, 0.0246, 0.764, 0.665, 0.00595, 1.16, 0.001,
     0,    0,      0,     0, 0, 0, 0.973, 0.865, 0.384, 0.188, 0,       0.789,  0,     0,     0.00372, 5.51},
}};

// No fit may promise more than the tensor cores can do: an area of a stage takes 512 cycles.
constexpr double kFastestArea = 0.26;

// What an area of results takes more if it must be copied out by the element, and holds up the next tile. These are
// measured apart from the fit.
double unaligned_cost(const Config& config, const Product& product) {
  if (config.swapped()) return product.out.has_aligned_rows(8) ? 0 : 2;
  if (suits_tma(product.out)) return 0;
  if (config.pingpong()) return 1.05;
  return config.delegates_stores(product.out.type) && rows_copied_by_consumers(ceil_div(product.k(), kBlockK)) == 0
             ? 0.5
             : 0.9;
}

}  // namespace

const Costs& fitted_costs(Family family) { return kCosts.at(static_cast<size_t>(family)); }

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
  const double promotion = config.direct() ? 0 : block_scaled ? costs.block_scaled_step : costs.promoted_step;
  const double scaling =
      costs.block_scaled_area * area + costs.block_scaled_scale * config.staged_scales(Operand::kWeight);
  const double multiply = (promotion * config.pieces() + costs.multiply * area + (block_scaled ? scaling : 0)) *
                          (config.format == Type::kInt8 ? costs.integer_share : 1);
  const double sharers =
      schedule.cluster() == 1 && m > schedule.tile.tokens ? 1 + costs.neighbours : schedule.tile.multicast;
  // L2 is as fast as it has slices, and so as it is large. An H100 has 50 MB for 132 multiprocessors.
  const double crowding =
      busy * hardware.multiprocessors / 132 * (50 << 20) / static_cast<double>(hardware.cache_bytes);
  const double fetched = crowding * (schedule.tile.tokens + schedule.tile.channels / sharers) / 128;
  const double feed = costs.load * (schedule.tile.tokens + schedule.tile.channels) / 128 + costs.cache * fetched;
  const double realign =
      config.realigns() ? costs.realign_step + together * costs.realign * schedule.tile.channels / 128 : 0;
  const double step = std::max(costs.step + realign + together * (multiply + feed),
                               together * std::max(kFastestArea * area, costs.cache_limit * fetched));

  const double stored = schedule.tile.tokens * config.channels() / (128.0 * 128) / split;
  const double reduction = costs.split + costs.split_block * split +
                           together * (costs.exchange * stored * (split - 1) + costs.split_crowd * busy * busy);
  const double end = costs.tile_end + together * costs.store * stored + (split > 1 ? reduction : 0);
  const double loop = std::ceil(std::ceil(k / kBlockK) / split) * step;
  const double unaligned = together * stored * unaligned_cost(config, product);
  const double work = loop + end +
                      (rounds - 1) * (config.pingpong() ? std::max(loop, end) + costs.hand_over : loop + end) +
                      rounds * unaligned;

  const double rereads = 1 - 1 / std::ceil(m / (schedule.tile.tokens * schedule.tile.multicast));
  const double bytes =
      n * k * (1 + costs.reread_share * rereads) + costs.result_share * m * n * bytes_of(product.out.type);
  const double tail = turns > 2 ? 2 * std::ceil(blocks_each / 2) / blocks_each - 1 : 0;
  const bool tall = config.warpgroups > 1 && blocks_each <= 1;
  const double slack = costs.idle_share * (1 - busy) + costs.tail_share * tail + (tall ? costs.tall_share : 0);
  const double memory = (1 + slack) * bytes / (costs.memory_share * hardware.memory_bytes_per_us);
  const auto slower = [&](double first, double second) {
    return std::pow(std::pow(first, costs.overlap) + std::pow(second, costs.overlap), 1 / costs.overlap);
  };

  // A swap-AB launch starts and ends while memory works for its neighbours. A persistent one does not.
  if (config.swapped()) {
    const double gap = costs.second_block * std::clamp(blocks_each - 1, 0.0, 1.0) +
                       costs.coarseness * busy * schedule.tile.channels / 128;
    return slower(costs.launch + work, memory + gap) + (split > 2 && turns > 1 ? costs.packing : 0);
  }
  const double starts = costs.launch * (config.has_one_tile(schedule.tile.split) ? turns : 1) +
                        (schedule.tile.multicast > 1 ? costs.multicast : 0);
  return starts + slower(work - end, memory) + end + costs.drain * busy * stored;
}

}  // namespace gemm8::impl::sm90
