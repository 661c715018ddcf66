// The grouped and batched tile scheduler, with no GPU.
#include "cuda/device/tile_scheduler.hpp"

#include <gtest/gtest.h>

#include <numeric>
#include <vector>

namespace gemm8::impl::gpu {
namespace {

constexpr int kCols = 3;

// How often each row of each group is covered, in each column of tiles.
std::vector<std::vector<int>> visits_of(const GroupedScheduler& scheduler, int groups, int rows) {
  std::vector visits(groups, std::vector<int>(static_cast<size_t>(rows) * kCols));
  for (int unit = 0; unit < scheduler.count(); ++unit) {
    for (int rank = 0; rank < scheduler.shape.multicast; ++rank) {
      const WorkTile tile = scheduler.at(unit, {rank, 0});
      EXPECT_TRUE(tile.tokens <= scheduler.shape.tokens && (rank > 0 || tile.tokens > 0));
      for (int row = tile.token; row < tile.token + tile.tokens; ++row) {
        ++visits.at(tile.group).at(row * kCols + tile.channel / scheduler.shape.channels);
      }
    }
  }
  return visits;
}

GroupedScheduler scheduler_of(const TileShape& shape) {
  GroupedScheduler scheduler{};
  scheduler.shape = shape;
  scheduler.k_blocks = {1, 1};
  scheduler.cols = Divisor(kCols);
  return scheduler;
}

TEST(GroupedScheduler, CoversEachGroupOnceAndNoOtherRow) {
  const std::vector<int> sizes{0, 1, 129, 0, 16, 4500, 257, 0};
  const int rows = std::accumulate(sizes.begin(), sizes.end(), 0);
  for (const TileShape shape : {TileShape{16, 128, 1, 1}, {128, 256, 1, 1}, {128, 192, 2, 1}}) {
    std::vector<Band> bands;
    std::vector expected(sizes.size(), std::vector<int>(static_cast<size_t>(rows) * kCols));
    for (int group = 0, first = 0; group < std::ssize(sizes); first += sizes[group++]) {
      const Band whole{group, first, sizes[group], static_cast<int>(bands.size())};
      for (int index = 0; index < ceil_div(whole.tokens, shape.cluster_tokens()); ++index) {
        bands.push_back(band_in(whole, index, shape.cluster_tokens()));
      }
      std::fill_n(expected[group].begin() + int64_t{first} * kCols, whole.tokens * kCols, 1);
    }
    int count = static_cast<int>(bands.size());
    EXPECT_LE(count, BandTable::capacity_for(rows, std::ssize(sizes), shape.cluster_tokens()));
    GroupedScheduler scheduler = scheduler_of(shape);
    scheduler.table = {bands.data(), &count, count, shape.cluster_tokens()};
    EXPECT_EQ(visits_of(scheduler, static_cast<int>(sizes.size()), rows), expected);
  }
}

TEST(GroupedScheduler, CoversEachEntryOfABatchOnce) {
  constexpr int kGroups = 3;
  for (const int rows : {1, 16, 129, 600}) {
    for (const TileShape shape : {TileShape{16, 128, 1, 1}, {128, 192, 2, 1}}) {
      GroupedScheduler scheduler = scheduler_of(shape);
      scheduler.batch_tokens = rows;
      scheduler.batch_tile_rows = Divisor(ceil_div(rows, shape.cluster_tokens()));
      scheduler.most_units = kGroups * scheduler.batch_tile_rows.value() * kCols;
      EXPECT_EQ(visits_of(scheduler, kGroups, rows),
                std::vector(kGroups, std::vector<int>(static_cast<size_t>(rows) * kCols, 1)));
    }
  }
}

TEST(BandTable, HasRoomForTheWorstRouting) {
  EXPECT_EQ(BandTable::capacity_for(8, 256, 16), 8);     // a tile for each token
  EXPECT_EQ(BandTable::capacity_for(36, 4, 16), 4 + 2);  // groups of 1, 1, 17 and 17
  EXPECT_EQ(BandTable::capacity_for(1024, 1, 128), 8);
}

}  // namespace
}  // namespace gemm8::impl::gpu
