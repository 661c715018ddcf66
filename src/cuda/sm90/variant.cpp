#include "cuda/sm90/variant.hpp"

#include "core/error.hpp"

namespace gemm8::impl::sm90 {
namespace {

// The more sums a tile has, the fewer CTAs it pays to add them up across.
int most_splits(const Config& config) {
  if (config.grouped()) return config.swapped() && config.width <= 16 && !config.widens() ? kMaxCluster : 1;
  if (config.swapped()) return config.width <= 64 ? kMaxCluster : 2;
  return config.pingpong() || config.activates() ? 1 : config.width <= 128 ? 4 : 2;
}

}  // namespace

std::string Variant::name() const {
  constexpr std::array<const char*, kFamilies> kNames{"swap_ab", "cooperative", "pingpong"};
  return concat("sm90.", kNames.at(static_cast<size_t>(config.family)), ".", format_name(config.format),
                config.widens()                                     ? ""
                : config.accumulation == Accumulation::kGroupScaled ? "-group"
                : config.block_scaled()                             ? "-block"
                                                                    : "",
                config.direct() && config.format == Type::kFp8 ? "-fast" : "", ".", config.height(), "x", config.width,
                config.realigns() ? ".unaligned" : "", config.quantizes() ? ".quantizing" : "",
                split > 1 ? concat(".split", split) : "", multicast > 1 ? ".multicast" : "",
                config.activates() && !config.grouped() ? ".mlp" : "");
}

const char* Variant::declines(const GemmProblem& gemm, const Hardware& hardware) const {
  if (hardware.capability != 90) return "needs compute capability 9.0";
  if (gemm.w.type != config.format) return "is for another format of weights";
  if (gemm.k() == 0) return "K is zero";
  const bool takes_any_scales = config.grouped() && config.block_scaled() &&
                                (config.activates() || (config.swapped() && config.format == Type::kFp8));
  if (gemm.block_scaled() != config.block_scaled() && !takes_any_scales) {
    return gemm.block_scaled() ? "takes tensor and row scales only" : "is for group and block scales";
  }
  if (config.format == Type::kFp8 && config.direct() && !gemm.fast_accum) return "needs fast_accum";
  if (!config.swapped() && config.scales_columns() != (gemm.scale_w.granularity == Granularity::kGroup)) {
    return config.scales_columns() ? "is for group scales on the weight" : "takes no group scales on the weight";
  }
  if (split > 1 && gemm.batch_invariant) return "a split of K would change the bits with the batch";
  if (split > ceil_div(gemm.k(), kBlockK)) return "K is too short for its split";
  return hardware.clusters[split * multicast] == 0 ? "its cluster does not fit this device" : nullptr;
}

std::vector<Variant> variants(bool (*wanted)(const Config& config)) {
  std::vector<Variant> list;
  for (const Instance& instance : all_instances()) {
    const Config& config = instance.config;
    if (!wanted(config)) continue;
    for (const int split : {1, 2, 3, 4, 6, 8}) {
      if (split <= most_splits(config)) list.push_back({instance, split, 1});
    }
    if (!config.swapped() && !config.realigns() && !config.gathers()) list.push_back({instance, 1, 2});
  }
  return list;
}

}  // namespace gemm8::impl::sm90
