// The table's rows for Hopper: each compiled kernel, with each way of forming clusters that is worth having.
#include "cuda/sm90/kernels.hpp"

#include "core/error.hpp"
#include "cuda/ops/repack.hpp"
#include "cuda/sm90/cost.hpp"
#include "cuda/sm90/kernel/parameters.hpp"
#include "cuda/sm90/linear.hpp"

namespace gemm8::impl::sm90 {
namespace {

class DenseEntry final : public gpu::AlignedKernel {
 public:
  DenseEntry(const Instance& instance, const Variant& variant)
      : AlignedKernel(name_of(variant)), instance_(instance), variant_(variant) {}

 private:
  bool realigns_weight() const override { return variant_.config.realigns(); }

  const char* declines_aligned(const GemmProblem& gemm, const Hardware& hardware) const override {
    return sm90::declines(variant_, gemm, hardware);
  }

  double estimate_aligned(const GemmProblem& gemm, const Hardware& hardware) const override {
    return microseconds(variant_.config, schedule_for(variant_, gemm, hardware), gemm, hardware,
                        fitted_costs(variant_.config.family));
  }

  void launch_aligned(const GemmProblem& gemm, const Context& context) const override {
    const Schedule schedule = schedule_for(variant_, gemm, context.hardware);
    sm90::launch(instance_, dense_parameters(variant_.config, schedule, gemm), context);
  }

  bool launch_quantizing(const Quantization& quantization, const GemmProblem& gemm,
                         const Context& context) const override {
    return launch_linear(variant_, quantization, gemm, context);
  }

  Instance instance_;
  Variant variant_;
};

template <class Visit>
void for_each_row(const Visit& visit) {
  std::vector<Instance> instances;
  for (const auto add : {add_fp8, add_fp8_fast, add_int8, add_block_scaled, add_unaligned}) add(instances);
  for (const Instance& instance : instances) {
    const Config& config = instance.config;
    // The more sums a tile has, the fewer CTAs it pays to add them up across.
    const int most = config.swapped() ? (config.width <= 64 ? kMaxCluster : 2) : (config.width <= 128 ? 4 : 2);
    for (const int split : {1, 2, 3, 4, 6, 8}) {
      if (split <= (config.pingpong() ? 1 : most)) visit(instance, Variant{config, split, 1});
    }
    if (!config.swapped() && !config.realigns()) visit(instance, Variant{config, 1, 2});
  }
}

}  // namespace

const char* declines(const Variant& variant, const GemmProblem& gemm, const Hardware& hardware) {
  const Config& config = variant.config;
  if (hardware.capability != 90) return "needs compute capability 9.0";
  if (gemm.w.type != config.format) return "is for the other 8-bit format";
  if (config.realigns() && gemm.w.has_aligned_rows()) return "is for contiguous weight rows that are not aligned";
  if (gemm.block_scaled() != config.block_scaled()) {
    return gemm.block_scaled() ? "takes tensor and row scales only" : "is for group and block scales";
  }
  if (config.format == Type::kFp8 && config.direct() && !gemm.fast_accum) return "needs fast_accum";
  const Granularity weight = gemm.scale_w.granularity;
  // Scales by channel are applied last here, and with every stage under swap-AB, which rounds differently.
  const bool by_channel = weight == Granularity::kGroup || (weight == Granularity::kRow && gemm.batch_invariant);
  if (!config.swapped() && config.block_scaled() && by_channel) return "needs block or tensor scales on the weight";
  if (variant.split > 1 && gemm.batch_invariant) return "a split of K would change the bits with the batch";
  if (variant.split > ceil_div(gemm.k(), kBlockK)) return "K is too short for its split";
  if (hardware.clusters[variant.split * variant.multicast] == 0) return "its cluster does not fit this device";
  const int64_t rows = ceil_div(gemm.m(), config.tokens());
  const int64_t cols = ceil_div(gemm.n(), config.channels());
  return rows * cols > (1 << 27) || (config.swapped() && std::max(rows, cols) > 65535) ? "too many tiles" : nullptr;
}

std::string name_of(const Variant& variant) {
  constexpr std::array<const char*, kFamilies> kNames{"swap_ab", "cooperative", "pingpong"};
  const Config& config = variant.config;
  const bool integer = config.format == Type::kInt8;
  return concat("sm90.", kNames.at(static_cast<size_t>(config.family)), integer ? ".int8" : ".fp8",
                config.block_scaled() ? "-block" : "", config.direct() && !integer ? "-fast" : "", ".", config.height(),
                "x", config.width, config.realigns() ? ".unaligned" : "",
                variant.split > 1 ? concat(".split", variant.split) : "", variant.multicast > 1 ? ".multicast" : "");
}

std::map<std::string, Variant> variants() {
  std::map<std::string, Variant> named;
  for_each_row([&](const Instance& /*instance*/, const Variant& variant) { named.emplace(name_of(variant), variant); });
  return named;
}

void add_kernels(KernelTable& table) {
  for_each_row([&](const auto&... row) { table.push_back(std::make_unique<DenseEntry>(row...)); });
}

}  // namespace gemm8::impl::sm90
