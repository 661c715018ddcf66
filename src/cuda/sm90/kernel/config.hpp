// What is fixed when a Hopper kernel is compiled.
#pragma once

#include <algorithm>
#include <numeric>

#include "numeric/rules.hpp"

namespace gemm8::impl::sm90 {

// A pipeline stage holds one block of K: 128 bytes, which is also the span of the widest swizzle.
inline constexpr int kBlockK = kScaleBlock;
inline constexpr int kMaxStages = 24;
inline constexpr int kMaxCluster = 8;

// wgmma multiplies 64 rows by up to 256 columns. Swap-AB puts channels on the rows, so that they are full even for one
// token. The others put 128 tokens there: 64 for each warpgroup if they cooperate, and all for one in ping-pong.
enum class Family { kSwapAB, kCooperative, kPingpong };
inline constexpr size_t kFamilies = 3;

enum class Accumulation {
  kDirect,       // wgmma's own accumulator over all of K: INT8, and FP8 under fast_accum
  kPromoted,     // each stage's sum is added to fp32 totals
  kBlockScaled,  // the same, times that stage's scales
};

enum class Form {
  kDense,
  kUnaligned,   // dense, with weight rows that may start at any byte
  kQuantizing,  // dense, from a few rows of floats
  kGatedDense,  // dense, with the tile and the epilogue of kGated
  kGrouped,     // or batched
  kGated,       // grouped, with gathered tokens. A tile has 128 gate and 128 up channels, and gives hidden codes.
};

enum class Operand { kActivation, kWeight };

struct Config {
  Family family;
  Type format;
  Accumulation accumulation;
  int warpgroups;  // of consumers; a tile has 64 rows for each
  int width;       // wgmma's columns
  Form form;
  bool zero_points = false;  // the persistent kernels have a twin for them, since even a branch costs 1%

  constexpr bool swapped() const { return family == Family::kSwapAB; }
  constexpr bool pingpong() const { return family == Family::kPingpong; }
  constexpr bool direct() const { return accumulation == Accumulation::kDirect; }
  constexpr bool block_scaled() const { return accumulation == Accumulation::kBlockScaled; }
  constexpr bool realigns() const { return form == Form::kUnaligned; }
  constexpr bool quantizes() const { return form == Form::kQuantizing; }
  constexpr bool grouped() const { return form >= Form::kGrouped; }
  constexpr bool gated() const { return form == Form::kGated || form == Form::kGatedDense; }
  constexpr bool persistent() const { return !swapped() || grouped(); }

  constexpr int height() const { return 64 * warpgroups; }
  constexpr int tokens() const { return swapped() ? width : height(); }
  constexpr int channels() const { return swapped() ? height() : width; }

  // ---- Warps ----

  constexpr int consumer_warps() const { return 4 * warpgroups; }
  constexpr int warps_on_a_tile() const { return pingpong() ? 4 : consumer_warps(); }
  // setmaxnreg, which swap-AB does not need, works on whole warpgroups.
  constexpr int producer_warps() const { return quantizes() ? 1 : swapped() ? 2 : 4; }
  // Of those, the ones that load the activation row by row, in place of TMA.
  constexpr int gathering_warps() const { return !grouped() ? 0 : swapped() ? 1 : gated() ? 2 : 0; }
  // More warps, which write an operand themselves: they realign the weight, or quantize the activation.
  constexpr int writing_warps() const { return realigns() ? consumer_warps() : quantizes() ? 8 : 0; }
  constexpr int threads() const { return 32 * (consumer_warps() + producer_warps() + writing_warps()); }

  // Whether a persistent CTA leaves a quarter of the registers to a quantizer. Then neither's launch waits for the
  // other to end.
  constexpr bool leaves_room() const {
    return family == Family::kCooperative && form == Form::kDense && width <= 128 && (format == Type::kFp8 || direct());
  }

  // ---- Mainloop ----

  // A wide tile's totals leave no registers for a second set as wide, so it is promoted in two halves.
  constexpr int promotions() const { return width > (realigns() ? 128 : 192) ? 2 : 1; }
  // Whether a narrow tile has a second set of partial sums, so that one is promoted while wgmma writes the other.
  constexpr bool double_buffers() const {
    if (swapped()) return width <= 32 || (width == 64 && warpgroups == 1 && !realigns());
    return accumulation == Accumulation::kPromoted && form == Form::kDense && width <= 80;
  }
  // Under swap-AB the gate's channels and the up projection's go through K one after the other.
  constexpr int passes() const { return swapped() && gated() ? 2 : 1; }
  // Whether a CTA claims its next tile only as the loads of this one end.
  constexpr bool claims_late() const { return grouped() && gated() && !swapped(); }

  // Columns for each staged scale. A tile starts at a multiple of its width, so these never straddle a weight block.
  constexpr int scale_span() const { return swapped() ? 1 : std::gcd(width, kScaleBlock); }
  constexpr int staged_scales(Operand operand) const {
    return !block_scaled() ? 0 : operand == Operand::kWeight ? channels() / scale_span() : tokens();
  }
  constexpr int stage_scale_bytes() const {
    return round_up(4 * (staged_scales(Operand::kWeight) + staged_scales(Operand::kActivation)), 16);
  }

  // ---- Epilogue ----

  // Whether a CTA has one tile, whose results then go through the pipeline's space. Beside wide raw lines there is no
  // other space for them.
  constexpr bool has_one_tile(int split) const { return !persistent() || (realigns() && width > 128) || split > 1; }

  constexpr int warp_tile_bytes() const { return 4 * 16 * width; }  // of a warp's sums

  // Floats from one token's sums to the next under grouped swap-AB, padded against bank conflicts.
  constexpr int sums_pitch() const { return passes() * channels() + 4; }

  // Whether half of a tile's results wait in registers while the next tile starts, in place of staging space.
  constexpr bool holds_results() const { return !swapped() && direct() && width > 192; }

  constexpr bool takes_zero_points() const { return format == Type::kInt8 && direct() && form < Form::kQuantizing; }

  // Whether spare warps issue a tile's stores, so that the tensor cores need not wait for that.
  constexpr bool has_store_warps() const { return family == Family::kCooperative && !holds_results() && !gated(); }

  // Whether they take all tiles but the last. fp32 results do not fit the staging space at once.
  constexpr bool delegates_stores(Type out) const { return has_store_warps() && out != Type::kFloat32; }

  // Whether the two halves of a ping-pong tile pass through one staging space, which leaves room for another stage.
  constexpr bool shares_staging() const { return pingpong() && width > 128; }

  // ---- Shared memory before the stages ----

  // The spare barriers serve a grouped kernel's queue of tiles, and a dense one's split-K.
  constexpr int max_stages() const { return grouped() ? 8 : kMaxStages - 4; }
  constexpr int queued_tiles() const { return kMaxStages - max_stages(); }
  constexpr int header_bytes() const { return round_up(16 * (kMaxStages + 3) + 8 * channels() + 4 * tokens(), 1024); }
  // Cache lines of each of the weight's rows that wait to be realigned.
  constexpr int raw_lines() const { return !realigns() ? 0 : swapped() || width > 96 ? 4 : 8; }
  constexpr int stages_offset() const { return header_bytes() + channels() * raw_lines() * kBlockK; }
};

}  // namespace gemm8::impl::sm90
