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
        .packing_us = 0.449, .step_us = 0.111, .single_buffer_us = 0.035, .multiply_us = 0.196,
        .promoted_step_us = 0.00521, .block_scaled_area_us = 0.194, .block_scaled_scale_us = 0.000255,
        .cache_limit_us = 0.135, .tile_end_us = 0.192, .next_tile_us = 1.82, .store_us = 2.29, .terms_us = 2.2,
        .late_meeting_us = 0.146, .exchange_us = 2.97, .split_crowd_us = 0.114, .bandwidth_factor = 2.13,
        .stream_us = 0.141, .reread_share = 2.24, .idle_share = 0.654, .tail_share = 1.57, .tall_share = 0.307,
        .coarseness_us = 2.41, .overlap_exponent = 1.72,
    },
    Costs{  // SwapAB after an activation
        .step_us = 0.0449, .single_buffer_us = 0.0788, .multiply_us = 0.0494, .promoted_step_us = 0.0139,
        .block_scaled_area_us = 0.197, .block_scaled_scale_us = 9.43e-05, .cache_limit_us = 0.0969,
        .refill_us = 0.882, .tile_end_us = 0.106, .next_tile_us = 0.729, .store_us = 2.24, .terms_us = 0.586,
        .split_block_us = 0.0601, .late_meeting_us = 0.419, .exchange_us = 0.846, .split_crowd_us = 0.0635,
        .bandwidth_factor = 1.58, .stream_us = 0.0762, .reread_share = 1.43, .tail_share = 0.303,
        .coarseness_us = 1.98,
    },
    GroupedCosts{  // Grouped SwapAB16
        .launch_us = 3.68, .stage_us = 0.14, .unicast_us = 0.14, .columns_us = 0.14, .tile_us = 0.962,
        .bandwidth_factor = 0.966, .reread_share = 0.211, .split_us = 0.508, .split_cta_us = 1.53,
        .overlap_exponent = 2.64,
    },
    GroupedCosts{  // Grouped SwapAB32
        .launch_us = 5.75, .stage_us = 0.127, .unicast_us = 0.127, .columns_us = 0.127, .tile_us = 0.843,
        .bandwidth_factor = 1.08, .token_share = 0.0347, .reread_share = 0.226, .overlap_exponent = 3.84,
    },
    GroupedCosts{  // Grouped Promoted
        .launch_us = 6.51, .unicast_us = 0.0266, .columns_us = 0.352, .tile_us = 0.991, .token_share = 0.0644,
        .reread_share = 0.211, .overlap_exponent = 3.39,
    },
    GroupedCosts{  // Grouped Direct
        .launch_us = 6.21, .stage_us = 0.199, .unicast_us = 0.0181, .columns_us = 0.199, .tile_us = 1.12,
        .bandwidth_factor = 0.968, .token_share = 0.0401, .reread_share = 0.164, .overlap_exponent = 3.64,
    },
    GroupedCosts{  // Grouped Pingpong
        .launch_us = 5.99, .unicast_us = 0.0431, .columns_us = 0.292, .tile_us = 1.27, .bandwidth_factor = 0.94,
        .token_share = 0.0211, .reread_share = 0.159, .overlap_exponent = 3.73,
    },
    GroupedCosts{  // Grouped Mxfp4Short
        .launch_us = 6.3, .stage_us = 0.115, .unicast_us = 0.115, .columns_us = 0.562, .tile_us = 0.57,
        .bandwidth_factor = 0.925, .reread_share = 0.878, .overlap_exponent = 2.76,
    },
    GroupedCosts{  // Grouped Mxfp4Tall
        .launch_us = 6.35, .stage_us = 0.0777, .unicast_us = 0.0777, .columns_us = 0.911, .tile_us = 0.97,
        .bandwidth_factor = 1.13, .token_share = 0.15, .reread_share = 0.466, .overlap_exponent = 1.87,
    },
    FusedCosts{  // Fused
        .persistent_us = 1.5, .persistent_factor = 0.953, .gate_tile_us = 1.72, .gate_us = 2.09,
        .gate_tokens_us = 3.58, .gate_split_us = 1.2, .gate_factor = 0.713, .gate_crowd_share = 0.117,
        .quantize_us = 0.77, .quantize_weight_us = 5.3, .quantize_row_us = 0.494, .quantize_step_us = 0.00657,
    },
    ExpertCosts{  // Expert
        .sorting_us = 1.91, .launches_us = 2.86, .bandwidth_factor = 1.16, .reread_share = 0.821, .stream_us = 0.65,
        .tail_us = 0.886, .cta_us = 1.75, .second_wave_us = 10.3,
    },
    ExpertCosts{  // MXFP4 expert
        .launches_us = 2.89, .bandwidth_factor = 1.03, .reread_share = 0.948, .stream_us = 0.332, .tail_us = 0.954,
        .cta_us = 2.36, .second_wave_us = 13,
    },
};
// clang-format on

}  // namespace gemm8::impl::sm90
