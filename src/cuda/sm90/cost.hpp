// Estimates how long a Hopper kernel takes. Only the order of the estimates for one product matters much.
#pragma once

#include "cuda/sm90/schedule.hpp"

namespace gemm8::impl::sm90 {

// The model's constants for one family: microseconds, unless they are shares. bench/calibrate fits them to timings.
struct Costs {
  double launch;
  double step;           // the least that a stage takes
  double multiply;       // a stage of 128 x 128 sums
  double promoted_step;  // more for each stage and piece, and for each 128 x 128, where sums are promoted
  double promoted_multiply;
  double grouped_step;  // the same with group scales
  double grouped_multiply;
  double integer_share;  // INT8 draws less power, so the clock stays higher
  double crowding;       // the share by which it drops when every multiprocessor is busy
  double load;           // 128 rows of a stage into one multiprocessor
  double cache;          // the same out of L2, when every multiprocessor asks
  double latency;        // of a stage's way round the ring
  double pair_share;     // of a stage's time, when two blocks keep in step
  double pair_start;
  double tile_end;  // for each tile, and for each 128 x 128 of its results
  double store;
  double split;  // for a split, each of its blocks, and each 128 x 128 of sums that crosses over
  double split_block;
  double exchange;
  double second_block;   // the share lost where a multiprocessor holds two blocks, and no next launch
  double memory_share;   // of the card's peak bandwidth
  double result_weight;  // of a result's bytes beside the operands'
  double step_overlap;   // exponents: the larger, the more fully a limit hides the lesser ones
  double memory_overlap;
};

const Costs& fitted_costs(Family family);

double microseconds(const Shape& shape, const Schedule& schedule, const Product& product, const Hardware& hardware,
                    const Costs& costs);

}  // namespace gemm8::impl::sm90
