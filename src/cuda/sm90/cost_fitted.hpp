// The constants of cost.hpp. `make costs` replaces this file.
#pragma once

#include "cuda/sm90/cost.hpp"

namespace gemm8::impl::sm90 {

// clang-format off
inline constexpr CostModel kFittedCosts{
    Costs{  // SwapAB
        .launch_us = 0.848, .packing_us = 0.278, .step_us = 0.0619, .single_buffer_us = 0.0681, .multiply_us = 0.17,
        .block_scaled_area_us = 0.215, .block_scaled_scale_us = 0.000275, .realign_step_us = 0.0749,
        .realign_us = 0.24, .power_share = 0.0454, .load_us = 0.0063, .cache_us = 0.05, .cache_limit_us = 0.129,
        .straddle_share = 0.658, .tile_end_us = 0.707, .next_tile_us = 0.552, .store_us = 0.874, .terms_us = 0.481,
        .large_tile_us = 2.44, .unaligned_us = 8.45, .split_block_us = 0.0469, .uneven_split_us = 0.0828,
        .late_meeting_us = 0.265, .exchange_us = 2.1, .split_crowd_us = 0.352, .bandwidth_factor = 1.14,
        .stream_us = 0.213, .reread_share = 1.27, .idle_share = 0.385, .tail_share = 0.8, .tall_share = 0.0434,
        .drift_share = 0.127, .second_block_us = 0.57, .coarseness_us = 1.33, .overlap_exponent = 2.62,
    },
    Costs{  // Cooperative
        .launch_us = 1.72, .first_stage_us = 0.0801, .multicast_us = 0.577, .no_room_us = 0.473, .step_us = 0.0306,
        .multiply_us = 0.216, .promoted_step_us = 0.029, .block_scaled_step_us = 0.0514,
        .block_scaled_scale_us = 0.00284, .realign_step_us = 0.321, .realign_us = 0.0874, .power_share = 0.224,
        .load_us = 0.012, .cache_us = 0.00478, .cache_limit_us = 0.112, .straddle_share = 0.828, .refill_us = 1.16,
        .tile_end_us = 0.75, .next_tile_us = 0.0821, .store_us = 0.44, .terms_us = 0.358, .large_tile_us = 0.329,
        .unaligned_us = 0.878, .delegated_unaligned_us = 0.861, .split_block_us = 0.0858, .exchange_us = 2.82,
        .split_crowd_us = 0.849, .bandwidth_factor = 1.08, .reread_share = 0.467, .result_share = 0.232,
        .idle_share = 0.388, .tall_share = 0.0603, .overlap_exponent = 3.84,
    },
    Costs{  // Pingpong
        .launch_us = 1.21, .first_stage_us = 0.67, .multicast_us = 0.87, .step_us = 0.0132,
        .single_buffer_us = 0.0132, .multiply_us = 0.213, .power_share = 0.0784, .load_us = 0.0205,
        .cache_us = 0.0123, .cache_limit_us = 0.158, .straddle_share = 0.468, .tile_end_us = 0.282,
        .next_tile_us = 0.961, .store_us = 0.555, .terms_us = 0.555, .unaligned_us = 0.566,
        .bandwidth_factor = 1.13, .idle_share = 0.572, .tall_share = 0.151, .overlap_exponent = 4.21,
    },
    Costs{  // SwapAB after a norm
        .packing_us = 0.498, .step_us = 0.105, .single_buffer_us = 0.0305, .multiply_us = 0.213,
        .promoted_step_us = 0.00836, .block_scaled_area_us = 0.12, .block_scaled_scale_us = 0.000375,
        .cache_limit_us = 0.134, .next_tile_us = 0.994, .store_us = 2.65, .terms_us = 1.28,
        .late_meeting_us = 0.258, .exchange_us = 3.09, .split_crowd_us = 0.0433, .bandwidth_factor = 1.84,
        .stream_us = 0.108, .reread_share = 1.75, .idle_share = 0.627, .tail_share = 1.33, .tall_share = 0.213,
        .coarseness_us = 2.88, .overlap_exponent = 1.65,
    },
    Costs{  // SwapAB after an activation
        .packing_us = 0.0651, .step_us = 0.0912, .single_buffer_us = 0.145, .multiply_us = 0.131,
        .promoted_step_us = 0.0147, .block_scaled_area_us = 0.123, .power_share = 0.074, .cache_us = 0.0247,
        .cache_limit_us = 0.15, .refill_us = 1.08, .tile_end_us = 0.154, .next_tile_us = 1.26, .store_us = 3.42,
        .split_block_us = 0.0498, .late_meeting_us = 0.49, .exchange_us = 1.28, .split_crowd_us = 0.271,
        .bandwidth_factor = 1.15, .stream_us = 0.0754, .reread_share = 3.05, .idle_share = 0.223,
        .tail_share = 0.441, .tall_share = 0.0725, .coarseness_us = 2.37, .overlap_exponent = 2.16,
    },
    GroupedCosts{  // Grouped SwapAB16
        .launch_us = 3.87, .stage_us = 0.143, .unicast_us = 0.143, .columns_us = 0.143, .tile_us = 1.01,
        .bandwidth_factor = 0.928, .token_share = 0.0396, .reread_share = 0.213, .split_us = 0.528,
        .split_cta_us = 1.5, .overlap_exponent = 3.4,
    },
    GroupedCosts{  // Grouped SwapAB32
        .launch_us = 5.79, .stage_us = 0.127, .unicast_us = 0.127, .columns_us = 0.127, .tile_us = 0.783,
        .bandwidth_factor = 1.08, .token_share = 0.0534, .reread_share = 0.213, .overlap_exponent = 3.89,
    },
    GroupedCosts{  // Grouped Promoted
        .launch_us = 6.54, .unicast_us = 0.028, .columns_us = 0.352, .tile_us = 0.974, .token_share = 0.0643,
        .reread_share = 0.211, .overlap_exponent = 3.54,
    },
    GroupedCosts{  // Grouped Direct
        .launch_us = 6.2, .stage_us = 0.2, .unicast_us = 0.0171, .columns_us = 0.2, .tile_us = 1.13,
        .bandwidth_factor = 0.97, .token_share = 0.0407, .reread_share = 0.166, .overlap_exponent = 3.78,
    },
    GroupedCosts{  // Grouped Pingpong
        .launch_us = 6.02, .stage_us = 0.0059, .unicast_us = 0.048, .columns_us = 0.293, .tile_us = 1.27,
        .bandwidth_factor = 0.912, .token_share = 0.0156, .overlap_exponent = 4.01,
    },
    FusedCosts{  // Fused
        .persistent_us = 1.17, .persistent_factor = 0.973, .gate_tile_us = 1.69, .gate_us = 1.46,
        .gate_tokens_us = 2.47, .gate_split_us = 1.53, .gate_factor = 0.71, .gate_crowd_share = 0.261,
        .quantize_us = 0.792, .quantize_row_us = 0.649, .quantize_step_us = 0.0183,
    },
    ExpertCosts{  // Expert
        .sorting_us = 2.01, .launches_us = 2.86, .bandwidth_factor = 1.19, .reread_share = 0.893,
        .stream_us = 0.707, .tail_us = 0.873, .cta_us = 1.79, .second_wave_us = 10.3,
    },
};
// clang-format on

}  // namespace gemm8::impl::sm90
