// The four things that a Hopper kernel is put together from, and what each choice asks of its CTA.
#pragma once

#include <algorithm>

#include "numeric/mxfp4.hpp"
#include "numeric/rules.hpp"

namespace gemm8::impl::sm90 {

// A pipeline stage holds one k-block: 128 bytes, which is also the span of the widest swizzle.
inline constexpr int kBlockK = kScaleBlock;
inline constexpr int kMaxStages = 24;
inline constexpr int kMaxCluster = 8;

// Of a k-block of so many rows of a weight.
constexpr int stage_bytes_of(Type format, int rows) {
  return format == Type::kMxfp4 ? rows / mxfp4::kStripRows * (kBlockK / mxfp4::kGroup) * mxfp4::kPatchBytes
                                : rows * kBlockK;
}
inline constexpr int kStripBytes = stage_bytes_of(Type::kMxfp4, mxfp4::kStripRows);

// wgmma multiplies 64 rows by up to 256 columns. Swap-AB puts channels on the rows, so that they are full even for one
// token. The others put 128 tokens there: 64 for each warpgroup if they cooperate, and all for one in ping-pong.
enum class Family { kSwapAB, kCooperative, kPingpong };
inline constexpr size_t kFamilies = 3;

enum class Accumulation {
  kDirect,       // wgmma's own accumulator over all of K: INT8, and FP8 under fast_accum
  kPromoted,     // each stage's sum is added to fp32 totals
  kBlockScaled,  // the same, times that stage's scales
  kGroupScaled,  // the same with a scale for each channel, which swap-AB's kBlockScaled has anyway
};

// What the consumers do, which the policies serve.
struct Mainloop {
  Family family;
  Type format;
  Accumulation accumulation;
  int warpgroups;  // of consumers
  int width;       // wgmma's columns

  constexpr bool swapped() const { return family == Family::kSwapAB; }
  constexpr bool pingpong() const { return family == Family::kPingpong; }
  constexpr bool direct() const { return accumulation == Accumulation::kDirect; }
  constexpr bool block_scaled() const { return accumulation >= Accumulation::kBlockScaled; }
  constexpr bool scales_columns() const { return swapped() || accumulation == Accumulation::kGroupScaled; }
  // A warpgroup widens MXFP4 in its registers, under swap-AB. It then takes two halves of 64 rows in turn.
  constexpr bool widens() const { return format == Type::kMxfp4; }
  // Whether the consumers take registers from a whole warpgroup of producers.
  constexpr bool trades_registers() const { return !swapped() || (widens() && width > 32); }
  constexpr int height() const { return 64 * warpgroups * (widens() ? 2 : 1); }
  constexpr int tokens() const { return swapped() ? width : height(); }
  constexpr int channels() const { return swapped() ? height() : width; }
  constexpr int consumer_warps() const { return 4 * warpgroups; }
  // Columns for each staged scale. A tile starts at a multiple of its width, so these never straddle a weight block.
  constexpr int scale_span() const { return scales_columns() ? 1 : std::min(width & -width, kScaleBlock); }
};

struct Needs {
  int warps = 0;         // in the producers' first warpgroup
  int more_warps = 0;    // after that
  int arrivals = 0;      // at a stage's full barrier
  int shared_bytes = 0;  // before the stages
};

enum class Scheduler {
  kDense,    // pipeline.cuh: each warp works its tiles out
  kGrouped,  // tiles_grouped.cuh: the weight's warp reads them from a table, and queues them
};

enum class ActivationLoader {
  kTma,       // load_tma.cuh
  kGather,    // load_gather.cuh: row by row, with cp.async
  kQuantize,  // load_quantize.cuh: from a few rows of floats
};

constexpr Needs needs_of(ActivationLoader loader, const Mainloop& loop) {
  const int gathering_warps = !loop.trades_registers() ? 1 : loop.swapped() ? 3 : 2;
  switch (loader) {
    case ActivationLoader::kTma: return {.warps = 1, .arrivals = loop.block_scaled() ? 32 : 0};
    case ActivationLoader::kGather: return {.warps = gathering_warps, .arrivals = 32 * gathering_warps};
    case ActivationLoader::kQuantize: return {.warps = 8, .arrivals = 8};
  }
  return {};
}

enum class WeightLoader {
  kTma,        // load_tma.cuh
  kUnaligned,  // load_unaligned.cuh: from rows that may start at any byte
  kMxfp4,      // load_tma.cuh: packed, for mainloop_mxfp4.cuh to widen
};

// Cache lines of each row that wait to be realigned.
constexpr int raw_lines(const Mainloop& loop) { return loop.swapped() || loop.width > 96 ? 4 : 8; }

// One warp copies any block scales, and one arrival announces the bytes that TMA brings.
constexpr Needs needs_of(WeightLoader loader, const Mainloop& loop) {
  const int arrivals = 1 + (loop.block_scaled() ? std::min(loop.channels() / loop.scale_span(), 32) : 0);
  switch (loader) {
    case WeightLoader::kTma: return {.warps = 1, .arrivals = arrivals};
    case WeightLoader::kUnaligned:
      return {1, loop.consumer_warps(), arrivals + loop.consumer_warps(), loop.channels() * raw_lines(loop) * kBlockK};
    case WeightLoader::kMxfp4: return {.warps = 1, .arrivals = 1};
  }
  return {};
}

enum class Epilogue {
  kStore,     // epilogue_swap_ab.cuh, epilogue_tokens.cuh or epilogue_tma.cuh: scales, bias, and floats
  kActivate,  // epilogue_tokens.cuh or epilogue_gated.cuh: the same, then the activation, and hidden codes
};

// Swap-AB's consumers load their scales and bias themselves. Else one warp does that, and another may store.
constexpr Needs needs_of(Epilogue epilogue, const Mainloop& loop) {
  return {.warps = loop.swapped() ? 0 : epilogue == Epilogue::kStore ? 2 : 1};
}

struct Policies {
  Scheduler scheduler = Scheduler::kDense;
  ActivationLoader activation = ActivationLoader::kTma;
  WeightLoader weight = WeightLoader::kTma;
  Epilogue epilogue = Epilogue::kStore;

  constexpr bool operator==(const Policies&) const = default;
};

}  // namespace gemm8::impl::sm90
