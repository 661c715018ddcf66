#include "cuda/sm90/linear.hpp"

#include <bit>

#include "cuda/ops/quantize/kernels.hpp"

namespace gemm8::impl::sm90 {
namespace {

const std::vector<Instance>& instances() {
  static const auto* const list = [] {  // outlives every thread
    auto* made = new std::vector<Instance>;
    add_linear(*made);
    return made;
  }();
  return *list;
}

bool suits(const Quantization& quantization, const GemmProblem& gemm) {
  if (bytes_of(quantization.x.type) != 2 || gemm.has_zero_points() || !gemm.w.has_aligned_rows()) return false;
  const Granularity granularity = quantization.scales.granularity;
  const bool scales_suit = gemm.block_scaled() ? quantization.dynamic && granularity == Granularity::kGroup
                                               : !quantization.dynamic || granularity == Granularity::kRow;
  return scales_suit && gpu::is_dense(quantization);
}

int team_for(int tokens) { return kQuantizingThreads / static_cast<int>(std::bit_ceil<unsigned>(tokens)); }

}  // namespace

// CTAs that share a token each quantize it, so a tile takes as few tokens as leave every CTA a multiprocessor. Only
// the row's accumulation and its split of K decide the bits.
bool launch_linear(const Variant& row, const Quantization& quantization, const GemmProblem& gemm,
                   const Context& context) {
  if (!row.config.swapped() || !suits(quantization, gemm)) return false;
  const int64_t resident = context.hardware.clusters[row.split];
  for (const Instance& instance : instances()) {
    const Config& config = instance.config;
    if (config.format != row.config.format || config.accumulation != row.config.accumulation) continue;
    const int64_t token_tiles = resident / ceil_div(gemm.n(), config.channels());
    if (token_tiles == 0) continue;  // a CTA that starts late would find memory busy
    if (token_tiles == 1 && config.warpgroups < row.config.warpgroups) continue;
    const int64_t tokens = ceil_div(gemm.m(), token_tiles);
    if (tokens > kLinearTokens || gemm.k() > 16 * held_fragments(config) * team_for(static_cast<int>(tokens))) continue;

    const Schedule schedule = schedule_for({config, row.split, 1}, gemm, context.hardware, static_cast<int>(tokens));
    const LinearParameters p{dense_parameters(config, schedule, gemm), quantization,
                             std::countr_zero<unsigned>(team_for(schedule.tile.tokens))};
    launch(instance, p, context);
    return true;
  }
  return false;
}

}  // namespace gemm8::impl::sm90
