#include "cuda/mlp/fused.hpp"

#include "cuda/cost/model.hpp"
#include "cuda/experts/sm90/products.hpp"
#include "cuda/mlp/row.hpp"
#include "cuda/sm90/kernels.hpp"

namespace gemm8::impl::sm90 {
namespace {

constexpr double kGateUs = 0.6;  // that a tile's epilogue takes more than a plain one

class Fused final : public gpu::MlpRow {
 public:
  Fused(const Instance& instance, const Variant& variant, const KernelTable& products)
      : MlpRow(name_of(variant) + ".mlp", products), instance_(instance), variant_(variant) {}

 private:
  const char* declines_gated(const gpu::GatedProduct& gated, const Hardware& hardware) const override {
    const Product& product = gated.first;
    if (!product.a.has_aligned_rows() || !product.w.has_aligned_rows()) return "needs aligned rows";
    if (const char* reason = declines_gated_tile(product)) return reason;
    return sm90::declines(variant_, product, hardware);
  }

  // As the plain kernel of the same tile, whose results are four times the bytes.
  double estimate_gated(const gpu::GatedProduct& gated, const Hardware& hardware) const override {
    Variant plain = variant_;
    plain.config.form = Form::kDense;
    Product product = gated.first;
    product.w.rows = 2 * round_up(product.out.cols, kCell);
    product.out = {nullptr, Type::kBFloat16, product.m(), product.n(), product.n(), 1};
    const Schedule schedule = schedule_for(plain, product, hardware);
    return microseconds(plain.config, schedule, product, hardware, fitted_costs(plain.config.family)) +
           kGateUs * static_cast<double>(ceil_div(units_of(schedule, product), schedule.clusters));
  }

  void launch_gated(const gpu::GatedProduct& gated, const Context& context) const override {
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
