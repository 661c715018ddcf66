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
double unaligned_cost(const Shape& shape, const Product& product) {
  if (shape.swapped()) return product.out.has_aligned_rows(8) ? 0 : 2;
  if (suits_tma(product.out)) return 0;
  if (shape.relays()) return 1.05;
  return shape.sends(product.out.type) && rows_copied_in_line(ceil_div(product.k(), kStageDepth)) == 0 ? 0.5 : 0.9;
}

// Of a block's tiles, how many cost that. Shifted ones cost a little too, since their stores straddle cache lines.
double copied_tiles(const Shape& shape, const Schedule& schedule, const Product& product, double rounds) {
  if (!shape.shifts()) return rounds;
  const auto rows = static_cast<double>(units_of(shape, schedule, product).rows * schedule.pair);
  const double plain = 1 - shifting_of(shape, schedule, product).spread_tiles / rows;
  return 1 + rounds * (0.15 + plain * schedule.pair);  // a pair waits for its slower block
}

}  // namespace

const Costs& fitted_costs(Family family) { return kCosts.at(static_cast<size_t>(family)); }

double microseconds(const Shape& shape, const Schedule& schedule, const Product& product, const Hardware& hardware,
                    const Costs& costs) {
  const auto m = static_cast<double>(product.m());
  const auto n = static_cast<double>(product.n());
  const auto k = static_cast<double>(product.k());
  const auto units = static_cast<double>(units_of(shape, schedule, product).count());
  const double split = schedule.split;
  const double blocks_each = units * schedule.cluster() / hardware.multiprocessors;

  // The busiest multiprocessor has `turns` tiles. The decode family runs them two at a time, and a last one faster.
  const double turns = std::ceil(units / hardware.clusters[schedule.cluster()]);
  const double together = shape.swapped() ? std::min(turns, 2.0) : 1;
  const double rounds = std::max(turns / together, std::ceil(turns / together) - 0.25);
  const double busy = blocks_each / turns;

  // Multiplying and loading overlap, but both draw power, and the timings fit their sum better than their maximum.
  const double area = shape.tokens() * shape.channels() / (128.0 * 128);
  const bool grouped = shape.sums == Sums::kGrouped;
  const double promotion = shape.sums == Sums::kDirect ? 0 : grouped ? costs.grouped_step : costs.promoted_step;
  const double scaling = costs.grouped_area * area + costs.grouped_scale * shape.staged_scales(Operand::kWeight);
  const double multiply = (promotion * shape.pieces() + costs.multiply * area + (grouped ? scaling : 0)) *
                          (shape.format == Type::kInt8 ? costs.integer_share : 1);
  const double sharers = schedule.cluster() == 1 && m > schedule.tokens ? 1 + costs.neighbours : schedule.pair;
  // L2 is as fast as it has slices, and so as it is large. An H100 has 50 MB for 132 multiprocessors.
  const double crowding =
      busy * hardware.multiprocessors / 132 * (50 << 20) / static_cast<double>(hardware.cache_bytes);
  const double fetched = crowding * (schedule.tokens + schedule.channels / sharers) / 128;
  const double feed = costs.load * (schedule.tokens + schedule.channels) / 128 + costs.cache * fetched;
  const double realign = shape.realigns() ? costs.realign_step + together * costs.realign * schedule.channels / 128 : 0;
  const double step = std::max(costs.step + realign + together * (multiply + feed),
                               together * std::max(kFastestArea * area, costs.cache_limit * fetched));

  const double stored = schedule.tokens * shape.channels() / (128.0 * 128) / split;
  const double reduction = costs.split + costs.split_block * split +
                           together * (costs.exchange * stored * (split - 1) + costs.split_crowd * busy * busy);
  const double end = costs.tile_end + together * costs.store * stored + (split > 1 ? reduction : 0);
  const double loop = std::ceil(std::ceil(k / kStageDepth) / split) * step;
  const double unaligned = together * stored * unaligned_cost(shape, product);
  const double work = loop + end +
                      (rounds - 1) * (shape.relays() ? std::max(loop, end) + costs.hand_over : loop + end) +
                      copied_tiles(shape, schedule, product, rounds) * unaligned;

  const double rereads = 1 - 1 / std::ceil(m / (schedule.tokens * schedule.pair));
  const double bytes =
      n * k * (1 + costs.reread_share * rereads) + costs.result_share * m * n * bytes_of(product.out.type);
  const double tail = turns > 2 ? 2 * std::ceil(blocks_each / 2) / blocks_each - 1 : 0;
  const bool tall = shape.warpgroups > 1 && blocks_each <= 1;
  const double slack = costs.idle_share * (1 - busy) + costs.tail_share * tail + (tall ? costs.tall_share : 0);
  const double memory = (1 + slack) * bytes / (costs.memory_share * hardware.memory_bytes_per_us);
  const auto slower = [&](double first, double second) {
    return std::pow(std::pow(first, costs.overlap) + std::pow(second, costs.overlap), 1 / costs.overlap);
  };

  // A decode launch starts and ends while memory works for its neighbours. A tile launch does not.
  if (shape.swapped()) {
    const double gap =
        costs.second_block * std::clamp(blocks_each - 1, 0.0, 1.0) + costs.coarseness * busy * schedule.channels / 128;
    return slower(costs.launch + work, memory + gap) + (split > 2 && turns > 1 ? costs.packing : 0);
  }
  const double starts =
      costs.launch * (shape.reduces(schedule.split) ? turns : 1) + (schedule.pair > 1 ? costs.pair : 0);
  return starts + slower(work - end, memory) + end + costs.drain * busy * stored;
}

}  // namespace gemm8::impl::sm90
