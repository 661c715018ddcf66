// The Hopper kernels' tiles, splits and shared memory, for every row of the table, with no GPU.
#include <gtest/gtest.h>

#include "core/error.hpp"
#include "cuda/sm90/cost.hpp"
#include "cuda/sm90/kernels.hpp"

namespace gemm8::impl::sm90 {
namespace {

// A whole H100, and the smallest slice of one.
const Hardware kCard{"H100", 90, 132, 232448, 233472, 50 << 20, 3352e3, {0, 132, 66, 39, 30, 22, 17, 15, 15}};
const Hardware kSlice{"H100 1g", 90, 16, 232448, 233472, 6 << 20, 419e3, {0, 16, 8, 5, 4, 3, 2, 2, 2}};

Product product_of(int64_t m, int64_t n, int64_t k, bool constant_weight = true) {
  Product product;
  product.a = {nullptr, Type::kFp8, m, k, round_up(k, 16), 1};
  product.w = {nullptr, Type::kFp8, n, k, round_up(k, 16), 1};
  product.out = {nullptr, Type::kBFloat16, m, n, n, 1};
  product.constant_weight = constant_weight;
  return product;
}

template <class Check>
void for_each_schedule(const Product& product, Check check) {
  for (const Hardware& hardware : {kCard, kSlice}) {
    for (const auto& [name, variant] : variants()) {
      if (variant.split > ceil_div(product.k(), kStageDepth)) continue;
      if (variant.shape.shifts() && product.m() < kSetTokens) continue;
      SCOPED_TRACE(concat(name, " on ", hardware.name, " for ", product.m(), "x", product.n(), "x", product.k()));
      check(variant.shape, schedule_for(variant, product, hardware), hardware);
    }
  }
}

TEST(TileOrder, VisitsEveryTileOnce) {
  for (const int rows : {1, 2, 7, 8, 9, 33}) {
    for (const int cols : {1, 2, 57}) {
      const TileOrder order(rows, cols, std::min(rows, 8));
      std::vector<int> visits(order.count());
      for (int i = 0; i < order.count(); ++i) {
        const auto [row, col] = order[i];
        ASSERT_TRUE(row >= 0 && row < rows && col >= 0 && col < cols);
        ++visits[row * cols + col];
      }
      EXPECT_EQ(visits, std::vector<int>(static_cast<size_t>(rows) * cols, 1));
    }
  }
}

TEST(Shares, AreEvenAndLeaveNoGap) {
  for (int total = 0; total < 40; ++total) {
    for (int parts = 1; parts <= kMaxCluster; ++parts) {
      int next = 0;
      for (int part = 0; part < parts; ++part) {
        const Share share = Shares(total, parts)[part];
        ASSERT_EQ(share.first, next);
        ASSERT_TRUE(share.count == total / parts || share.count == total / parts + 1);
        next += share.count;
      }
      EXPECT_EQ(next, total);
    }
  }
}

TEST(HopperSchedule, TilesCoverTheResult) {
  for (const auto& [m, n] : {std::pair{1, 1}, {17, 7168}, {129, 250}, {160, 2112}, {700, 333}}) {
    const Product product = product_of(m, n, 1024);
    for_each_schedule(product, [&](const Shape& shape, const Schedule& schedule, const Hardware&) {
      if (shape.shifts()) return;
      const Tiling tiling = tiling_of(shape, schedule, product);
      std::vector<int> owner(product.m(), -1);  // the first token of a tile that holds this token
      std::vector<char> covered(product.m() * product.n());
      for (int block = 0; block < tiling.order.count() * schedule.pair; ++block) {
        const Tile tile = tiling.at(schedule, block / schedule.pair, block % schedule.pair);
        ASSERT_TRUE(tile.token >= 0 && tile.token < product.m() && tile.channel >= 0 && tile.channel < product.n());
        ASSERT_EQ(tile.channel % std::max(8, shape.sums == Sums::kGrouped ? shape.scale_span() : 1), 0);
        for (int token = tile.token; token < std::min<int64_t>(tile.token + schedule.tokens, product.m()); ++token) {
          ASSERT_TRUE(schedule.split == 1 || owner[token] < 0 || owner[token] == tile.token);
          owner[token] = tile.token;
          std::fill_n(&covered[token * product.n() + tile.channel],
                      std::min<int64_t>(schedule.channels, product.n() - tile.channel), 1);
        }
      }
      ASSERT_EQ(std::ranges::count(covered, 0), 0);
    });
  }
}

TEST(HopperSchedule, ShiftedBandsCoverTheResultFromWholePieces) {
  for (const auto& [m, n] : {std::pair{512, 1}, {513, 385}, {700, 382}, {777, 572}, {1021, 377}, {1160, 391}}) {
    const Product product = product_of(m, n, 128);
    for_each_schedule(product, [&](const Shape& shape, const Schedule& schedule, const Hardware&) {
      if (!shape.shifts()) return;
      const Tiling tiling = tiling_of(shape, schedule, product);
      const Shifting shifting = shifting_of(shape, schedule, product);
      std::vector<char> covered(product.m() * product.n());
      for (int block = 0; block < tiling.order.count() * schedule.pair; ++block) {
        const Tile tile = tiling.at(schedule, shifting, block / schedule.pair, block % schedule.pair);
        ASSERT_EQ(shifting.first_row(tile, 0) % 2, shifting.first_row(tile, 1) % 2);
        for (int row = 0; row < shape.tokens(); ++row) {
          const int token = shifting.token_at(tile, row);
          const int first_row = shifting.first_row(tile, row / 64);
          const int channel = Shifting::origin(tile) + first_row;
          ASSERT_TRUE(token >= 0 && token < product.m() && first_row >= 0 && first_row <= shape.spare_channels());
          ASSERT_TRUE(!shifting.moves(tile) || product.out.offset(token, channel) % kPieceResults == 0);
          for (int col = channel; col < std::min<int64_t>(channel + shape.width, product.n()); ++col) {
            covered[token * product.n() + col] = 1;
          }
        }
      }
      ASSERT_EQ(std::ranges::count(covered, 0), 0);
    });
  }
}

TEST(HopperSchedule, FitsItsKernelAndItsCard) {
  for (const auto& [m, n, k] : {std::array<int64_t, 3>{1, 1, 1},
                                {3, 50257, 200},
                                {64, 28672, 4096},
                                {300, 40, 131071},
                                {8192, 8192, 128},
                                {kMaxSide, 16, 256},
                                {1, kMaxSide, 1024}}) {
    const Product product = product_of(m, n, k);
    const int64_t depth = ceil_div(k, kStageDepth);
    for_each_schedule(product, [&](const Shape& shape, const Schedule& schedule, const Hardware& hardware) {
      ASSERT_TRUE(schedule.tokens >= 1 && schedule.tokens <= shape.tokens());
      ASSERT_TRUE(schedule.channels % 8 == 0 && schedule.channels >= 8 && schedule.channels <= shape.channels());
      // The main loops wait for a stage before they release the one before it.
      ASSERT_TRUE(schedule.stages >= std::min<int64_t>(2, ceil_div(depth, schedule.split)) &&
                  schedule.stages <= kMaxStages);
      ASSERT_LE(schedule.early, schedule.stages);
      const int64_t units = units_of(shape, schedule, product).count();
      const bool one_tile_each = shape.swapped() || schedule.split > 1 || shape.reduces(schedule.split);
      ASSERT_TRUE(one_tile_each ? schedule.clusters == units : schedule.clusters <= units);

      const Layout layout = layout_of(shape, schedule);
      ASSERT_TRUE(layout.stage_bytes % 1024 == 0 && layout.activation % 1024 == 0 && layout.results % 1024 == 0);
      ASSERT_LE(layout.total, hardware.shared_bytes_per_block / (shape.swapped() ? 2 : 1));

      const double estimate = microseconds(shape, schedule, product, hardware, fitted_costs(shape.family));
      ASSERT_TRUE(std::isfinite(estimate) && estimate > 0);
    });
  }
}

TEST(HopperSchedule, LoadsNoWeightEarlyWithoutThePromise) {
  for_each_schedule(product_of(16, 4096, 4096, false),
                    [](const Shape&, const Schedule& schedule, const Hardware&) { ASSERT_EQ(schedule.early, 0); });
}

TEST(HopperSchedule, PacesOnlyOneWaveAndAtAboutMemorysRate) {
  for (const int64_t n : {64, 4096, 128256}) {
    const Product product = product_of(16, n, 4096);
    for_each_schedule(product, [&](const Shape&, const Schedule& schedule, const Hardware& hardware) {
      ASSERT_TRUE(schedule.pace == 0 || schedule.clusters * schedule.split <= hardware.multiprocessors);
      const double stage_us = static_cast<double>(n * schedule.split * kStageDepth) / hardware.memory_bytes_per_us;
      ASSERT_LE(schedule.pace, 1100 * stage_us);
    });
  }
}

}  // namespace
}  // namespace gemm8::impl::sm90
