// An expert layer of a few tokens in two launches, which route, quantize and sum by themselves. unsorted.cu says how.
#pragma once

#include "cuda/sm90/kernel/parameters.hpp"

namespace gemm8::impl::sm90 {

inline constexpr int kMostUnsortedSlots = 32;     // of a token: a lane takes each
inline constexpr int kLongestUnsortedRow = 8192;  // of x: the consumers hold it in their registers

inline constexpr int kMostUnsortedExperts = 384;  // of a router: a warp holds their keys in its registers
constexpr int unsorted_threads(bool gated) { return gated ? 320 : 288; }
inline constexpr int kUnsortedStages = 12;  // at most

// 128 rows of the weight. Their scales lie after all stages' weights.
constexpr int unsorted_stage_bytes(Type format) { return stage_bytes_of(format, kScaleBlock) + 4 * kScaleBlock; }

// It follows the stages in shared memory. After it come the codes of the CTA's row, and then a scale for each 128.
struct alignas(128) UnsortedHeader {
  uint64_t full[kUnsortedStages];
  uint64_t empty[kUnsortedStages];
  uint64_t summed;  // completes in a cluster's first CTA when all sums have arrived
  int id;           // these three are a router's choice for the slot
  int expert;
  float weight;
  uint32_t largest[8];  // magnitude that each consumer warp holds of the row
  alignas(16) float sums[kMaxCluster + 1]
                        [kScaleBlock];  // each CTA's; one CTA may have both the gate's and the up projection's
};

struct UnsortedParameters {
  CUtensorMap weight;
  int stages;
  int split;
  int cells;  // of 128 codes, that shared memory has room for
  int scale_mask;
  Divisor k_blocks{1};
  Divisor rows{1};  // of tiles: slots in the first GEMM, and tokens in the second
  Divisor slots{1};
  Routing routing;
  Matrix a;  // x, or the hidden codes of each slot
  Scales scale_a;
  bool dynamic;

  WeightStack stack;
  Matrix out;  // the hidden codes, or the layer's result
  gpu::HiddenOutput hidden;
  Router router;  // optional, with logits. The routing's ids and weights are then contiguous results.
};

const void* unsorted_kernel(Type format, bool gated);

}  // namespace gemm8::impl::sm90
