// The constants of cost.hpp. `make costs` replaces this file.
#pragma once

#include "cuda/sm90/cost.hpp"

namespace gemm8::impl::sm90 {

// clang-format off
inline constexpr CostModel kFittedCosts{
    Costs{  // SwapAB
        .launch_us = 0.849, .packing_us = 0.273, .step_us = 0.0611, .single_buffer_us = 0.0694,
        .multiply_us = 0.168, .block_scaled_area_us = 0.215, .block_scaled_scale_us = 0.000276,
        .realign_step_us = 0.0757, .realign_us = 0.235, .power_share = 0.0446, .load_us = 0.00636,
        .cache_us = 0.0513, .cache_limit_us = 0.124, .straddle_share = 0.698, .tile_end_us = 0.709,
        .next_tile_us = 0.548, .store_us = 0.871, .terms_us = 0.474, .large_tile_us = 2.44, .unaligned_us = 8.44,
        .split_block_us = 0.047, .uneven_split_us = 0.0813, .late_meeting_us = 0.265, .exchange_us = 2.11,
        .split_crowd_us = 0.351, .bandwidth_factor = 1.14, .stream_us = 0.214, .reread_share = 1.27,
        .idle_share = 0.38, .tail_share = 0.791, .tall_share = 0.0447, .drift_share = 0.132,
        .second_block_us = 0.656, .coarseness_us = 1.26, .overlap_exponent = 2.61,
    },
    Costs{  // Cooperative
        .launch_us = 1.72, .first_stage_us = 0.0796, .multicast_us = 0.576, .no_room_us = 0.474, .step_us = 0.0299,
        .multiply_us = 0.215, .promoted_step_us = 0.0293, .block_scaled_step_us = 0.0517,
        .block_scaled_scale_us = 0.00287, .realign_step_us = 0.323, .realign_us = 0.0866, .power_share = 0.225,
        .load_us = 0.0118, .cache_us = 0.0048, .cache_limit_us = 0.112, .straddle_share = 0.835, .refill_us = 1.18,
        .tile_end_us = 0.75, .next_tile_us = 0.0833, .store_us = 0.445, .terms_us = 0.359, .large_tile_us = 0.323,
        .unaligned_us = 0.883, .delegated_unaligned_us = 0.863, .split_block_us = 0.0863, .exchange_us = 2.8,
        .split_crowd_us = 0.853, .bandwidth_factor = 1.07, .reread_share = 0.477, .result_share = 0.235,
        .idle_share = 0.386, .tall_share = 0.0599, .overlap_exponent = 3.84,
    },
    Costs{  // Pingpong
        .launch_us = 1.21, .first_stage_us = 0.671, .multicast_us = 0.871, .step_us = 0.0131,
        .single_buffer_us = 0.0131, .multiply_us = 0.213, .power_share = 0.0783, .load_us = 0.0205,
        .cache_us = 0.0123, .cache_limit_us = 0.158, .straddle_share = 0.47, .tile_end_us = 0.282,
        .next_tile_us = 0.964, .store_us = 0.555, .terms_us = 0.555, .unaligned_us = 0.568,
        .bandwidth_factor = 1.13, .idle_share = 0.571, .tall_share = 0.15, .overlap_exponent = 4.2,
    },
    Costs{  // SwapAB after a norm
        .packing_us = 0.387, .step_us = 0.0975, .single_buffer_us = 0.0361, .multiply_us = 0.227,
        .promoted_step_us = 0.00953, .block_scaled_area_us = 0.121, .block_scaled_scale_us = 0.000581,
        .cache_limit_us = 0.149, .refill_us = 0.689, .tile_end_us = 0.146, .next_tile_us = 0.788, .store_us = 2.14,
        .terms_us = 1.38, .late_meeting_us = 0.3, .exchange_us = 3.82, .bandwidth_factor = 1.7,
        .reread_share = 2.22, .idle_share = 0.883, .tail_share = 1.5, .tall_share = 0.155, .coarseness_us = 2.59,
        .overlap_exponent = 1.78,
    },
    Costs{  // SwapAB after an activation
        .step_us = 0.0463, .single_buffer_us = 0.119, .multiply_us = 0.105, .promoted_step_us = 0.034,
        .block_scaled_area_us = 0.0975, .block_scaled_scale_us = 0.000503, .cache_us = 0.00628,
        .cache_limit_us = 0.111, .refill_us = 1.07, .next_tile_us = 0.828, .store_us = 3.72,
        .split_block_us = 0.0564, .late_meeting_us = 0.492, .exchange_us = 0.957, .split_crowd_us = 0.176,
        .bandwidth_factor = 1.24, .stream_us = 0.0635, .reread_share = 2.13, .idle_share = 0.0435,
        .tail_share = 0.34, .coarseness_us = 2.58, .overlap_exponent = 1.61,
    },
    GroupedCosts{  // Grouped SwapAB16
        .launch_us = 3.89, .stage_us = 0.13, .unicast_us = 0.13, .columns_us = 0.13, .tile_us = 0.986,
        .bandwidth_factor = 0.955, .reread_share = 0.217, .split_us = 0.328, .split_cta_us = 1.66,
        .overlap_exponent = 2.61,
    },
    GroupedCosts{  // Grouped SwapAB32
        .launch_us = 5.86, .stage_us = 0.118, .unicast_us = 0.118, .columns_us = 0.118, .tile_us = 0.905,
        .bandwidth_factor = 0.966, .token_share = 0.0176, .reread_share = 0.197, .overlap_exponent = 4.88,
    },
    GroupedCosts{  // Grouped Promoted
        .launch_us = 7.15, .unicast_us = 0.0274, .columns_us = 0.341, .tile_us = 0.896, .bandwidth_factor = 0.887,
        .token_share = 0.0437, .reread_share = 0.189, .overlap_exponent = 4.16,
    },
    GroupedCosts{  // Grouped Direct
        .launch_us = 6.72, .stage_us = 0.194, .unicast_us = 0.027, .columns_us = 0.194, .tile_us = 1.04,
        .bandwidth_factor = 0.87, .token_share = 0.0265, .reread_share = 0.146, .overlap_exponent = 4.87,
    },
    GroupedCosts{  // Grouped Pingpong
        .launch_us = 6.37, .stage_us = 0.0173, .unicast_us = 0.0463, .columns_us = 0.269, .tile_us = 1.29,
        .bandwidth_factor = 0.883, .token_share = 0.0161, .overlap_exponent = 4.88,
    },
    FusedCosts{  // Fused
        .persistent_us = 1.22, .persistent_factor = 0.965, .gate_tile_us = 1.68, .gate_us = 1.39,
        .gate_tokens_us = 2.5, .gate_split_us = 1.58, .gate_factor = 0.724, .gate_crowd_share = 0.203,
        .quantize_us = 0.706, .quantize_row_us = 0.546, .quantize_step_us = 0.0198, .late_cta_share = 0.013,
    },
    ExpertCosts{  // Expert
        .sorting_us = 0.41, .launches_us = 3.86, .bandwidth_factor = 1.02, .reread_share = 0.374, .stream_us = 1.12,
        .cta_us = 0.954, .second_wave_us = 9.05,
    },
};
// clang-format on

}  // namespace gemm8::impl::sm90
