// The constants of cost.hpp. `make costs` replaces this file.
#pragma once

#include "cuda/sm90/cost.hpp"

namespace gemm8::impl::sm90 {

// clang-format off
inline constexpr CostModel kFittedCosts{
    Costs{  // SwapAB
        .launch_us = 0.824, .packing_us = 0.289, .step_us = 0.0643, .single_buffer_us = 0.0651,
        .multiply_us = 0.172, .block_scaled_area_us = 0.215, .block_scaled_scale_us = 0.000261,
        .realign_step_us = 0.0743, .realign_us = 0.246, .power_share = 0.0472, .load_us = 0.00598,
        .cache_us = 0.051, .cache_limit_us = 0.137, .straddle_share = 0.59, .tile_end_us = 0.7,
        .next_tile_us = 0.568, .store_us = 0.878, .terms_us = 0.501, .large_tile_us = 2.41, .unaligned_us = 8.38,
        .split_block_us = 0.046, .uneven_split_us = 0.0834, .late_meeting_us = 0.266, .exchange_us = 2.17,
        .split_crowd_us = 0.362, .bandwidth_factor = 1.14, .stream_us = 0.212, .reread_share = 1.14,
        .idle_share = 0.389, .tail_share = 0.815, .tall_share = 0.0406, .drift_share = 0.115,
        .second_block_us = 0.419, .coarseness_us = 1.49, .overlap_exponent = 2.66,
    },
    Costs{  // Cooperative
        .launch_us = 1.74, .first_stage_us = 0.0752, .multicast_us = 0.582, .no_room_us = 0.46, .step_us = 0.0273,
        .multiply_us = 0.215, .promoted_step_us = 0.0305, .block_scaled_step_us = 0.0534,
        .block_scaled_scale_us = 0.00307, .realign_step_us = 0.32, .realign_us = 0.0856, .power_share = 0.219,
        .load_us = 0.0124, .cache_us = 0.00468, .cache_limit_us = 0.113, .straddle_share = 0.821, .refill_us = 1.22,
        .tile_end_us = 0.73, .next_tile_us = 0.0952, .store_us = 0.453, .terms_us = 0.355, .large_tile_us = 0.303,
        .unaligned_us = 0.887, .delegated_unaligned_us = 0.878, .split_block_us = 0.0855, .exchange_us = 2.75,
        .split_crowd_us = 0.863, .bandwidth_factor = 1.09, .reread_share = 0.394, .result_share = 0.237,
        .spill_share = 0.95, .idle_share = 0.386, .tall_share = 0.0668, .overlap_exponent = 3.66,
    },
    Costs{  // Pingpong
        .launch_us = 1.23, .first_stage_us = 0.673, .multicast_us = 0.862, .step_us = 0.0129,
        .single_buffer_us = 0.0129, .multiply_us = 0.211, .power_share = 0.08, .load_us = 0.0205, .cache_us = 0.012,
        .cache_limit_us = 0.157, .straddle_share = 0.477, .tile_end_us = 0.278, .next_tile_us = 0.974,
        .store_us = 0.546, .terms_us = 0.546, .unaligned_us = 0.572, .bandwidth_factor = 1.13, .idle_share = 0.592,
        .tall_share = 0.158, .overlap_exponent = 4.05,
    },
    Costs{  // SwapAB after a norm
        .packing_us = 0.465, .step_us = 0.0988, .single_buffer_us = 0.0434, .multiply_us = 0.159,
        .promoted_step_us = 0.00418, .block_scaled_area_us = 0.173, .block_scaled_scale_us = 0.00046,
        .load_us = 0.00992, .cache_limit_us = 0.126, .tile_end_us = 0.187, .next_tile_us = 2.68, .store_us = 2.73,
        .terms_us = 1.42, .late_meeting_us = 0.125, .exchange_us = 2.73, .split_crowd_us = 0.115,
        .bandwidth_factor = 2.39, .stream_us = 0.123, .reread_share = 2.1, .idle_share = 0.65, .tail_share = 0.861,
        .tall_share = 0.408, .coarseness_us = 2.27, .overlap_exponent = 1.67,
    },
    Costs{  // SwapAB after an activation
        .step_us = 0.0596, .single_buffer_us = 0.118, .multiply_us = 0.175, .block_scaled_area_us = 0.0884,
        .block_scaled_scale_us = 0.000163, .cache_limit_us = 0.108, .refill_us = 1.12, .tile_end_us = 0.124,
        .store_us = 2.09, .terms_us = 0.658, .split_block_us = 0.101, .late_meeting_us = 0.439, .exchange_us = 1.15,
        .split_crowd_us = 0.0617, .bandwidth_factor = 1.52, .stream_us = 0.0571, .reread_share = 1.58,
        .tail_share = 0.336, .coarseness_us = 1.71, .overlap_exponent = 1.17,
    },
    GroupedCosts{  // Grouped SwapAB16
        .launch_us = 4.06, .stage_us = 0.136, .unicast_us = 0.136, .columns_us = 0.136, .tile_us = 0.577,
        .bandwidth_factor = 1.14, .token_share = 0.0485, .reread_share = 0.263, .split_us = 0.374,
        .split_cta_us = 2.05, .overlap_exponent = 1.84,
    },
    GroupedCosts{  // Grouped SwapAB32
        .launch_us = 4.63, .stage_us = 0.136, .unicast_us = 0.136, .columns_us = 0.136, .tile_us = 0.783,
        .bandwidth_factor = 1.31, .token_share = 0.0329, .reread_share = 0.128, .tail_share = 0.385,
        .overlap_exponent = 2.58,
    },
    GroupedCosts{  // Grouped Promoted
        .launch_us = 6.08, .unicast_us = 0.0352, .columns_us = 0.338, .tile_us = 1.02, .bandwidth_factor = 1.07,
        .token_share = 0.0758, .reread_share = 0.238, .tail_share = 0.12, .overlap_exponent = 3.53,
    },
    GroupedCosts{  // Grouped Direct
        .launch_us = 5.62, .stage_us = 0.194, .columns_us = 0.194, .tile_us = 1.39, .bandwidth_factor = 1.05,
        .token_share = 0.0377, .reread_share = 0.174, .tail_share = 0.168, .overlap_exponent = 3.09,
    },
    GroupedCosts{  // Grouped Pingpong
        .launch_us = 6.12, .stage_us = 0.0162, .columns_us = 0.257, .tile_us = 1.29, .token_share = 0.0162,
        .reread_share = 0.262, .tail_share = 0.153, .overlap_exponent = 2.72,
    },
    GroupedCosts{  // Grouped Mxfp4Short
        .launch_us = 5.9, .stage_us = 0.123, .unicast_us = 0.123, .columns_us = 0.632, .tile_us = 0.557,
        .bandwidth_factor = 1.03, .token_share = 0.0255, .reread_share = 0.906, .tail_share = 0.268,
        .overlap_exponent = 3.21,
    },
    GroupedCosts{  // Grouped Mxfp4Tall
        .launch_us = 5.93, .stage_us = 0.0957, .unicast_us = 0.0957, .columns_us = 0.916, .tile_us = 1,
        .bandwidth_factor = 1.27, .token_share = 0.155, .reread_share = 0.359, .tail_share = 0.394,
        .overlap_exponent = 2.27,
    },
    FusedCosts{  // Fused
        .persistent_factor = 0.963, .persistent_crowd_us = 1.51, .gate_chain_factor = 0.905, .gate_tile_us = 1.25,
        .gate_us = 1.48, .gate_tokens_us = 2.8, .gate_split_us = 0.777, .gate_factor = 0.819,
        .gate_crowd_share = 0.2, .quantize_us = 0.802, .quantize_weight_us = 5.88, .quantize_row_us = 0.455,
        .norm_us = 0.282,
    },
    ExpertCosts{  // Expert
        .sorting_us = 0.507, .launches_us = 2.12, .bandwidth_factor = 1.17, .reread_share = 0.683,
        .stream_us = 0.827, .tail_us = 0.756, .cta_us = 1.29, .second_wave_us = 8.39,
    },
    ExpertCosts{  // MXFP4 expert
        .launches_us = 2.72, .bandwidth_factor = 0.96, .reread_share = 0.869, .stream_us = 0.348, .tail_us = 0.935,
        .cta_us = 2.33, .second_wave_us = 11.8,
    },
};
// clang-format on

}  // namespace gemm8::impl::sm90
