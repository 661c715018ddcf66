// What is fixed when a Hopper kernel is compiled (Shape), and what is chosen for each launch (Schedule).
#pragma once

#include <algorithm>
#include <numeric>

#include "core/kernel.hpp"
#include "cuda/sm90/shifting.hpp"
#include "numeric/tile_order.hpp"

namespace gemm8::impl::sm90 {

// A pipeline stage is one cell of K deep: 128 bytes, which is also the span of the widest swizzle.
inline constexpr int kStageDepth = kCell;
inline constexpr int kMaxStages = 24;
inline constexpr int kMaxCluster = 8;
inline constexpr int kSlabBytes = 16 * 128;  // a warp's 16 rows of results, 128 bytes of each

enum class Family { kDecode, kTile, kRelay };
inline constexpr size_t kFamilies = 3;

enum class Operand { kActivation, kWeight };

enum class Sums {
  kDirect,    // wgmma's own accumulator over all of K: INT8, and FP8 under fast_accum
  kPromoted,  // each stage's sum is added to fp32 totals
  kGrouped,   // the same, times that stage's scales
};

// What a kernel takes in its stride, which TMA alone cannot.
enum class Mends {
  kNothing,
  kWeight,   // its rows may start at any byte: realigner.cuh
  kResults,  // their rows may start at any element: shifting.hpp
};

// wgmma multiplies 64 rows by up to 256 columns. The tile family puts tokens on the rows. The decode family puts
// channels there, so that the rows are full even for one token. In the relay family a warpgroup has a whole tile of
// 128 tokens to itself, as two bands.
struct Shape {
  Family family;
  Type format;
  Sums sums;
  int warpgroups;  // that multiply; a tile has 64 rows for each
  int width;
  Mends mends;

  constexpr bool realigns() const { return mends == Mends::kWeight; }
  constexpr bool shifts() const { return mends == Mends::kResults; }
  constexpr bool swapped() const { return family == Family::kDecode; }
  constexpr bool relays() const { return family == Family::kRelay; }
  constexpr int height() const { return 64 * warpgroups; }
  constexpr int tokens() const { return swapped() ? width : height(); }
  constexpr int channels() const { return swapped() ? height() : width; }
  constexpr int spare_channels() const { return shifts() ? kPieceResults : 0; }
  constexpr int loaded_channels() const { return channels() + spare_channels(); }
  constexpr int consumer_warps() const { return 4 * warpgroups; }
  constexpr int warps_on_a_tile() const { return relays() ? 4 : consumer_warps(); }
  // setmaxnreg, which the decode family does not need, works on whole warpgroups.
  constexpr int loader_warps() const { return swapped() ? 2 : 4; }
  constexpr int realigning_warps() const { return realigns() ? consumer_warps() : 0; }
  constexpr int threads() const { return 32 * (consumer_warps() + loader_warps() + realigning_warps()); }

  // A wide tile's totals leave no registers for a second set as wide, so it is promoted in two halves.
  constexpr int pieces() const { return width > (realigns() ? 128 : 192) ? 2 : 1; }

  // Columns for each staged scale. A tile starts at a multiple of its width, so these never straddle a weight block.
  // A shifted tile also needs the scale before its first.
  constexpr int scale_span() const { return swapped() ? 1 : std::gcd(width, kCell); }
  constexpr int staged_scales(Operand operand) const {
    return operand == Operand::kWeight ? channels() / scale_span() + (shifts() ? 1 : 0) : tokens();
  }
  constexpr int stage_scale_bytes() const {
    const int scales = staged_scales(Operand::kWeight) + staged_scales(Operand::kActivation);
    return sums == Sums::kGrouped ? round_up(4 * scales, 16) : 0;
  }

  // Floats from one token's sums to the next in shared memory, padded so that writing fragments has no bank conflicts.
  constexpr int sums_pitch() const { return channels() + (swapped() ? 4 : 8); }

  // Whether a block has one tile, which ends in the ring's space. Beside wide raw lines there is no other for results.
  constexpr bool reduces(int split) const {
    return swapped() || (realigns() && width > 128) || (!shifts() && split > 1);
  }

  // Whether half of a tile's results wait in registers while the next tile starts, in place of staging space.
  constexpr bool holds_results() const { return !swapped() && sums == Sums::kDirect && width > 192; }

  // Whether spare warps send a tile's results on their way, so that the tensor cores need not wait for that.
  constexpr bool has_senders() const { return family == Family::kTile && !holds_results(); }

  // Whether they take all tiles but the last. fp32 results do not fit the staging space at once.
  constexpr bool sends(Type out) const { return has_senders() && out != Type::kFloat32; }

  // Whether a relay's two bands pass through one staging space, which leaves room for another stage.
  constexpr bool shares_staging() const { return relays() && width > 128 && !shifts(); }

  constexpr int control_bytes() const {
    return round_up(16 * (kMaxStages + 3) + 8 * loaded_channels() + 4 * tokens(), 1024);
  }
  // Cache lines of each of the weight's rows that wait to be realigned.
  constexpr int raw_lines() const { return !realigns() ? 0 : swapped() || width > 96 ? 4 : 8; }
  constexpr int ring_offset() const { return control_bytes() + channels() * raw_lines() * kStageDepth; }
};

struct Schedule {
  // A tile may fill its shape only in part. The rest of wgmma's result is garbage, and is dropped.
  int tokens;
  int channels;
  // A cluster is a split or a pair, never both.
  int split;  // blocks that share a tile's K
  int pair;   // 2 if two tiles of tokens share their weight: each block loads half of it, and multicasts that to both
  int clusters;  // if fewer than the tiles, or pairs of tiles, each takes several: not if the shape reduces
  int band;      // of the tile order
  int stages;
  // Before the previous kernel has ended, so many stages of the weight are loaded, and so many more fetched into L2.
  int early;
  int prefetch;
  int pace;  // at least so many nanoseconds apart
  int lead;  // the next kernel may start when this many stages are left to load

  constexpr int cluster() const { return pair * split; }
};

// What a row of the table fixes. The rest of a schedule follows from the product.
struct Variant {
  Shape shape;
  int split;
  int pair;
};

// TMA clips a store at the matrix's edge only to 16 bytes.
inline bool suits_tma(const Matrix& out) {
  return bytes_of(out.type) == 2 && out.has_aligned_rows() && out.cols % 8 == 0;
}

Schedule schedule_for(const Variant& variant, const Product& product, const Hardware& hardware);

// A unit of work is a tile, or a pair of them.
struct Units {
  int64_t rows;
  int64_t cols;

  int64_t count() const { return rows * cols; }
};

inline Units units_of(const Shape& shape, const Schedule& schedule, const Product& product) {
  const int64_t reach = product.n() + (shape.shifts() ? kPieceResults - 1 : 0);
  return {ceil_div(product.m(), schedule.tokens * schedule.pair), ceil_div(reach, schedule.channels)};
}

// Where TMA cannot store the results, two senders copy them. That takes as long as a dozen stages, so with a short K
// the warps that multiply keep so many of their 16 rows.
GEMM8_HOST_DEVICE int rows_copied_in_line(int64_t stages) { return stages < 12 ? 8 : 0; }

// Where the tiles lie. TMA fills rows past an edge with zeros, but slowly, and one slow block holds up the product. So
// a tile at an edge moves back inside. It then overlaps its neighbour, and both write the same bits there.
struct Tiling {
  TileOrder order;
  Tile last;

  GEMM8_HOST_DEVICE Tile at(const Schedule& schedule, int unit, int pair_rank) const {
    const TileIndex index = order[unit];
    const Tile tile{(index.row * schedule.pair + pair_rank) * schedule.tokens, index.col * schedule.channels};
    return {tile.token < last.token ? tile.token : last.token,
            tile.channel < last.channel ? tile.channel : last.channel};
  }

  GEMM8_HOST_DEVICE Tile at(const Schedule& schedule, const Shifting& shifting, int unit, int pair_rank) const {
    const Tile plain = at(schedule, unit, pair_rank);
    const int row = order[unit].row * schedule.pair + pair_rank;
    return {row < shifting.spread_tiles ? shifting.first_token(row) : plain.token, plain.channel};
  }
};

Tiling tiling_of(const Shape& shape, const Schedule& schedule, const Product& product);
Shifting shifting_of(const Shape& shape, const Schedule& schedule, const Product& product);

// Byte offsets into a block's shared memory, which holds: the barriers and a tile's scales and bias; any raw lines; the
// ring of stages, each a weight tile and then an activation tile; space for results; and each stage's group scales.
struct Layout {
  int stage_bytes;
  int activation;  // within a stage
  int results;
  int results_per_warp;  // where each warp stages its own
  int stage_scales;
  int total;
};

constexpr Layout layout_of(const Shape& shape, const Schedule& schedule) {
  const int ring = shape.ring_offset();
  Layout layout{};
  layout.activation = round_up(schedule.channels + shape.spare_channels(), 8) * kStageDepth;
  layout.stage_bytes =
      layout.activation + (shape.swapped() ? round_up(schedule.tokens, 8) : shape.tokens()) * kStageDepth;
  const int ring_end = ring + schedule.stages * layout.stage_bytes;

  int result_bytes = 4 * shape.tokens() * shape.sums_pitch();
  layout.results = ring;  // after a block's only tile, the ring is free
  if (!shape.reduces(schedule.split)) {
    layout.results = ring_end;
    layout.results_per_warp = shape.holds_results() ? 2 * kSlabBytes : round_up(32 * shape.width, 1024);
    result_bytes = (shape.shares_staging() ? 4 : 8) * layout.results_per_warp;
  }
  layout.stage_scales = std::max(ring_end, layout.results + result_bytes);

  // wgmma reads its whole shape, however little of it was loaded.
  const int read_bytes = std::max(shape.channels() * kStageDepth, layout.activation + shape.tokens() * kStageDepth);
  layout.total = std::max(layout.stage_scales + schedule.stages * shape.stage_scale_bytes(),
                          ring_end - layout.stage_bytes + read_bytes);
  return layout;
}

}  // namespace gemm8::impl::sm90
