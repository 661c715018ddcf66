#include "cuda/sm90/mlp.hpp"

#include "compose/mlp.hpp"
#include "cuda/sm90/cost.hpp"
#include "cuda/sm90/grouped.hpp"
#include "cuda/sm90/kernels.hpp"

namespace gemm8::impl::sm90 {
namespace {

constexpr double kGateUs = 0.6;  // that a tile's epilogue takes more than a plain one

class Fused final : public gpu::MlpRow {
 public:
  Fused(const Instance& instance, const Variant& variant, const KernelTable& products)
      : MlpRow(name_of(variant) + ".mlp", products), instance_(instance), variant_(variant) {}

 private:
  const char* declines_gated(const gpu::GatedGemm& gated, const Hardware& hardware) const override {
    const GemmProblem& gemm = gated.first;
    if (!gemm.a.has_aligned_rows() || !gemm.w.has_aligned_rows()) return "needs aligned rows";
    if (const char* reason = declines_gated_tile(gemm)) return reason;
    return sm90::declines(variant_, gemm, hardware);
  }

  // As the plain kernel of the same tile, whose results are four times the bytes.
  double estimate_gated(const gpu::GatedGemm& gated, const Hardware& hardware) const override {
    Variant plain = variant_;
    plain.config.form = Form::kDense;
    GemmProblem gemm = gated.first;
    gemm.w.rows = 2 * round_up(gemm.out.cols, kScaleBlock);
    gemm.out = {nullptr, Type::kBFloat16, gemm.m(), gemm.n(), gemm.n(), 1};
    const Schedule schedule = schedule_for(plain, gemm, hardware);
    return microseconds(plain.config, schedule, gemm, hardware, fitted_costs(plain.config.family)) +
           kGateUs * static_cast<double>(ceil_div(units_of(schedule, gemm), schedule.clusters));
  }

  void launch_gated(const gpu::GatedGemm& gated, const Context& context) const override {
    const Schedule schedule = schedule_for(variant_, gated.first, context.hardware);
    sm90::launch(
        instance_,
        GatedParameters{dense_parameters(variant_.config, schedule, gated.first), gated.out_scales, gated.activation},
        context);
  }

  Instance instance_;
  Variant variant_;
};

}  // namespace

void add_fused_mlp(ExpertKernelTable& table, const KernelTable& products) {
  std::vector<Instance> instances;
  add_gated_dense(instances);
  for (const Instance& instance : instances) {
    for (const int multicast : {1, 2}) {
      table.push_back(std::make_unique<Fused>(instance, Variant{instance.config, 1, multicast}, products));
    }
  }
}

}  // namespace gemm8::impl::sm90
