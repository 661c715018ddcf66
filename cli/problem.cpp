#include "problem.hpp"

#include <algorithm>

namespace gemm8::cli {
namespace {

// With `count` in front, unless that is zero.
gemm8_tensor stack(int64_t count, gemm8_tensor one) {
  if (count == 0) return one;
  return one.rank == 1 ? tensor(nullptr, one.type, one.device, {count, one.sizes[0]})
                       : tensor(nullptr, one.type, one.device, {count, one.sizes[0], one.sizes[1]});
}

}  // namespace

ProductArgs Problem::args(gemm8_device device) const {
  ProductArgs args;
  args.a = tensor(nullptr, kInputs.at(input), device, {m, k});
  args.w = tensor(nullptr, kInputs.at(input), device, {n, k});
  args.scale_a = gemm8::scales(nullptr, kScales.at(scales).a, args.a);
  args.scale_w = gemm8::scales(nullptr, kScales.at(scales).w, args.w);
  if (bias) args.bias = tensor(nullptr, kOutputs.at(output), device, {n});
  args.out = tensor(nullptr, kOutputs.at(output), device, {m, n});
  args.options = (fast_accum ? GEMM8_FAST_ACCUM : 0) | (constant_weight ? GEMM8_CONSTANT_WEIGHT : 0) |
                 (batch_invariant ? GEMM8_BATCH_INVARIANT : 0);
  args.kernel = kernel.empty() ? nullptr : kernel.c_str();
  return args;
}

GroupedArgs Problem::grouped_args(gemm8_device device) const {
  const ProductArgs one = args(device);
  GroupedArgs all;
  all.a = stack(batch, one.a);
  all.w = stack(batch + groups, one.w);
  all.scale_a = gemm8::scales(nullptr, kScales.at(scales).a, all.a);
  all.scale_w = gemm8::scales(nullptr, kScales.at(scales).w, all.w);
  if (groups > 0) all.offsets = tensor(nullptr, GEMM8_INT32, device, {groups});
  if (bias) all.bias = stack(batch + groups, one.bias);
  all.out = stack(batch, one.out);
  all.options = one.options;
  all.kernel = one.kernel;
  return all;
}

ExpertArgs Problem::layer_args(gemm8_device device) const {
  const ProductArgs one = args(device);
  const auto [cell_x, cell_w] = kScales.at(scales);
  const int64_t first_rows = gated ? 2 * n : n;
  ExpertArgs layer;
  layer.gating = gated ? GEMM8_GATE_HALVES : GEMM8_UNGATED;
  layer.x = layer.out = tensor(nullptr, one.out.type, device, {m, k});
  layer.scale_x = gemm8::scales(nullptr, cell_x, layer.x);
  if (cell_x.rows != GEMM8_WHOLE) layer.scale_x.values = {};  // one scale for all tokens is static
  layer.w13 = stack(experts, tensor(nullptr, one.w.type, device, {first_rows, k}));
  layer.w2 = stack(experts, tensor(nullptr, one.w.type, device, {k, n}));
  layer.scale13 = gemm8::scales(nullptr, cell_w, layer.w13);
  layer.scale2 = gemm8::scales(nullptr, cell_w, layer.w2);
  if (bias) {
    layer.bias13 = stack(experts, tensor(nullptr, one.out.type, device, {first_rows}));
    layer.bias2 = stack(experts, tensor(nullptr, one.out.type, device, {k}));
  }
  if (experts > 0) {
    layer.topk_ids = tensor(nullptr, GEMM8_INT32, device, {m, top_k});
    layer.topk_weights = tensor(nullptr, GEMM8_FLOAT32, device, {m, top_k});
    if (all_experts > experts) layer.expert_map = tensor(nullptr, GEMM8_INT32, device, {all_experts});
  }
  layer.options = one.options;
  layer.kernel = one.kernel;
  return layer;
}

void Problem::check_operator() const {
  if (std::ranges::count(std::initializer_list<bool>{groups > 0, batch > 0, experts > 0, mlp}, true) > 1) {
    throw Error(GEMM8_BAD_VALUE, "--groups, --batch, --experts and --mlp each name an operator: expected one at most");
  }
  if (experts > 0 && top_k > std::max(experts, all_experts)) {
    throw Error(GEMM8_BAD_VALUE,
                "--top-k is " + std::to_string(top_k) + ": expected at most --experts, " + std::to_string(experts));
  }
}

const char* Problem::operator_name() const {
  if (is_layer()) return mlp ? "mlp" : "moe";
  return is_dense() ? "scaled_mm" : batch > 0 ? "batched_mm" : "grouped_mm";
}

int64_t Problem::outputs() const { return std::max<int64_t>(batch, 1) * m * (is_layer() ? k : n); }

double Problem::multiply_adds() const {
  return static_cast<double>(outputs()) * static_cast<double>(is_layer() ? 3 * top_k * n : k);
}

std::optional<Plan> Problem::load_plan() const {
  return plan_path.empty() ? std::nullopt : std::optional(Plan::load(plan_path));
}

std::string Problem::shape() const { return std::to_string(m) + " x " + std::to_string(n) + " x " + std::to_string(k); }

std::string Problem::summary() const {
  std::string kind = mlp ? "a gated MLP, " : "";
  if (groups > 0) kind = std::to_string(groups) + " groups, ";
  if (batch > 0) kind = "a batch of " + std::to_string(batch) + ", ";
  if (experts > 0) kind = std::to_string(top_k) + " of " + std::to_string(experts) + " experts, ";
  return kind + input + " to " + output + ", " + scales + " scales" + (bias ? ", bias" : "") +
         (fast_accum ? ", fast_accum" : "") + (constant_weight ? ", constant_weight" : "") +
         (batch_invariant ? ", batch_invariant" : "");
}

}  // namespace gemm8::cli
