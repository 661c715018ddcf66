// What an entry of a table fixes: a compiled kernel, and a way of forming its clusters.
#pragma once

#include "core/kernel.hpp"
#include "core/names.hpp"
#include "cuda/sm90/instances/list.hpp"

namespace gemm8::impl::sm90 {

// The channels that a GEMM's tiles cover.
inline int64_t tiled_channels(const GemmProblem& gemm) {
  return is_code(gemm.out.type) ? ceil_div(gemm.n(), 2) : gemm.n();
}

inline const char* format_name(Type format) { return format == Type::kFp8 ? "fp8" : name_of(format); }

// A cluster splits K or multicasts, never both.
struct Variant : Instance {
  int split = 1;      // CTAs that share a tile's K
  int multicast = 1;  // 2 if two tiles of tokens share their weight: each CTA loads half of it for both

  int cluster_tokens() const { return config.tokens() * multicast; }

  // These three are for grouped kernels. An expert layer's first GEMM leaves the other half of a multiprocessor to its
  // second, unless it needs the stages: MXFP4's consumers hold one more.
  int64_t tile_cols(const GemmProblem& gemm) const {
    return ceil_div(tiled_channels(gemm), config.activates() ? kScaleBlock : config.channels());
  }
  bool is_half_size() const {
    return config.swapped() && config.width <= 16 && !(config.widens() && config.activates());
  }
  int resident_clusters(const Hardware& hardware) const {
    return hardware.clusters[split * multicast] * (is_half_size() && (!config.activates() || split > 1) ? 2 : 1);
  }

  // As in sm90.swap_ab.fp8.64x16.split4: the tile's rows by its columns, its loaders, and then the cluster.
  std::string name() const;

  // As Kernel::declines, for the reasons that all kinds of table share.
  const char* declines(const GemmProblem& gemm, const Hardware& hardware) const;
};

// Each kernel of the wanted kind, with each cluster that is worth having.
std::vector<Variant> variants(bool (*wanted)(const Config& config));

// As a rule, a cooperative tile stages one scale for each half of its rows.
inline const char* declines_halves(const Config& config, const GemmProblem& gemm, const Activation& activation) {
  const bool straddles = !config.scales_columns() && activation.gating == Gating::kHalves &&
                         gemm.scale_w.block_scaled() && gemm.out.cols % kScaleBlock != 0;
  return straddles ? "needs the up projection to start at a block of scales" : nullptr;
}

}  // namespace gemm8::impl::sm90
