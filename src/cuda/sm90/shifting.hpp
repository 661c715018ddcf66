// Lets TMA, which stores only whole pieces of 16 bytes, store results whose rows start at any element.
//
// Tokens eight apart are misaligned alike. So a set of 512 tokens is dealt into eight bands of 64, two to a tile, and
// each band's channels move back until its results start on a piece. A stage has eight more rows of the weight for
// that. Threads still copy the tiles at either end of a row, and the plain tiles of tokens that fill no set.
#pragma once

#include "numeric/tile_order.hpp"

namespace gemm8::impl::sm90 {

inline constexpr int kPieceResults = 8;
inline constexpr int kSetTokens = 64 * kPieceResults;

struct Tile {
  int token;
  int channel;
};

struct Shifting {
  int spread_tiles;  // rows of tiles that belong to sets
  int last_set;      // its first token: it moves back inside
  int skew;          // elements from an aligned address to the first result
  int pitch;         // and from one row of results to the next

  GEMM8_HOST_DEVICE int first_token(int tile_row) const {
    const int set = tile_row / 4 * kSetTokens;
    return (set < last_set ? set : last_set) + tile_row % 4;
  }

  GEMM8_HOST_DEVICE bool spreads(Tile tile) const { return tile.token < last_set + 4; }

  GEMM8_HOST_DEVICE int token_at(Tile tile, int row) const {
    return tile.token + (spreads(tile) ? row % 64 * 8 + row / 64 * 4 : row);
  }

  // TMA sees the result from an aligned address, as rows of eight tokens. Where in its row a token starts.
  GEMM8_HOST_DEVICE int lead_in(int token) const { return skew + (token & 7) * pitch; }

  GEMM8_HOST_DEVICE bool moves(Tile tile) const { return spreads(tile) && tile.channel > 0; }

  // In channels. A tile's two bands differ by four or not at all.
  GEMM8_HOST_DEVICE int back(Tile tile, int band) const { return moves(tile) ? lead_in(tile.token + 4 * band) & 7 : 0; }

  // The channel in a stage's first row, and the row at which a band starts.
  GEMM8_HOST_DEVICE static int origin(Tile tile) { return tile.channel > 0 ? tile.channel - kPieceResults : 0; }
  GEMM8_HOST_DEVICE int first_row(Tile tile, int band) const { return tile.channel - back(tile, band) - origin(tile); }
};

}  // namespace gemm8::impl::sm90
