// The order in which blocks walk a product's tiles, and how they share out K.
#pragma once

#include "numeric/divisor.hpp"

namespace gemm8::impl {

struct TileIndex {
  int row;
  int col;
};

// Walks a band of rows column by column, and the next band backward. Tiles that run together then form a near-square,
// and so share their operands in L2.
class TileOrder {
 public:
  TileOrder() = default;
  TileOrder(int rows, int cols, int band)
      : count_(rows * cols),
        cols_(cols),
        whole_bands_(rows / band),
        band_(band),
        band_tiles_(int64_t{band} * cols),
        last_band_(rows % band == 0 ? band : rows % band) {}

  GEMM8_HOST_DEVICE int count() const { return count_; }

  GEMM8_HOST_DEVICE TileIndex operator[](int index) const {
    const auto [band, within] = band_tiles_.split(index);
    const auto [col, row] = band < whole_bands_ ? band_.split(within) : last_band_.split(within);
    return {band * band_.value() + row, band % 2 == 0 ? col : cols_ - 1 - col};
  }

 private:
  int count_ = 0;
  int cols_ = 0;
  int whole_bands_ = 0;
  Divisor band_;
  Divisor band_tiles_;
  Divisor last_band_;
};

struct Share {
  int first;
  int count;
};

// Things dealt into runs whose lengths differ by one at most.
class Shares {
 public:
  Shares() = default;
  Shares(int total, int parts) : least_(total / parts), longer_(total % parts) {}

  GEMM8_HOST_DEVICE Share operator[](int part) const {
    return {part * least_ + (part < longer_ ? part : longer_), least_ + (part < longer_ ? 1 : 0)};
  }

 private:
  int least_ = 0;
  int longer_ = 0;
};

}  // namespace gemm8::impl
