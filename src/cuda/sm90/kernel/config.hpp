// What is fixed when a Hopper kernel is compiled: its mainloop, its policies, and what follows from both.
#pragma once

#include <algorithm>

#include "cuda/sm90/kernel/policies.hpp"

namespace gemm8::impl::sm90 {

enum class Operand { kActivation, kWeight };

struct Config : Mainloop, Policies {
  bool zero_points = false;  // the persistent kernels have a twin for them, since even a branch costs 1%

  constexpr bool grouped() const { return scheduler == Scheduler::kGrouped; }
  constexpr bool gathers() const { return activation == ActivationLoader::kGather; }
  constexpr bool quantizes() const { return activation == ActivationLoader::kQuantize; }
  constexpr bool realigns() const { return weight == WeightLoader::kUnaligned; }
  constexpr bool activates() const { return epilogue == Epilogue::kActivate; }
  constexpr bool plain() const { return static_cast<const Policies&>(*this) == Policies{}; }
  constexpr bool persistent() const { return !swapped() || grouped(); }

  // ---- Warps: the consumers; then the weight's, the activation's and the epilogue's; then the weight's others ----

  constexpr Needs activation_needs() const { return needs_of(activation, *this); }
  constexpr Needs weight_needs() const { return needs_of(weight, *this); }
  constexpr int loading_warps() const { return weight_needs().warps + activation_needs().warps; }
  constexpr int producer_warps() const {
    return round_up(loading_warps() + needs_of(epilogue, *this).warps, trades_registers() ? 4 : 1);
  }
  constexpr int threads() const { return 32 * (consumer_warps() + producer_warps() + weight_needs().more_warps); }
  constexpr int warps_on_a_tile() const { return pingpong() ? 4 : consumer_warps(); }

  // Whether a persistent CTA leaves a quarter of the registers to a quantizer. Then neither's launch waits for the
  // other to end.
  constexpr bool leaves_room() const {
    return family == Family::kCooperative && plain() && width <= 128 && (format == Type::kFp8 || direct());
  }

  // ---- Mainloop ----

  // A wide tile's totals leave no registers for a second set as wide, so it is promoted in two halves.
  constexpr int promotions() const { return width > (realigns() ? 128 : 192) ? 2 : 1; }
  // Whether a narrow tile has a second set of partial sums, so that one is promoted while wgmma writes the other.
  constexpr bool double_buffers() const {
    if (swapped()) return width <= 32 || (width == 64 && warpgroups == 1 && !realigns());
    return accumulation == Accumulation::kPromoted && plain() && width <= 80;
  }
  // A tile of MXFP4 is multiplied and promoted in so many pieces of its tokens.
  constexpr int pieces() const { return ceil_div(width, 32); }
  // An activated tile has 256 rows of the weight, which may go through K in two halves.
  constexpr int passes() const { return activates() ? 2 * kScaleBlock / channels() : 1; }
  // Whether a CTA claims its next tile only as the loads of this one end.
  constexpr bool claims_late() const { return grouped() && activates() && trades_registers(); }

  constexpr int staged_scales(Operand operand) const {
    if (!block_scaled()) return 0;
    return operand == Operand::kActivation ? tokens() : widens() ? 0 : channels() / scale_span();
  }
  constexpr int stage_scale_bytes() const {
    return round_up(4 * (staged_scales(Operand::kWeight) + staged_scales(Operand::kActivation)), 16);
  }

  // ---- Epilogue ----

  // Whether a CTA has one tile, whose results then go through the pipeline's space. Beside wide raw lines there is no
  // other space for them.
  constexpr bool has_one_tile(int split) const { return !persistent() || (realigns() && width > 128) || split > 1; }

  constexpr int warp_tile_bytes() const { return 4 * 16 * width; }  // of a warp's sums

  // Whether the sums pass through shared memory by token. The pitch counts floats, and is padded against bank
  // conflicts.
  constexpr bool sorts_sums() const { return swapped() && (grouped() || activates()); }
  constexpr int sums_pitch() const { return passes() * channels() + 4; }
  // Two more rows hold the scales and bias, unless those were applied in registers.
  constexpr int sorted_rows() const { return !widens() ? tokens() + 2 : activates() ? tokens() / pieces() : 0; }

  // Whether half of a tile's results wait in registers while the next tile starts, in place of staging space.
  constexpr bool holds_results() const { return !swapped() && direct() && width > 192; }

  constexpr bool takes_zero_points() const {
    return format == Type::kInt8 && direct() && !grouped() && !quantizes() && !activates();
  }

  // Whether spare warps issue a tile's stores, so that the tensor cores need not wait for that.
  constexpr bool has_store_warps() const { return family == Family::kCooperative && !holds_results() && !activates(); }

  // Whether they take all tiles but the last. fp32 results do not fit the staging space at once.
  constexpr bool delegates_stores(Type out) const { return has_store_warps() && out != Type::kFloat32; }

  // Whether the two halves of a ping-pong tile pass through one staging space, which leaves room for another stage.
  constexpr bool shares_staging() const { return pingpong() && width > 128; }

  // ---- Shared memory before the stages ----

  // The spare barriers serve a grouped kernel's queue of tiles, and a dense one's split-K.
  constexpr int max_stages() const { return grouped() ? 8 : kMaxStages - 4; }
  constexpr int queued_tiles() const { return kMaxStages - max_stages(); }
  constexpr int header_bytes() const { return round_up(16 * (kMaxStages + 3) + 8 * channels() + 4 * tokens(), 1024); }
  constexpr int stages_offset() const {
    return header_bytes() + weight_needs().shared_bytes + activation_needs().shared_bytes;
  }
};

}  // namespace gemm8::impl::sm90
