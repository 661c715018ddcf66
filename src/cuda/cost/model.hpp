// Estimates how long a Hopper kernel takes. Only the order of the estimates for one product matters much.
#pragma once

#include "cuda/sm90/schedule.hpp"

namespace gemm8::impl::sm90 {

// The model's constants for one family, which `make costs` fits to timings. A name ends in its unit, and a default
// leaves its term out. An area is 128 x 128 sums.
struct Costs {
  double launch_us = 0;
  double step_us = 0;               // any stage
  double multiply_us = 0;           // an area of a stage
  double promoted_step_us = 0;      // more, for each piece of a stage whose sums are promoted
  double block_scaled_step_us = 0;  // the same with block scales
  double block_scaled_area_us = 0;
  double block_scaled_scale_us = 0;  // each of the weight's scales that a stage of a tile has
  double realign_step_us = 0;
  double realign_us = 0;      // 128 rows of a stage
  double integer_factor = 1;  // INT8 draws less power, so the clock stays higher
  double power_share = 0;     // of multiplying more, when every multiprocessor does and the clock falls
  double load_us = 0;         // 128 rows of a stage into one multiprocessor
  double cache_us = 0;        // the same out of L2, when every multiprocessor asks
  double multicast_us = 0;    // the cluster's meeting at its start
  double hand_over_us = 0;    // of the tensor cores, in ping-pong
  double zero_point_us = 0;   // an area, for each tile but the first
  double tile_end_us = 0;
  double wide_tile_us = 0;            // more, for a tile whose sums leave few registers
  double store_us = 0;                // an area of results
  double drain_us = 0;                // the same, for the last tiles: all blocks store at once, and nothing hides it
  double unaligned_us = 0;            // an area of results more, if they are copied out by the element
  double delegated_unaligned_us = 0;  // the same, if store warps copy them all
  double split_us = 0;
  double split_block_us = 0;
  double uneven_split_us = 0;  // more, where the blocks own unequal numbers of strips
  double exchange_us = 0;      // an area of sums from another block
  double packing_us = 0;       // clusters of three or more that do not all fit are placed two to a multiprocessor
  double second_block_us = 0;  // the gap in memory's work when the next launch finds no room
  double coarseness_us = 0;  // the same for each 128 channels of a tile, whose stages time the next launch less finely
  double bandwidth_factor = 1;  // of the card's peak bandwidth
  double stream_us = 0;         // the least time of 128 rows of a stage from memory to one block
  double reread_share = 0;      // of the weight, when several tiles of tokens read it
  double result_share = 0;      // of the result's bytes
  double cache_limit_us = 0;    // the least time of 128 rows of a stage out of L2, when every multiprocessor asks
  double split_crowd_us = 0;    // more for a split, when every multiprocessor takes part in one
  double idle_share = 0;        // of memory's time more, for the multiprocessors that have no block
  double tail_share = 0;        // the same for the empty places in the last of several waves
  double tall_share = 0;        // the same for a pipeline of few, tall stages that is alone on its multiprocessor
  double drift_share = 0;       // the same for any pipeline that is alone, on a very long weight
  double neighbour_share = 0;   // how far blocks that load one weight tile together act as a multicast does
  double overlap_exponent = 1;  // the larger, the more fully the slower of work and memory hides the other
};

// The time of two things that overlap. The larger the exponent, the more fully the slower hides the other.
double smooth_max(double first, double second, double exponent);

const Costs& fitted_costs(Family family);

double microseconds(const Config& config, const Schedule& schedule, const Product& product, const Hardware& hardware,
                    const Costs& costs);

}  // namespace gemm8::impl::sm90
