// Chooses a dense launch's tiles and its pipeline.
#pragma once

#include "cuda/sm90/kernel/layout.hpp"
#include "cuda/sm90/variant.hpp"

namespace gemm8::impl::sm90 {

// A tile has as many tokens as the kernel takes, unless `most_tokens` is given.
Schedule schedule_for(const Variant& variant, const GemmProblem& gemm, const Hardware& hardware, int most_tokens = 0);

// Two such CTAs, one of each launch, leave a multiprocessor enough for a quantizer's CTA between them.
inline int half_multiprocessor_bytes(const Hardware& card) { return card.shared_bytes_per_multiprocessor / 2 - 4096; }

// Every CTA must still find a multiprocessor.
inline int pair_if(bool helps, const Schedule& schedule, const Hardware& card) {
  return helps && schedule.cluster() == 1 && 2 * card.clusters[2] == card.multiprocessors ? 2 : 1;
}

// Sets the most stages that fit so many bytes, up to `wanted`.
void fit_stages(Schedule& schedule, const Config& config, int64_t wanted, int budget);

inline int64_t units_of(const Schedule& schedule, const GemmProblem& gemm) {
  return ceil_div(gemm.m(), schedule.tile.cluster_tokens()) * ceil_div(tiled_channels(gemm), schedule.tile.channels);
}

gpu::DenseScheduler scheduler_for(const Config& config, const Schedule& schedule, const GemmProblem& gemm);

// TMA clips a store at the matrix's edge only to 16 bytes.
inline bool suits_tma(const Matrix& out) {
  return bytes_of(out.type) == 2 && out.has_aligned_rows() && out.cols % 8 == 0;
}

}  // namespace gemm8::impl::sm90
