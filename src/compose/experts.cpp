// An expert layer from its start: the norm, the router's logits, their top-k, and then a back end's expert kernel.
#include "compose/steps.hpp"

namespace gemm8::impl {
namespace {

class RoutedExperts final : public Around<ExpertLayer> {
 public:
  using Around::Around;

  const char* declines(const ExpertLayer& layer, const Hardware& hardware) const override {
    return inner_.declines(steps_of(layer).experts, hardware);
  }

  bool is_fallback(const ExpertLayer& layer, const Hardware& hardware) const override {
    return layer.is_mlp() || inner_.is_fallback(layer, hardware);
  }

  double estimate(const ExpertLayer& layer, const Hardware& hardware) const override {
    constexpr double kTopKUs = 1.5;
    const Steps steps = steps_of(layer);
    return (layer.norm.is_present() ? quantizer_us(steps.logits.input, hardware) : 0) +
           (steps.top_k.router.is_present() ? kTopKUs : 0) + inner_.estimate(steps.experts, hardware);
  }

  size_t workspace_bytes(const ExpertLayer& layer, const Hardware& hardware) const override {
    const Steps steps = steps_of(layer);
    return steps.bytes + inner_.workspace_bytes(steps.experts, hardware);
  }

  size_t workspace_bound(const ExpertLayer& layer, const Hardware& hardware) const override {
    const Steps steps = steps_of(layer);
    return steps.bytes + inner_.workspace_bound(steps.experts, hardware);
  }

  void launch(const ExpertLayer& layer, const Context& context) const override {
    if (!layer.norm.is_present() && !layer.router.is_present()) return inner_.launch(layer, context);
    const Steps steps = steps_of(layer, context.workspace);
    prepare(steps, context);
    inner_.launch(steps.experts, context.after(steps.bytes));
  }

 private:
  struct Steps {
    RouterLogits logits;
    TopK top_k;
    ExpertLayer experts;
    size_t bytes;  // before the expert kernel's own workspace
  };

  void prepare(const Steps& steps, const Context& context) const {
    if (steps.logits.weight.type != Type::kAbsent) {
      if (backend_.route(steps.logits, steps.top_k, steps.experts, context)) return;
      backend_.router_logits(steps.logits, context);
    } else if (steps.logits.input.norm.is_present()) {
      backend_.quantize(steps.logits.input, context);
    }
    if (steps.top_k.router.is_present()) backend_.top_k(steps.top_k, context);
  }

  Steps steps_of(const ExpertLayer& layer, std::byte* workspace = nullptr) const {
    Parts parts(workspace);
    Steps steps{{input_of(layer), layer.router.weight, layer.router.bias, {}, layer.batch_invariant}, {}, layer, 0};
    Quantization& input = steps.logits.input;
    ExpertLayer& experts = steps.experts;
    if (layer.norm.is_present()) {
      experts.x = input.codes = parts.matrix(layer.codes(), layer.tokens(), layer.hidden(), 16);
      if (layer.dynamic) experts.scale_x = input.scales = parts.scales_by_token(input.codes, input.scales.granularity);
      experts.dynamic = false;
      experts.norm = {};
    }
    Router& router = experts.router;
    if (router.weight.type != Type::kAbsent) {
      if (layer.norm.is_present()) input.normalized = parts.matrix(layer.x.type, layer.tokens(), layer.hidden(), 16);
      router.logits = steps.logits.logits = parts.matrix(Type::kFloat32, layer.tokens(), router.weight.rows, 16);
      router.weight = {};
      router.bias = {};
    }
    if (router.is_present() && !inner_.takes_logits()) {
      experts.routing.ids = parts.matrix(Type::kInt32, layer.tokens(), layer.routing.slots(), 4);
      experts.routing.weights = parts.matrix(Type::kFloat32, layer.tokens(), layer.routing.slots(), 4);
      steps.top_k = {std::exchange(router, {}), experts.routing.ids, experts.routing.weights};
    }
    steps.bytes = parts.bytes();
    return steps;
  }
};

}  // namespace

Quantization input_of(const ExpertLayer& layer) {
  Quantization input;
  input.x = layer.x;
  input.scales = layer.scale_x;
  input.dynamic = layer.dynamic;
  input.prologue = layer.norm.is_present() ? Prologue::kRmsNorm : Prologue::kNone;
  input.norm = layer.norm;
  return input;
}

void add_expert_kernels(ExpertKernelTable& table, const Backend& backend) {
  for (const auto& kernel : backend.expert_kernels())
    table.push_back(std::make_unique<RoutedExperts>(*kernel, backend));
}

}  // namespace gemm8::impl
