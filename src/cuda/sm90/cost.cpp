#include "cuda/sm90/cost.hpp"

#include <cmath>

namespace gemm8::impl::sm90 {
namespace {

constexpr Costs kDecodeCosts{1.21,  0.0781,  0.309, 2.65e-06, 2.29e-05, 0.00455,  0.26,  0.829,
                             0.107, 0.00011, 0.128, 1.15,     0.121,    0.64,     0.366, 1.27,
                             0.126, 0.0169,  4.28,  3.3e-05,  1.36,     0.000211, 1.94,  1.54};
constexpr Costs kTileCosts{1.5,    0.0248, 0.281, 0.0533, 6.97e-06, 0.0756,   1.61e-05, 0.942,
                           0.0487, 0.109,  0.139, 0.692,  0.977,    0.0305,   0.696,    0.728,
                           0.665,  0.0296, 3.57,  0.102,  1.07,     0.000159, 2.53,     1.85};

// The largest of some limits, and a little more where others come close.
template <class... Limits>
double slowest(double exponent, Limits... limits) {
  return std::pow((std::pow(limits, exponent) + ...), 1 / exponent);
}

}  // namespace

const Costs& fitted_costs(Family family) { return family == Family::kDecode ? kDecodeCosts : kTileCosts; }

double microseconds(const Shape& shape, const Schedule& schedule, const Product& product, const Hardware& hardware,
                    const Costs& costs) {
  const auto m = static_cast<double>(product.m());
  const auto n = static_cast<double>(product.n());
  const auto k = static_cast<double>(product.k());
  const auto units = static_cast<double>(count_units(product, schedule));
  const double depth = std::ceil(std::ceil(k / kStageDepth) / schedule.split);

  // The busiest multiprocessor has `turns` tiles. The decode family runs them two at a time.
  const double turns = std::ceil(units / hardware.clusters[schedule.cluster()]);
  const double together = shape.swapped() ? std::min(turns, 2.0) : 1;
  const double rounds = std::max(turns / together, std::ceil(turns / together) - 0.25);
  const double busy = units * schedule.cluster() / turns / hardware.multiprocessors;

  const double area = shape.tokens() * shape.channels() / (128.0 * 128);
  const bool grouped = shape.sums == Sums::kGrouped;
  const bool promotes = shape.sums != Sums::kDirect;
  const double promotion_step = !promotes ? 0 : (grouped ? costs.grouped_step : costs.promoted_step) * shape.pieces();
  const double promotion = !promotes ? 0 : grouped ? costs.grouped_multiply : costs.promoted_multiply;
  const double multiply = (promotion_step + (costs.multiply + promotion) * area) * (1 + costs.crowding * busy) *
                          (shape.format == Type::kInt8 ? costs.integer_share : 1);
  const double rows_in = (schedule.tokens + schedule.channels) / 128.0;
  const double rows_out = (schedule.tokens + 1.0 * schedule.channels / schedule.pair) / 128;
  const double ring = costs.latency * std::max(0.0, 1.0 / schedule.stages - 1 / (depth * turns));
  const double step = slowest(costs.step_overlap, costs.step + promotion_step, together * multiply,
                              together * costs.load * rows_in, together * costs.cache * rows_out * busy, ring) *
                      (schedule.pair > 1 ? costs.pair_share : 1);

  const double results = std::min<double>(schedule.tokens, m) * shape.channels() / (128 * 128);
  const double reduction = costs.split + costs.split_block * schedule.split +
                           together * costs.exchange * results * (schedule.split - 1) / schedule.split;
  const double end = costs.tile_end + together * costs.store * results / schedule.split;
  const double work = rounds * (depth * step + end) + (schedule.split > 1 ? rounds * reduction : 0) +
                      (shape.swapped() || schedule.split == 1 ? 0 : (turns - 1) * costs.launch);

  const double bytes = n * k + costs.result_weight * m * n * bytes_of(product.out.type);
  const double memory = bytes / (costs.memory_share * hardware.memory_bytes_per_us);
  const double filled = std::clamp(units * schedule.cluster() / hardware.multiprocessors - 1, 0.0, 1.0);
  return costs.launch * (1 + (shape.swapped() ? costs.second_block * filled : 0)) +
         (schedule.pair > 1 ? costs.pair_start : 0) + slowest(costs.memory_overlap, work, memory);
}

}  // namespace gemm8::impl::sm90
