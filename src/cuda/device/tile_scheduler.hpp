// Tile schedulers. Each numbers a problem's units of work, and says which tile a CTA of a cluster takes in a unit.
// The CTAs of a cluster either share a tile's K (split-K), or take neighbouring tiles of tokens (multicast).
#pragma once

#include <algorithm>
#include <array>

#include "numeric/tile_order.hpp"

namespace gemm8::impl::gpu {

struct WorkTile {
  int group;
  int token;  // the first row and column of the result
  int channel;
  int tokens;      // how many rows are real. The second CTA of a cluster may have none.
  Share k_blocks;  // in blocks of 128
};

struct TileShape {
  int tokens;
  int channels;
  int multicast;  // CTAs of a cluster, along the tokens
  int split;      // and along K

  GEMM8_HOST_DEVICE int cluster_tokens() const { return tokens * multicast; }
};

struct ClusterRank {
  int multicast;
  int split;
};

// For one GEMM, whose sides the host knows. TMA fills rows past an edge with zeros, but slowly, and one slow CTA
// holds up the GEMM. So a tile at an edge moves back to `last_token` and `last_channel`. It then overlaps its
// neighbour, and both write the same bits there.
struct DenseScheduler {
  TileShape shape;
  Shares k_blocks;
  TileOrder order;
  int tokens;
  int last_token;
  int last_channel;

  GEMM8_HOST_DEVICE int count() const { return order.count(); }

  GEMM8_HOST_DEVICE WorkTile at(TileIndex index, ClusterRank rank) const {
    const int token = std::min((index.row * shape.multicast + rank.multicast) * shape.tokens, last_token);
    return {0, token, std::min(index.col * shape.channels, last_channel), std::min(shape.tokens, tokens - token),
            k_blocks[rank.split]};
  }
};

// Up to kBandTiles rows of tiles in one group. They are walked column by column, so that they share a weight tile in
// L2.
struct alignas(16) Band {
  int group;
  int first_token;
  int tokens;
  int first_tile_row;
};

inline constexpr int kBandTiles = 16;

// The band of a group's tile row `index`, for a group whose tile rows are numbered from `first_tile_row`.
GEMM8_HOST_DEVICE Band band_in(const Band& group, int index, int cluster_tokens) {
  const int first = index / kBandTiles * kBandTiles;
  return {group.group, group.first_token + first * cluster_tokens,
          std::min(kBandTiles * cluster_tokens, group.tokens - first * cluster_tokens), group.first_tile_row + first};
}

inline constexpr int kTileCounters = 2;

// For groups whose sizes only the device knows: an earlier kernel writes each tile row's band, and their count.
struct BandTable {
  Band* bands = nullptr;
  int* count = nullptr;  // followed by kTileCounters zeros, for the GEMMs to count their tiles by
  int capacity = 0;
  int cluster_tokens = 0;

  // The most tile rows that so many tokens in so many groups can make.
  static int64_t capacity_for(int64_t tokens, int64_t groups, int cluster_tokens) {
    return (tokens + std::min(tokens, groups) * (cluster_tokens - 1)) / cluster_tokens;
  }
};

// For grouped GEMMs, by a table, and for batched ones, whose groups each have `batch_tokens` rows from 0 on.
// Tiles never move back: the rows before a group's are another group's.
struct GroupedScheduler {
  TileShape shape;
  Shares k_blocks;
  Divisor cols{1};
  BandTable table;
  int batch_tokens;
  Divisor batch_tile_rows{1};  // of one group
  int most_units;              // that the table has room for; or those of a batch
  int* counter = nullptr;      // if set, CTAs with many tiles take them as they come

  GEMM8_HOST_DEVICE int count() const { return table.bands != nullptr ? *table.count * cols.value() : most_units; }

  GEMM8_HOST_DEVICE Band band(int tile_row) const {
    if (table.bands != nullptr) return table.bands[tile_row];
    const auto [group, index] = batch_tile_rows.split(tile_row);
    return band_in({group, 0, batch_tokens, tile_row - index}, index, shape.cluster_tokens());
  }

  GEMM8_HOST_DEVICE Band band_of(int unit) const { return band(cols.split(unit).row); }
  GEMM8_HOST_DEVICE WorkTile at(int unit, ClusterRank rank) const { return at(unit, band_of(unit), rank); }

  // A tile in two words, for up to 2^24 columns of tiles in all groups.
  GEMM8_HOST_DEVICE std::array<int, 2> packed(const WorkTile& tile) const {
    const unsigned col = tile.group * cols.value() + static_cast<unsigned>(tile.channel) / shape.channels;
    return {tile.token, static_cast<int>(col << 8 | (tile.tokens + 127))};
  }
  GEMM8_HOST_DEVICE WorkTile unpacked(std::array<int, 2> words, Share share) const {
    const auto [group, col] = cols.split(static_cast<unsigned>(words[1]) >> 8);
    return {group, words[0], col * shape.channels, (words[1] & 255) - 127, share};
  }

  GEMM8_HOST_DEVICE WorkTile at(int unit, const Band& in, ClusterRank rank) const {
    const auto within = static_cast<unsigned>(unit - in.first_tile_row * cols.value());
    const auto rows = ceil_div(static_cast<unsigned>(in.tokens), static_cast<unsigned>(shape.cluster_tokens()));
    const int token = (static_cast<int>(within % rows) * shape.multicast + rank.multicast) * shape.tokens;
    return {in.group, in.first_token + token, static_cast<int>(within / rows) * shape.channels,
            std::min(shape.tokens, in.tokens - token), k_blocks[rank.split]};
  }
};

}  // namespace gemm8::impl::gpu
