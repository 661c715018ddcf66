#include "cuda/mlp/row.hpp"

#include "cuda/common/operators.hpp"

namespace gemm8::impl::gpu {
namespace {

// The scales of one group of K lie together, which is how a tile of tokens loads them.
Scales scales_for(Parts& parts, const Matrix& codes, Granularity granularity) {
  const int64_t groups = granularity == Granularity::kGroup ? ceil_div(codes.cols, kCell) : 1;
  const int64_t pitch = round_up(codes.rows, 4);
  return {parts.take<float>(pitch * groups), granularity, 1, groups > 1 ? pitch : 0};
}

Product product_of(const ExpertLayer& layer, const Matrix& a, const Scales& scales, const WeightStack& weights,
                   const Matrix& out) {
  Product product;
  product.a = a;
  product.scale_a = scales;
  product.out = out;
  product.constant_weight = layer.constant_weight;
  product.follows_quantizer = true;
  weights.select(0, product);
  product.fast_accum = layer.fast_accum && !product.block_scaled();
  return product;
}

Quantization quantization_of(const Matrix& x, const Matrix& codes, const Scales& scales) {
  Quantization quantization;
  quantization.x = x;
  quantization.codes = codes;
  quantization.scales = scales;
  return quantization;
}

// A launch, and reading two bytes for each that it writes.
double quantizer_us(const Matrix& x, int operands, const Hardware& hardware) {
  return 1.5 + static_cast<double>(x.rows * x.cols * (2 * operands + 1)) / (0.9 * hardware.memory_bytes_per_us);
}

class Unfused final : public MlpRow {
 public:
  using MlpRow::MlpRow;

 private:
  Granularity hidden_granularity(const ExpertLayer& layer) const override {
    return layer.w2.scales.block_scaled() ? Granularity::kGroup : Granularity::kRow;
  }

  const char* declines_gated(const GatedProduct& gated, const Hardware& /*hardware*/) const override {
    return gated.activation == Activation::kSilu ? nullptr : "takes SiLU only";
  }

  double estimate_gated(const GatedProduct& gated, const Hardware& hardware) const override {
    Parts parts(nullptr);
    return estimate_for(plain(gated, parts), hardware) + quantizer_us(gated.first.out, 2, hardware);
  }

  size_t workspace_gated(const GatedProduct& gated, const Hardware& hardware) const override {
    Parts parts(nullptr);
    const Product product = plain(gated, parts);
    return parts.bytes() + workspace_for(product, hardware);
  }

  void launch_gated(const GatedProduct& gated, const Context& context) const override {
    Parts parts(context.workspace);
    const Product product = plain(gated, parts);
    const Context rest{context.hardware, context.stream, context.workspace + parts.bytes()};
    kernel_for(product, context.hardware).launch(product, rest);
    Quantization quantization = quantization_of(product.out, gated.first.out, gated.out_scales);
    quantization.producer = Producer::kSiluMul;
    quantization.x.cols = gated.first.out.cols;
    quantization.up = quantization.x;
    quantization.up.data = advanced(product.out.data, product.out.type, quantization.x.cols);
    quantize(quantization, rest);
  }

  static Product plain(const GatedProduct& gated, Parts& parts) {
    Product product = gated.first;
    product.out = parts.matrix(Type::kBFloat16, product.m(), product.n(), 16);
    return product;
  }
};

}  // namespace

struct MlpRow::Steps {
  Quantization input;  // unless x holds codes
  GatedProduct gated;
  Product second;
  size_t bytes;  // before the kernels' own workspace
};

MlpRow::Steps MlpRow::steps_of(const ExpertLayer& layer, std::byte* workspace) const {
  const Type format = layer.w13.w.type;
  Parts parts(workspace);
  Quantization input = quantization_of(layer.x, layer.x, layer.scale_x);
  input.dynamic = layer.dynamic;
  if (is_float(layer.x.type)) input.codes = parts.matrix(format, layer.tokens(), layer.hidden(), 16);
  if (layer.dynamic) input.scales = scales_for(parts, input.codes, layer.scale_x.granularity);
  const Matrix hidden = parts.matrix(format, layer.tokens(), layer.inner(), kCell);
  const Scales scales = scales_for(parts, hidden, hidden_granularity(layer));
  return {input,
          {product_of(layer, input.codes, input.scales, layer.w13, hidden), scales, layer.activation},
          product_of(layer, hidden, scales, layer.w2, layer.out),
          parts.bytes()};
}

const char* MlpRow::declines(const ExpertLayer& layer, const Hardware& hardware) const {
  if (layer.routing.ids.type != Type::kAbsent) return "is for a gated MLP";
  if (layer.batch_invariant) return "would give other bits than the other kernels";
  return declines_gated(steps_of(layer).gated, hardware);
}

double MlpRow::estimate(const ExpertLayer& layer, const Hardware& hardware) const {
  const Steps steps = steps_of(layer);
  return (is_float(layer.x.type) ? quantizer_us(layer.x, 1, hardware) : 0) + estimate_gated(steps.gated, hardware) +
         estimate_for(steps.second, hardware);
}

size_t MlpRow::workspace_bytes(const ExpertLayer& layer, const Hardware& hardware) const {
  const Steps steps = steps_of(layer);
  return steps.bytes + std::max(workspace_gated(steps.gated, hardware), workspace_for(steps.second, hardware));
}

void MlpRow::launch(const ExpertLayer& layer, const Context& context) const {
  const Steps steps = steps_of(layer, context.workspace);
  const Context rest{context.hardware, context.stream, context.workspace + steps.bytes};
  if (is_float(layer.x.type)) quantize(steps.input, rest);
  launch_gated(steps.gated, rest);
  kernel_for(steps.second, context.hardware).launch(steps.second, rest);
}

void add_unfused_mlp(ExpertKernelTable& table, const KernelTable& products) {
  table.push_back(std::make_unique<Unfused>("cuda.mlp.unfused", products));
}

}  // namespace gemm8::impl::gpu
