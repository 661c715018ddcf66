#include "cuda/sm90/experts.hpp"

#include <cmath>

#include "cuda/ops/experts/stages.hpp"
#include "cuda/sm90/grouped.hpp"
#include "cuda/sm90/kernel/unsorted.hpp"
#include "cuda/sm90/kernels.hpp"

namespace gemm8::impl::sm90 {
namespace {

constexpr int kEarlyBoxes = 512;  // 8 MB, which memory delivers while the table is written and read

// Each compiled kernel of a form, with each way of forming clusters that is worth having.
std::vector<GroupedLaunch> launches_of(Form form) {
  std::vector<Instance> instances;
  for (const auto add : {add_grouped_swap_ab, add_gated, add_grouped}) add(instances);
  std::vector<GroupedLaunch> launches;
  for (const Instance& instance : instances) {
    const Config& config = instance.config;
    if (config.form != form) continue;
    launches.emplace_back(instance, 1, 1);
    if (!config.swapped() && !config.gated()) launches.emplace_back(instance, 1, 2);
    if (!config.swapped() || config.width > 16) continue;
    for (const int split : {2, 3, 4, 6, 8}) launches.emplace_back(instance, split, 1);
  }
  return launches;
}

// A gated GEMM's two mainloops round differently, so under batch_invariant only the block-scaled one runs. Swap-AB
// applies all scales with every stage, so it is like the others only where the weight's scales are by block.
const char* varies_with_batch(const GroupedLaunch& launch, const GemmProblem& gemm) {
  const Config& config = launch.variant().config;
  if (!gemm.batch_invariant) return nullptr;
  if (launch.variant().split > 1) return "a split of K would change the bits with the batch";
  const bool differs = config.swapped() ? !gemm.scale_w.block_scaled() : config.gated() && config.direct();
  return differs ? "would give other bits than the other kernels" : nullptr;
}

class GroupedEntry final : public GroupedKernel {
 public:
  explicit GroupedEntry(const GroupedLaunch& launch) : KernelFor(name_of(launch.variant())), launch_(launch) {}

  const char* declines(const GroupedGemm& gemm, const Hardware& hardware) const override {
    if (const char* reason = launch_.declines(gemm, sizes_of(gemm), hardware)) return reason;
    return varies_with_batch(launch_, gemm.first);
  }

  double estimate(const GroupedGemm& gemm, const Hardware& hardware) const override {
    return launch_.microseconds(gemm, sizes_of(gemm), hardware);
  }

  size_t workspace_bytes(const GroupedGemm& gemm, const Hardware& /*hardware*/) const override {
    return gemm.batched() ? 0 : gpu::table_bytes(gpu::table_for(gemm, launch_.cluster_tokens()));
  }

  void launch(const GroupedGemm& gemm, const Context& context) const override {
    const gpu::BandTable table =
        gemm.batched() ? gpu::BandTable{} : gpu::table_for(gemm, launch_.cluster_tokens(), context.workspace);
    GroupedParameters p = launch_.parameters(gemm, sizes_of(gemm), table, context.hardware);
    p.table_is_ready = gemm.batched() && gemm.first.constant_weight;
    if (!gemm.batched()) gpu::fill_table(gemm, table, context);
    launch_.launch(p, context);
  }

 private:
  static GroupSizes sizes_of(const GroupedGemm& gemm) {
    return {gemm.first.m() * (gemm.batched() ? gemm.groups : 1), gemm.groups, gemm.batched()};
  }

  GroupedLaunch launch_;
};

// It is named after its first GEMM. The second has tiles as high, and of those kernels takes the fastest.
class ExpertEntry final : public ExpertKernel {
 public:
  ExpertEntry(const GroupedLaunch& first, const std::vector<GroupedLaunch>& seconds)
      : KernelFor(name_of(first.variant())), first_(first) {
    std::ranges::copy_if(seconds, std::back_inserter(seconds_), [&](const GroupedLaunch& second) {
      const Config& config = second.variant().config;
      return second.cluster_tokens() == first.cluster_tokens() && config.block_scaled() &&
             config.format == first.variant().config.format;
    });
  }

  const char* declines(const ExpertLayer& layer, const Hardware& hardware) const override {
    const Plan plan = plan_for(layer, hardware);
    if (const char* reason = first_.declines(plan.first, plan.sizes, hardware)) return reason;
    if (const char* reason = varies_with_batch(first_, plan.first.first)) return reason;
    if (plan.second_launch != nullptr) return nullptr;
    const char* reason = seconds_.front().declines(plan.second, plan.sizes, hardware);
    return reason != nullptr ? reason : varies_with_batch(seconds_.front(), plan.second.first);
  }

  double estimate(const ExpertLayer& layer, const Hardware& hardware) const override {
    const Plan plan = plan_for(layer, hardware);
    const auto moved = static_cast<double>(layer.hidden() * (5 * layer.tokens() + 2 * plan.sizes.tokens));
    return 3 + moved / hardware.memory_bytes_per_us + first_.microseconds(plan.first, plan.sizes, hardware) +
           plan.second_us;
  }

  size_t workspace_bytes(const ExpertLayer& layer, const Hardware& /*hardware*/) const override {
    return gpu::lay_out(layer, first_.cluster_tokens()).bytes;
  }

  void launch(const ExpertLayer& layer, const Context& context) const override {
    const Plan plan = plan_for(layer, context.hardware, context.workspace);
    const gpu::ExpertBuffers& buffers = plan.buffers;
    GroupedParameters first = first_.parameters(plan.first, plan.sizes, buffers.table, context.hardware);
    first.token_of_row = buffers.token_of_row;
    first.out_scales = buffers.hidden_scales;
    first.activation_function = layer.activation;
    first.routing = layer.routing;
    first.early_boxes = kEarlyBoxes;
    GroupedParameters second = plan.second_launch->parameters(plan.second, plan.sizes, buffers.table, context.hardware);
    second.table_is_ready = true;

    gpu::dispatch(layer, buffers, context);
    first_.launch(first, context);
    plan.second_launch->launch(second, context);
    gpu::combine(layer, buffers, context);
  }

 private:
  struct Plan {
    gpu::ExpertBuffers buffers;
    GroupSizes sizes;
    GroupedGemm first;
    GroupedGemm second;
    const GroupedLaunch* second_launch = nullptr;
    double second_us = INFINITY;
  };

  Plan plan_for(const ExpertLayer& layer, const Hardware& hardware, std::byte* workspace = nullptr) const {
    const gpu::ExpertBuffers buffers = gpu::lay_out(layer, first_.cluster_tokens(), workspace);
    Plan plan{buffers,
              {buffers.results.rows, layer.routing.experts, layer.routing.experts == 1},
              gpu::first_gemm(layer, buffers),
              gpu::second_gemm(layer, buffers)};
    for (const GroupedLaunch& second : seconds_) {
      if (second.declines(plan.second, plan.sizes, hardware) != nullptr) continue;
      if (varies_with_batch(second, plan.second.first) != nullptr) continue;
      const double us = second.microseconds(plan.second, plan.sizes, hardware);
      if (us >= plan.second_us) continue;
      plan.second_launch = &second;
      plan.second_us = us;
    }
    return plan;
  }

  GroupedLaunch first_;
  std::vector<GroupedLaunch> seconds_;
};

}  // namespace

void add_kernels(GroupedKernelTable& table) {
  for (const GroupedLaunch& launch : launches_of(Form::kGrouped))
    table.push_back(std::make_unique<GroupedEntry>(launch));
}

void add_kernels(ExpertKernelTable& table) {
  const std::vector<GroupedLaunch> seconds = launches_of(Form::kGrouped);
  for (const GroupedLaunch& first : launches_of(Form::kGated)) {
    table.push_back(std::make_unique<ExpertEntry>(first, seconds));
  }
  add_unsorted_rows(table);
}

}  // namespace gemm8::impl::sm90
