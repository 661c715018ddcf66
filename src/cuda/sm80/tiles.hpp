// The family's tiles, and how a grid of them covers a GEMM. Plain C++: selection and its tests share it.
#pragma once

#include <algorithm>
#include <array>

#include "core/kernel.hpp"
#include "numeric/epilogue.hpp"

namespace gemm8::impl::sm80 {

// What changes the inner loop.
enum class Sums {
  kExact,      // INT8 with tensor or row scales: one int32 over all of K
  kInt8Cells,  // each 128 of K is scaled and added in fp32
  kFp8Cells,   // each 128 of K is added in fp32, scaled or not
};

GEMM8_HOST_DEVICE Sums sums_of(const GemmProblem& gemm) {
  if (codes_for(gemm.w.type) == Type::kFp8) return Sums::kFp8Cells;
  return gemm.block_scaled() ? Sums::kInt8Cells : Sums::kExact;
}

// Channels lie on mma's side of 16 and tokens on its side of 8, so that few tokens waste little.
struct Tile {
  int channels;
  int tokens;
  int warp_channels;
  int exact_warp_tokens;
  int depth;  // of a stage; narrow tiles take two cells, to have work enough for a barrier
  int stages;
  bool unaligned = false;  // weight rows may start at any byte: for few tokens, a copy would treble the time

  constexpr bool decodes() const { return tokens <= 64; }

  // Sums by cell keep a second set of registers.
  constexpr int warp_tokens(Sums sums) const {
    return sums == Sums::kExact ? exact_warp_tokens : std::min(exact_warp_tokens, 32);
  }

  // Few warps are bound by their own latency. Exact sums can be added in any order, so two teams take half a cell each.
  // With more tokens that slows a split.
  constexpr int teams(Sums sums) const { return sums == Sums::kExact && tokens <= 32 ? 2 : 1; }
  constexpr int team_warps(Sums sums) const { return (channels / warp_channels) * (tokens / warp_tokens(sums)); }
  constexpr int threads(Sums sums) const { return 32 * teams(sums) * team_warps(sums); }
  constexpr bool serves(Sums sums) const { return threads(sums) <= 256; }

  // Of a weight row in a stage. An unaligned one straddles one chunk more.
  constexpr int pitch() const { return unaligned ? depth + 16 : depth; }
  constexpr int stage_bytes() const { return channels * pitch() + tokens * depth; }

  // Beside its codes, a stage has one scale a row for each cell.
  constexpr int shared_bytes() const {
    return stages * (stage_bytes() + (channels + tokens) * (depth / kScaleBlock * 4));
  }
};

// All but the last fit the 99 KB of sm_86, sm_89 and sm_120, and twice into Hopper's 228 KB.
inline constexpr std::array<Tile, 10> kTiles{{
    {32, 16, 16, 8, 256, 8},
    {32, 32, 16, 16, 256, 6},
    {64, 8, 16, 8, 256, 5},
    {64, 16, 16, 16, 256, 4},
    {64, 32, 32, 16, 256, 4},
    {64, 64, 32, 32, 128, 6},
    {64, 16, 16, 16, 256, 4, true},
    {64, 64, 32, 32, 128, 5, true},
    {128, 128, 64, 64, 128, 3},
    {256, 128, 64, 64, 128, 3},
}};

inline constexpr int kMostSplits = 8;

struct Position {
  int token_tile;
  int channel_tile;
};

// Blocks along x take tiles, and blocks along y split K. Splits leave raw sums in `partials`, for a second kernel.
struct Job {
  GemmProblem gemm;
  int token_tiles;
  int channel_tiles;
  int steps;  // stages' worth of K
  int splits;
  int early_blocks;  // the first so many may be resident while the kernel before still runs,
  int early_bytes;   // and fetch this much of each weight row into L2
  int lead;          // the next kernel may start when this many steps are left to load
  uint32_t* partials;

  // Tiles go down a band of tokens before they go across, so that a wave's operands are near square.
  GEMM8_HOST_DEVICE Position position(int block) const {
    constexpr int kBand = 16;
    if (token_tiles == 1) return {0, block};
    const int band_blocks = (token_tiles < kBand ? token_tiles : kBand) * channel_tiles;
    const int top = block / band_blocks * kBand;
    const int height = token_tiles - top < kBand ? token_tiles - top : kBand;
    return {top + block % band_blocks % height, block % band_blocks / height};
  }

  GEMM8_HOST_DEVICE int first_step(int split) const { return steps * split / splits; }

  GEMM8_HOST_DEVICE int64_t partial_offset(int split, int64_t token, int64_t channel) const {
    return (split * gemm.m() + token) * round_up(gemm.n(), kQuad) + channel;
  }
};

Job make_job(const GemmProblem& gemm, const Tile& tile, int splits, const Hardware& hardware);

// Each kind of sums is compiled in a file of its own.
template <Sums kSums>
void launch_tiles(size_t tile, const Job& job, const Context& context);

void launch_reduction(const Job& job, const Context& context);

}  // namespace gemm8::impl::sm80
