// Estimates how long a Hopper kernel takes. Only the order of the estimates for one product matters much.
#pragma once

#include "cuda/sm90/schedule.hpp"

namespace gemm8::impl::sm90 {

// The model's constants for one family, in microseconds unless they are shares. bench/calibrate fits them to timings.
// An area is 128 x 128 sums.
struct Costs {
  double launch;
  double step;               // any stage
  double multiply;           // an area of a stage
  double promoted_step;      // more, for each piece of a stage whose sums are promoted
  double block_scaled_step;  // the same with block scales
  double block_scaled_area;
  double block_scaled_scale;  // each of the weight's scales that a stage of a tile has
  double realign_step;
  double realign;        // 128 rows of a stage
  double integer_share;  // INT8 draws less power, so the clock stays higher
  double load;           // 128 rows of a stage into one multiprocessor
  double cache;          // the same out of L2, when every multiprocessor asks
  double multicast;      // the cluster's meeting at its start
  double hand_over;      // of the tensor cores, in ping-pong
  double tile_end;
  double store;  // an area of results
  double drain;  // the same, for the last tiles: all blocks store at once, and nothing hides it
  double split;
  double split_block;
  double exchange;      // an area of sums from another block
  double packing;       // clusters of three or more that do not all fit are placed two to a multiprocessor
  double second_block;  // the gap in memory's work when the next launch finds no room
  double coarseness;    // the same for each 128 channels of a tile, whose stages time the next launch less finely
  double memory_share;  // of the card's peak bandwidth
  double reread_share;  // of the weight, when several tiles of tokens read it
  double result_share;  // of the result's bytes
  double cache_limit;   // the least time of 128 rows of a stage out of L2, when every multiprocessor asks
  double split_crowd;   // more for a split, when every multiprocessor takes part in one
  double idle_share;    // of memory's time more, for the multiprocessors that have no block
  double tail_share;    // the same for the empty places in the last of several waves
  double tall_share;    // the same for a pipeline of few, tall stages that is alone on its multiprocessor
  double neighbours;    // how far blocks that load one weight tile together act as a multicast does
  double overlap;       // an exponent: the larger, the more fully the slower of work and memory hides the other
};

const Costs& fitted_costs(Family family);

double microseconds(const Config& config, const Schedule& schedule, const Product& product, const Hardware& hardware,
                    const Costs& costs);

}  // namespace gemm8::impl::sm90
