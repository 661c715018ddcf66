// Hopper's entries for expert layers whose slots are sorted.
#include <cmath>

#include "cuda/ops/experts/stages.hpp"
#include "cuda/sm90/grouped.hpp"
#include "cuda/sm90/kernels.hpp"

namespace gemm8::impl::sm90 {
namespace {

constexpr int kEarlyBoxes = 512;  // 8 MB, which memory delivers while the table is written and read

// It is named after its first GEMM. The second has tiles as high, and of those kernels takes the fastest.
class ExpertEntry final : public gpu::SortedExperts {
 public:
  ExpertEntry(const Variant& first, const std::vector<Variant>& seconds, const CostModel& costs)
      : SortedExperts(first.name(), {first.cluster_tokens(), first.config.widens()}), first_(first), costs_(costs) {
    std::ranges::copy_if(seconds, std::back_inserter(seconds_), [&](const Variant& second) {
      return second.cluster_tokens() == first.cluster_tokens() && second.config.block_scaled() &&
             second.config.format == first.config.format;
    });
  }

 private:
  const char* declines_gemms(const Gemms& gemms, const Hardware& hardware) const override {
    if (const char* reason = declines_grouped(first_, gemms.first, sizes_of(gemms), hardware)) return reason;
    if (const char* reason = declines_halves(first_.config, gemms.first.first, gemms.layer.activation)) return reason;
    if (best_second(gemms, hardware).variant != nullptr) return nullptr;
    return declines_grouped(seconds_.front(), gemms.second, sizes_of(gemms), hardware);
  }

  double estimate_gemms(const Gemms& gemms, const Hardware& hardware) const override {
    return costs_.experts_of(first_.config.format).sorting_us +
           grouped_microseconds(first_, gemms.first.first, sizes_of(gemms), hardware, costs_) +
           best_second(gemms, hardware).us;
  }

  void launch_gemms(const Gemms& gemms, const Context& context) const override {
    const gpu::ExpertBuffers& buffers = gemms.buffers;
    ExpertParameters first{};
    describe(first, first_, gemms.first, sizes_of(gemms), buffers.table, context.hardware);
    first.hidden = buffers.output;
    first.scale_mask = scale_mask_for(gemms.layer.w13.scales, first.hidden.second_half);
    first.token_of_row = buffers.token_of_row;
    first.routing = gemms.layer.routing;
    first.early_boxes = kEarlyBoxes * (first_.config.widens() ? 2 : 1);
    sm90::launch(first_, first, context);

    const Variant& variant = *best_second(gemms, context.hardware).variant;
    GroupedParameters second{};
    describe(second, variant, gemms.second, sizes_of(gemms), buffers.table, context.hardware);
    second.table_is_ready = true;
    sm90::launch(variant, second, context);
  }

  static GroupSizes sizes_of(const Gemms& gemms) {
    return {gemms.buffers.results.rows, gemms.first.groups, gemms.first.groups == 1};
  }

  struct Second {
    const Variant* variant = nullptr;
    double us = INFINITY;
  };

  Second best_second(const Gemms& gemms, const Hardware& hardware) const {
    Second best;
    for (const Variant& variant : seconds_) {
      if (declines_grouped(variant, gemms.second, sizes_of(gemms), hardware) != nullptr) continue;
      const double us = grouped_microseconds(variant, gemms.second.first, sizes_of(gemms), hardware, costs_);
      if (us < best.us) best = {&variant, us};
    }
    return best;
  }

  Variant first_;
  std::vector<Variant> seconds_;
  const CostModel& costs_;
};

}  // namespace

void add_kernels(ExpertKernelTable& table, const CostModel& costs) {
  const std::vector<Variant> seconds = variants([](const Config& c) { return c.grouped() && !c.activates(); });
  for (const Variant& first : variants([](const Config& c) { return c.grouped() && c.activates(); })) {
    table.push_back(std::make_unique<ExpertEntry>(first, seconds, costs));
  }
  add_unsorted_kernels(table, costs);
}

}  // namespace gemm8::impl::sm90
