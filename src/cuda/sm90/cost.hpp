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
  double spill_share = 0;       // of the activation's bytes, once the operands that L2 keeps would fill it
  double idle_share = 0;        // of memory's time more, for the multiprocessors that have no CTA
  double tail_share = 0;        // the same for the empty places in the last of several waves
  double tall_share = 0;        // the same for a pipeline of few, tall stages that is alone on its multiprocessor
  double drift_share = 0;       // the same for any pipeline that is alone, on a very long weight
  double second_block_us = 0;   // the gap in memory's work when the next launch finds no room
  double coarseness_us = 0;     // the same for each 128 channels, whose stages time the next launch less finely
  double overlap_exponent = 1;  // the larger, the more fully the slower of work and memory hides the other
};

// The same for a kind of grouped kernel.
struct GroupedCosts {
  double launch_us = 0;
  double stage_us = 0;
  double unicast_us = 0;  // more for each stage without multicast
  double columns_us = 0;  // more for each stage and each 128 of wgmma's columns
  double tile_us = 0;
  double bandwidth_factor = 1;  // of the card's peak bandwidth
  double token_share = 0;       // of memory's time more, for each 16 tokens of a tile
  double reread_share = 0;      // of a weight's time, for a group's later tiles, which find it in L2
  double tail_share = 0;        // of memory's time for one wave of tiles, since the last ones end unevenly
  double split_us = 0;          // for each CTA of a split
  double split_cta_us = 0;      // for each CTA that a multiprocessor starts and ends
  double overlap_exponent = 1;
};
enum class GroupedKind { kSwapAB16, kSwapAB32, kPromoted, kDirect, kPingpong, kMxfp4Short, kMxfp4Tall };
inline constexpr size_t kGroupedKinds = 7;

// What a dense kernel in a layer takes more than the plain one of the same tile, alone.
struct FusedCosts {
  double persistent_us = 0;  // for a CTA that fills its multiprocessor, and so cannot start early
  double persistent_factor = 1;
  double persistent_crowd_us = 0;  // more, if it leaves the next launch no multiprocessor to start on
  double gate_chain_factor = 1;    // of its time, if no quantizer lies between it and an MLP's second GEMM
  double gate_tile_us = 0;         // a cooperative tile's activation
  double gate_us = 0;              // that of a swap-AB launch
  double gate_tokens_us = 0;       // more, for each 16 of a CTA's tokens
  double gate_split_us = 0;        // more, for each wave of CTAs that split K
  double gate_factor = 1;          // of a swap-AB launch's time
  double gate_crowd_share = 0;     // of that time more, if its CTAs have to share multiprocessors
  double quantize_us = 0;          // a quantizing launch
  double quantize_weight_us = 0;   // more, for a weight of up to 16 MB, whose loads are in its way
  double quantize_row_us = 0;      // each 4096 values that a CTA quantizes
  double quantize_step_us = 0;     // each stage
  double norm_us = 0;
  double late_cta_share = 0;  // of the time more, if some quantizing CTAs find no multiprocessor
};

struct ExpertCosts {
  double sorting_us = 0;  // dispatch and combine, beside their bytes. The rest is for the layers that sort nothing.
  double launches_us = 0;
  double bandwidth_factor = 1;  // of the card's peak bandwidth
  double reread_share = 0;      // of an expert's time, for each further slot that names it
  double stream_us = 0;         // the least time in which a multiprocessor streams 64 KB
  double tail_us = 0;           // for each 64 KB of a CTA: the last ones end unevenly
  double cta_us = 0;            // for each CTA that a multiprocessor starts and ends
  double second_wave_us = 0;    // by how much of its first half stays empty
};

struct CostModel {
  std::array<Costs, kFamilies> alone;  // timed back to back, with or without a quantizer
  // Swap-AB in a decoder layer's chain of launches: after a norm, and after an activation.
  std::array<Costs, 2> chained;
  std::array<GroupedCosts, kGroupedKinds> grouped;
  FusedCosts fused;
  ExpertCosts experts;
  ExpertCosts mxfp4_experts;

  const ExpertCosts& experts_of(Type format) const { return format == Type::kMxfp4 ? mxfp4_experts : experts; }
};

// With more tokens, a GEMM's neighbours hardly matter.
inline constexpr int kMostChainedTokens = 256;

// The time of two things that overlap. The larger the exponent, the more fully the slower hides the other.
double smooth_max(double first, double second, double exponent);

double microseconds(const Config& config, const Schedule& schedule, const GemmProblem& gemm, const Hardware& hardware,
                    const CostModel& costs);
double fused_microseconds(const Config& config, const Schedule& schedule, const LinearProblem& problem,
                          const Hardware& hardware, const CostModel& costs);

// What the host can say of the groups' sizes.
struct GroupSizes {
  int64_t tokens;  // in all groups, at most
  int64_t groups;
  bool equal;  // or else they are taken to be as uniform routing would make them
};

double grouped_microseconds(const Variant& variant, const GemmProblem& gemm, const GroupSizes& sizes,
                            const Hardware& hardware, const CostModel& costs);
double unsorted_microseconds(const ExpertLayer& layer, int split, const Hardware& hardware, const CostModel& costs);

}  // namespace gemm8::impl::sm90
