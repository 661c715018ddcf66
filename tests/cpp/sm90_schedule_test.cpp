// The Hopper kernels' tiles, splits and shared memory, for every entry of the table, with no GPU.
#include <gtest/gtest.h>

#include "core/error.hpp"
#include "cuda/sm90/cost.hpp"
#include "cuda/sm90/kernels.hpp"

namespace gemm8::impl::sm90 {
namespace {

// A whole H100, and the smallest slice of one.
const Hardware kCard{"H100", 90, 132, 232448, 233472, 50 << 20, 3352e3, {0, 132, 66, 39, 30, 22, 17, 15, 15}};
const Hardware kSlice{"H100 1g", 90, 16, 232448, 233472, 6 << 20, 419e3, {0, 16, 8, 5, 4, 3, 2, 2, 2}};

GemmProblem product_of(int64_t m, int64_t n, int64_t k, bool constant_weight = true) {
  GemmProblem product;
  product.a = {nullptr, Type::kFp8, m, k, round_up(k, 16), 1};
  product.w = {nullptr, Type::kFp8, n, k, round_up(k, 16), 1};
  product.out = {nullptr, Type::kBFloat16, m, n, n, 1};
  product.constant_weight = constant_weight;
  return product;
}

std::vector<Variant> plain_variants() {
  return variants([](const Config& c) { return !c.grouped() && !c.quantizes() && !c.activates(); });
}

template <class Check>
void for_each_schedule(const GemmProblem& product, Check check) {
  for (const Hardware& hardware : {kCard, kSlice}) {
    for (const Variant& variant : plain_variants()) {
      if (variant.split > ceil_div(product.k(), kBlockK)) continue;
      SCOPED_TRACE(
          concat(variant.name(), " on ", hardware.name, " for ", product.m(), "x", product.n(), "x", product.k()));
      check(variant.config, schedule_for(variant, product, hardware), hardware);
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
    const GemmProblem product = product_of(m, n, 1024);
    for_each_schedule(product, [&](const Config& config, const Schedule& schedule, const Hardware&) {
      const gpu::DenseScheduler scheduler = scheduler_for(config, schedule, product);
      const gpu::TileShape shape = schedule.tile;
      std::vector<char> covered(product.m() * product.n());
      for (int block = 0; block < scheduler.count() * shape.multicast; ++block) {
        const gpu::WorkTile tile = scheduler.at(scheduler.order[block / shape.multicast], {block % shape.multicast, 0});
        ASSERT_TRUE(tile.token >= 0 && tile.tokens > 0 && tile.token + tile.tokens <= product.m());
        ASSERT_TRUE(tile.channel >= 0 && tile.channel < product.n());
        ASSERT_EQ(tile.channel % std::max(8, config.block_scaled() ? config.scale_span() : 1), 0);
        for (int token = tile.token; token < tile.token + tile.tokens; ++token) {
          std::fill_n(&covered[token * product.n() + tile.channel],
                      std::min<int64_t>(shape.channels, product.n() - tile.channel), 1);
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
    const GemmProblem product = product_of(m, n, k);
    const int64_t depth = ceil_div(k, kBlockK);
    for_each_schedule(product, [&](const Config& config, const Schedule& schedule, const Hardware& hardware) {
      ASSERT_TRUE(schedule.tile.tokens >= 1 && schedule.tile.tokens <= config.tokens());
      ASSERT_TRUE(schedule.tile.channels % 8 == 0 && schedule.tile.channels >= 8 &&
                  schedule.tile.channels <= config.channels());
      // The mainloops wait for a stage before they release the one before it.
      ASSERT_TRUE(schedule.stages >= std::min<int64_t>(2, ceil_div(depth, schedule.tile.split)) &&
                  schedule.stages <= config.max_stages());
      ASSERT_LE(schedule.early, schedule.stages);
      // A block that has one tile needs a cluster of its own. Persistent ones are all resident, and share tiles evenly.
      const int64_t units =
          ceil_div(product.m(), schedule.tile.cluster_tokens()) * ceil_div(product.n(), schedule.tile.channels);
      const int resident = hardware.clusters[schedule.cluster()];
      if (config.has_one_tile(schedule.tile.split)) {
        ASSERT_EQ(schedule.clusters, units);
      } else {
        ASSERT_TRUE(schedule.clusters >= 1 && schedule.clusters <= std::min<int64_t>(units, resident));
        ASSERT_EQ(ceil_div(units, schedule.clusters), ceil_div(units, resident));
      }

      const Layout layout = layout_of(config, schedule);
      ASSERT_TRUE(layout.stage_bytes % 1024 == 0 && layout.activation % 1024 == 0 && layout.results % 1024 == 0);
      // Each warp tile that a CTA of a split owns has a barrier of its own.
      ASSERT_TRUE(schedule.tile.split == 1 ||
                  ceil_div(config.consumer_warps(), schedule.tile.split) <= config.queued_tiles());
      ASSERT_LE(layout.total, hardware.shared_bytes_per_block / (config.swapped() ? 2 : 1));

      const double estimate = microseconds(config, schedule, product, hardware, fitted_costs());
      ASSERT_TRUE(std::isfinite(estimate) && estimate > 0);
    });
  }
}

TEST(HopperSchedule, PairsDivideTheGridAndLeaveNoMultiprocessorEmpty) {
  for (const int64_t m : {1, 100, 256, 384, 3000}) {
    for_each_schedule(product_of(m, 2688, 2048), [&](const Config& config, const Schedule& schedule, const Hardware&) {
      if (schedule.pair == 1) return;
      ASSERT_EQ(schedule.cluster(), 1);
      ASSERT_GT(m, schedule.tile.tokens);
      ASSERT_EQ((config.swapped() ? ceil_div(m, schedule.tile.tokens) : schedule.clusters) % schedule.pair, 0);
    });
  }
  const std::vector<Variant> all = plain_variants();
  const Variant plain = *std::ranges::find(all, "sm90.cooperative.fp8.128x64", &Variant::name);
  EXPECT_EQ(schedule_for(plain, product_of(256, 2688, 2048), kCard).pair, 2);
  Hardware uneven = kCard;
  --uneven.clusters[2];
  EXPECT_EQ(schedule_for(plain, product_of(256, 2688, 2048), uneven).pair, 1);
}

TEST(HopperSchedule, AfterANormNoTwoCtasShareAMultiprocessorButTheNextGemmFits) {
  const std::vector<Variant> all = plain_variants();
  const Variant variant = *std::ranges::find(all, "sm90.swap_ab.fp8.64x16", &Variant::name);
  const auto bytes = [&](int64_t n, Follows follows) {
    GemmProblem gemm = product_of(1, n, 4096);
    gemm.follows = follows;
    return layout_of(variant.config, schedule_for(variant, gemm, kCard)).total + 1024;  // which the system takes
  };
  EXPECT_GT(2 * bytes(5120, Follows::kNorm), kCard.shared_bytes_per_multiprocessor);
  EXPECT_LE(bytes(5120, Follows::kNorm) + bytes(5120, Follows::kActivation), kCard.shared_bytes_per_multiprocessor);
  EXPECT_LE(2 * bytes(16384, Follows::kNorm), kCard.shared_bytes_per_multiprocessor);
}

TEST(HopperSchedule, LoadsNoWeightEarlyWithoutThePromise) {
  for_each_schedule(product_of(16, 4096, 4096, false),
                    [](const Config&, const Schedule& schedule, const Hardware&) { ASSERT_EQ(schedule.early, 0); });
}

TEST(HopperSchedule, PacesOnlyOneWaveAndAtAboutMemorysRate) {
  for (const int64_t n : {64, 4096, 128256}) {
    const GemmProblem product = product_of(16, n, 4096);
    for_each_schedule(product, [&](const Config&, const Schedule& schedule, const Hardware& hardware) {
      ASSERT_TRUE(schedule.pace == 0 || schedule.clusters * schedule.tile.split <= hardware.multiprocessors);
      const double stage_us = static_cast<double>(n * schedule.tile.split * kBlockK) / hardware.memory_bytes_per_us;
      ASSERT_LE(schedule.pace, 1100 * stage_us);
    });
  }
}

}  // namespace
}  // namespace gemm8::impl::sm90
