#include "cuda/sm90/cost.hpp"

#include <cmath>

namespace gemm8::impl::sm90 {
namespace {

// As gemm8_fit prints them, from an H100 and an H200. A zero is a term that the family does not have.
constexpr Costs kDecodeCosts{0.356, 0.0642, 0.282,   0.001, 0.001, 0.254, 0.84, 0.059, 0.0346, 0,     1,   1.83,
                             0,     0.417,  0.00733, 2.11,  0.516, 0.106, 1.96, 1.19,  0.82,   0.001, 2.67};
constexpr Costs kTileCosts{0.868, 0.0335, 0.242,  0.0403, 0.0912, 0.001, 1.03, 0.001, 0.0385, 0.41,  0.537, 0.889,
                           0.918, 0.855,  0.0542, 3.99,   0,      0,     0,    0.979, 0.761,  0.274, 3.58};

// No fit may promise more than the tensor cores can do: an area of a stage takes 512 cycles.
constexpr double kFastestArea = 0.26;

}  // namespace

const Costs& fitted_costs(Family family) { return family == Family::kDecode ? kDecodeCosts : kTileCosts; }

double microseconds(const Shape& shape, const Schedule& schedule, const Product& product, const Hardware& hardware,
                    const Costs& costs) {
  const auto m = static_cast<double>(product.m());
  const auto n = static_cast<double>(product.n());
  const auto k = static_cast<double>(product.k());
  const auto units = static_cast<double>(count_units(product, schedule));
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
  const double multiply = (promotion * shape.pieces() + (costs.multiply + (grouped ? costs.grouped_area : 0)) * area) *
                          (shape.format == Type::kInt8 ? costs.integer_share : 1);
  const double feed = (costs.load * (schedule.tokens + schedule.channels) +
                       costs.cache * busy * (schedule.tokens + 1.0 * schedule.channels / schedule.pair)) /
                      128;
  const double step = std::max(costs.step + together * (multiply + feed), together * kFastestArea * area);

  const double stored = schedule.tokens * shape.channels() / (128.0 * 128) / split;
  const double reduction = costs.split + costs.split_block * split + together * costs.exchange * stored * (split - 1);
  const double end = costs.tile_end + together * costs.store * stored + (split > 1 ? reduction : 0);
  const double work = rounds * (std::ceil(std::ceil(k / kStageDepth) / split) * step + end);

  const double rereads = 1 - 1 / std::ceil(m / (schedule.tokens * schedule.pair));
  const double bytes =
      n * k * (1 + costs.reread_share * rereads) + costs.result_share * m * n * bytes_of(product.out.type);
  const double memory = bytes / (costs.memory_share * hardware.memory_bytes_per_us);
  const auto slower = [&](double first, double second) {
    return std::pow(std::pow(first, costs.overlap) + std::pow(second, costs.overlap), 1 / costs.overlap);
  };

  // A decode launch starts and ends while memory works for its neighbours. A tile launch does not.
  if (shape.swapped()) {
    const double gap =
        costs.second_block * std::clamp(blocks_each - 1, 0.0, 1.0) + costs.coarseness * busy * schedule.channels / 128;
    return slower(costs.launch + work, memory + gap) + (split > 2 && turns > 1 ? costs.packing : 0);
  }
  const double starts = costs.launch * (split > 1 ? turns : 1) + (schedule.pair > 1 ? costs.pair : 0);
  return starts + slower(work - end, memory) + end + costs.drain * busy * stored;
}

}  // namespace gemm8::impl::sm90
