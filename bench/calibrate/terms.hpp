// The cost model's constants by name, in their order.
#pragma once

#include <string_view>

#include "cuda/sm90/cost.hpp"

namespace calibrate {

using gemm8::impl::sm90::Costs;

struct Term {
  std::string_view name;
  double Costs::*member;

  // Where a fit starts. It depends on the unit alone, so that a fit owes nothing to the one before.
  double start() const { return name.ends_with("_exponent") ? 2 : name.ends_with("_factor") ? 1 : 0.1; }
};

#define GEMM8_TERM(name) \
  Term { #name, &Costs::name }
inline constexpr std::array kTerms{GEMM8_TERM(launch_us),
                                   GEMM8_TERM(first_stage_us),
                                   GEMM8_TERM(multicast_us),
                                   GEMM8_TERM(no_room_us),
                                   GEMM8_TERM(packing_us),
                                   GEMM8_TERM(step_us),
                                   GEMM8_TERM(single_buffer_us),
                                   GEMM8_TERM(multiply_us),
                                   GEMM8_TERM(promoted_step_us),
                                   GEMM8_TERM(block_scaled_step_us),
                                   GEMM8_TERM(block_scaled_area_us),
                                   GEMM8_TERM(block_scaled_scale_us),
                                   GEMM8_TERM(realign_step_us),
                                   GEMM8_TERM(realign_us),
                                   GEMM8_TERM(power_share),
                                   GEMM8_TERM(load_us),
                                   GEMM8_TERM(cache_us),
                                   GEMM8_TERM(cache_limit_us),
                                   GEMM8_TERM(straddle_share),
                                   GEMM8_TERM(refill_us),
                                   GEMM8_TERM(tile_end_us),
                                   GEMM8_TERM(next_tile_us),
                                   GEMM8_TERM(store_us),
                                   GEMM8_TERM(terms_us),
                                   GEMM8_TERM(large_tile_us),
                                   GEMM8_TERM(unaligned_us),
                                   GEMM8_TERM(delegated_unaligned_us),
                                   GEMM8_TERM(split_block_us),
                                   GEMM8_TERM(uneven_split_us),
                                   GEMM8_TERM(late_meeting_us),
                                   GEMM8_TERM(exchange_us),
                                   GEMM8_TERM(split_crowd_us),
                                   GEMM8_TERM(bandwidth_factor),
                                   GEMM8_TERM(stream_us),
                                   GEMM8_TERM(reread_share),
                                   GEMM8_TERM(result_share),
                                   GEMM8_TERM(idle_share),
                                   GEMM8_TERM(tail_share),
                                   GEMM8_TERM(tall_share),
                                   GEMM8_TERM(drift_share),
                                   GEMM8_TERM(second_block_us),
                                   GEMM8_TERM(coarseness_us),
                                   GEMM8_TERM(overlap_exponent)};
#undef GEMM8_TERM

static_assert(kTerms.size() == sizeof(Costs) / sizeof(double), "list every constant");

}  // namespace calibrate
