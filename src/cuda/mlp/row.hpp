// A gated MLP on the dense kernels: x is quantized, a first step makes the hidden codes, and a product ends it.
#pragma once

#include "core/experts.hpp"
#include "cuda/common/workspace.hpp"
#include "runtime/selection.hpp"

namespace gemm8::impl::gpu {

// Gives `first.out` the hidden codes, with half as many columns as `first` has channels.
struct GatedProduct {
  Product first;
  Scales out_scales;
  Activation activation;
};

class MlpRow : public ExpertKernel {
 public:
  // `products` is the table of dense kernels, and outlives the row.
  MlpRow(std::string name, const KernelTable& products) : KernelFor(std::move(name)), products_(products) {}

  const char* declines(const ExpertLayer& layer, const Hardware& hardware) const final;
  double estimate(const ExpertLayer& layer, const Hardware& hardware) const final;
  size_t workspace_bytes(const ExpertLayer& layer, const Hardware& hardware) const final;
  void launch(const ExpertLayer& layer, const Context& context) const final;

 protected:
  // The first step. It may have the workspace that it asks for, which must not fall as tokens are added.
  virtual Granularity hidden_granularity(const ExpertLayer& /*layer*/) const { return Granularity::kGroup; }
  virtual const char* declines_gated(const GatedProduct& gated, const Hardware& hardware) const = 0;
  virtual double estimate_gated(const GatedProduct& gated, const Hardware& hardware) const = 0;
  virtual size_t workspace_gated(const GatedProduct& /*gated*/, const Hardware& /*hardware*/) const { return 0; }
  virtual void launch_gated(const GatedProduct& gated, const Context& context) const = 0;

  const Kernel& kernel_for(const Product& product, const Hardware& hardware) const {
    return *select(product, products_, hardware, nullptr, nullptr).kernel;
  }
  // Another library's kernel has no estimate, but where it is the default it is taken to beat all of ours.
  double estimate_for(const Product& product, const Hardware& hardware) const {
    const Kernel& kernel = kernel_for(product, hardware);
    return kernel.is_external() ? 0 : kernel.estimate(product, hardware);
  }
  size_t workspace_for(const Product& product, const Hardware& hardware) const {
    return impl::workspace_bound(product, products_, hardware, false);
  }

 private:
  struct Steps;
  Steps steps_of(const ExpertLayer& layer, std::byte* workspace = nullptr) const;

  const KernelTable& products_;
};

// The row whose first step is a product and then the SiLU quantizer. It runs on every card.
void add_unfused_mlp(ExpertKernelTable& table, const KernelTable& products);

}  // namespace gemm8::impl::gpu
