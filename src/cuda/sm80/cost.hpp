// What the estimates of the family's dense and grouped rows share.
#pragma once

#include "cuda/sm80/tiles.hpp"

namespace gemm8::impl::sm80 {

inline constexpr int kHopper = 90;

// The time of two things that overlap, though never perfectly.
inline double overlapped(double first, double second) {
  return std::max(first, second) + 0.25 * std::min(first, second);
}

// A multiprocessor's clocks for one element of K. The tensor cores' rates follow the cards' data sheets.
inline double clocks_per_element(const Tile& tile, const GemmProblem& gemm, int capability) {
  const Sums sums = sums_of(gemm);
  const bool large = capability == 80 || capability == kHopper || capability / 10 == 10;
  const bool widens = sums == Sums::kFp8Cells && (large || capability < 89);
  const bool converts = capability > kHopper || (capability == kHopper && tile.unaligned);  // else by integer steps
  const double multiply_adds = (capability == kHopper ? 2600.0 : large ? 2048.0 : 1024.0) / (widens ? 2 : 1);
  const double fetched = tile.channels + static_cast<double>(std::min<int64_t>(tile.tokens, gemm.m()));
  const double warps = tile.team_warps(sums);
  const double read = warps * (tile.warp_channels + tile.warp_tokens(sums));
  const double reread = tile.unaligned ? 2 * warps * tile.warp_channels : 0;  // two words for one, and conflicts
  const double arithmetic =
      overlapped(tile.channels * tile.tokens / multiply_adds, widens ? read / (converts ? 80 : 24) : 0);
  // Bytes come from L2, and pass through shared memory.
  return overlapped(arithmetic, std::max(fetched / 38, (fetched + read + reread) / 128));
}

}  // namespace gemm8::impl::sm80
