// Estimates how long a Hopper kernel takes. Only the order of the estimates for one GEMM matters much.
#pragma once

#include "cuda/sm90/schedule.hpp"

namespace gemm8::impl::sm90 {

// The model's constants for one family, which `make costs` fits to timings. A name ends in its unit, and a default
// leaves its term out. An area is 128 x 128 sums.
struct Costs {
  // ---- The launch ----
  double launch_us = 0;
  double first_stage_us = 0;  // 128 rows of the first stage
  double multicast_us = 0;    // the cluster's meeting at its start
  double no_room_us = 0;      // for a CTA that leaves no registers to a quantizer
  double packing_us = 0;      // clusters of three or more that do not all fit are placed two to a multiprocessor

  // ---- A stage ----
  double step_us = 0;
  double single_buffer_us = 0;      // more, with one set of partial sums
  double multiply_us = 0;           // an area
  double promoted_step_us = 0;      // more, for each piece whose sums are promoted
  double block_scaled_step_us = 0;  // the same with block scales
  double block_scaled_area_us = 0;
  double block_scaled_scale_us = 0;  // each of the weight's scales
  double realign_step_us = 0;
  double realign_us = 0;      // 128 rows
  double power_share = 0;     // of multiplying more, when every multiprocessor does and the clock falls
  double load_us = 0;         // 128 rows into one multiprocessor
  double cache_us = 0;        // the same out of L2, when every multiprocessor asks
  double cache_limit_us = 0;  // the least time of that
  double straddle_share = 0;  // of those rows more, if each lies in two lines of L2
  double refill_us = 0;       // from a stage's release until it has landed again

  // ---- The end of a tile ----
  double tile_end_us = 0;
  double next_tile_us = 0;            // more, if another follows
  double store_us = 0;                // 128 of wgmma's columns
  double terms_us = 0;                // an area, if scales and bias are still to be applied
  double large_tile_us = 0;           // for a tile whose sums leave few registers
  double unaligned_us = 0;            // an area of results that are copied out by the element
  double delegated_unaligned_us = 0;  // the same, if store warps copy them all
  double split_block_us = 0;          // each CTA of a split
  double uneven_split_us = 0;         // where the CTAs own unequal numbers of warp tiles
  double late_meeting_us = 0;         // where they cannot meet before the mainloop
  double exchange_us = 0;             // an area of sums from another CTA
  double split_crowd_us = 0;          // when every multiprocessor takes part in a split

  // ---- Memory ----
  double bandwidth_factor = 1;  // of the card's peak bandwidth
  double stream_us = 0;         // the least time of 128 rows of a stage from memory to one CTA
  double reread_share = 0;      // of the weight, when its readers may use both halves of L2
  double result_share = 0;      // of the result's bytes
  double idle_share = 0;        // of memory's time more, for the multiprocessors that have no CTA
  double tail_share = 0;        // the same for the empty places in the last of several waves
  double tall_share = 0;        // the same for a pipeline of few, tall stages that is alone on its multiprocessor
  double drift_share = 0;       // the same for any pipeline that is alone, on a very long weight
  double second_block_us = 0;   // the gap in memory's work when the next launch finds no room
  double coarseness_us = 0;     // the same for each 128 channels, whose stages time the next launch less finely
  double overlap_exponent = 1;  // the larger, the more fully the slower of work and memory hides the other
};

// The time of two things that overlap. The larger the exponent, the more fully the slower hides the other.
double smooth_max(double first, double second, double exponent);

const Costs& fitted_costs(Family family);

double microseconds(const Config& config, const Schedule& schedule, const GemmProblem& gemm, const Hardware& hardware,
                    const Costs& costs);

}  // namespace gemm8::impl::sm90
