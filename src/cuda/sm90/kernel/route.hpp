// An expert layer's add, norm, quantizer, router and top-k in one launch. route.cu says how.
#pragma once

#include "cuda/sm90/kernel/parameters.hpp"

namespace gemm8::impl::sm90::routing {

inline constexpr int kCtas = 8;  // of a cluster; and so many tokens are one mma's columns
inline constexpr int kNormWarps = 8;
inline constexpr int kMmaWarps = 4;
inline constexpr int kMostTeams = 2;  // of norm warps, each of which takes one token at a time
inline constexpr int kPickingWarps = 2 * kMostTeams;
constexpr int threads(bool normalizes) { return 32 * (kMmaWarps + kPickingWarps + (normalizes ? kNormWarps : 1)); }

inline constexpr int kFewExperts = 128;  // with more, two CTAs have too few registers to share a multiprocessor
inline constexpr int kMostExperts = 256;
inline constexpr int kTileExperts = 32;  // of an mma warp
inline constexpr int kBoxCols = 64;
inline constexpr int kRowBytes = 2 * kBoxCols;
inline constexpr int kSumsBytes = kCtas * kTileExperts * 4;  // that a CTA receives for one token and one tile

// Dynamic shared memory follows it, and holds the weight's boxes, two buffers of columns, and two of sums.
struct alignas(1024) Header {
  uint64_t has_weight;
  uint64_t has_columns[2];
  uint64_t has_sums[2];
  uint64_t is_free[2];
  float squares[2][kNormWarps];
  uint32_t maxima[2][kNormWarps];
  float logits[kPickingWarps][kMostExperts];
};

struct Parameters {
  CUtensorMap weight;
  CUtensorMap x;    // without a norm
  CUtensorMap w13;  // if any of its boxes are prefetched
  RouterLogits logits;
  TopK top_k;
  Divisor boxes{1};  // of a CTA's columns
  int team_threads;  // a fragment of the token to each
  int teams;
  int tiles;                // of experts
  Divisor expert_boxes{1};  // down one expert of w13
  Divisor first_wave{1};    // the boxes down the experts that the first GEMM starts with
  int prefetched_boxes;

  GEMM8_HOST_DEVICE int box_bytes() const { return tiles * kTileExperts * kRowBytes; }
  GEMM8_HOST_DEVICE int tokens_bytes() const { return teams * kCtas * kRowBytes; }
  GEMM8_HOST_DEVICE int columns(int buffer) const { return boxes.value() * (box_bytes() + buffer * tokens_bytes()); }
  GEMM8_HOST_DEVICE int sums(int buffer) const { return columns(2) + buffer * tiles * teams * kSumsBytes; }
  GEMM8_HOST_DEVICE int dynamic_bytes() const { return sums(2); }
};

const void* kernel_for(Type type, int64_t experts);

}  // namespace gemm8::impl::sm90::routing
