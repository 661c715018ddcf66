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

Granularities cells_of(const Problem& problem) {
  return problem.is_mxfp4() ? Granularities{kGroup, kRow} : kScales.at(problem.scales);
}

// MXFP4 weights reach an operator as gemm8_pack_mxfp4 leaves them.
void pack_sides(gemm8_tensor& w) {
  if (w.type != GEMM8_UINT8) return;
  w = tensor(nullptr, w.type, w.device, {w.sizes[0], (w.sizes[1] + 31) / 32, 33 * w.sizes[2] / 2});
}

// Floats of the result's type. One scale for all tokens is static.
void take_floats(gemm8_type type, gemm8_tensor& x, gemm8_scales& scales) {
  x.type = type;
  if (scales.cell_rows != GEMM8_WHOLE) scales.values = {};
}

gemm8_norm norm_of(const gemm8_tensor& x) {
  alignas(16) static char apart = 0;  // a sum with the residual's pointer would count as written in place
  gemm8_norm norm{tensor(nullptr, x.type, x.device, {x.sizes[1]}), x, x, 1e-6, 0};
  norm.sum.data = &apart;
  return norm;
}

}  // namespace

ProductArgs Problem::args(gemm8_device device) const {
  ProductArgs args;
  args.a = tensor(nullptr, is_mxfp4() ? GEMM8_FLOAT8_E4M3 : kInputs.at(input), device, {m, k});
  args.w = tensor(nullptr, kInputs.at(input), device, {n, k});
  args.scale_a = gemm8::scales(nullptr, cells_of(*this).a, args.a);
  args.scale_w = gemm8::scales(nullptr, cells_of(*this).w, args.w);
  if (bias) args.bias = tensor(nullptr, kOutputs.at(output), device, {n});
  args.out = tensor(nullptr, kOutputs.at(output), device, {m, n});
  if (linear) take_floats(args.out.type, args.a, args.scale_a);
  if (norm) args.norm = norm_of(args.a);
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
  all.scale_a = gemm8::scales(nullptr, cells_of(*this).a, all.a);
  all.scale_w = gemm8::scales(nullptr, cells_of(*this).w, all.w);
  pack_sides(all.w);
  if (groups > 0) all.offsets = tensor(nullptr, GEMM8_INT32, device, {groups});
  if (bias) all.bias = stack(batch + groups, one.bias);
  all.out = stack(batch, one.out);
  all.options = one.options;
  all.kernel = one.kernel;
  return all;
}

ExpertArgs Problem::layer_args(gemm8_device device) const {
  const ProductArgs one = args(device);
  const Cell cell_w = cells_of(*this).w;
  const int64_t first_rows = gated ? 2 * n : n;
  ExpertArgs layer;
  layer.gating = gated ? GEMM8_GATE_HALVES : GEMM8_UNGATED;
  layer.x = one.a;
  layer.scale_x = one.scale_a;
  take_floats(one.out.type, layer.x, layer.scale_x);
  if (norm) layer.norm = norm_of(layer.x);
  layer.out = layer.x;
  layer.w13 = stack(experts, tensor(nullptr, one.w.type, device, {first_rows, k}));
  layer.w2 = stack(experts, tensor(nullptr, one.w.type, device, {k, n}));
  layer.scale13 = gemm8::scales(nullptr, cell_w, layer.w13);
  layer.scale2 = gemm8::scales(nullptr, cell_w, layer.w2);
  pack_sides(layer.w13);
  pack_sides(layer.w2);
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
  if (linear && !is_dense()) throw Error(GEMM8_BAD_VALUE, "--linear names an operator: expected no other");
  if (norm && !linear && !is_layer()) {
    throw Error(GEMM8_BAD_VALUE, "--norm needs float activations: expected --linear, --mlp or --experts");
  }
  if (experts > 0 && top_k > std::max(experts, all_experts)) {
    throw Error(GEMM8_BAD_VALUE,
                "--top-k is " + std::to_string(top_k) + ": expected at most --experts, " + std::to_string(experts));
  }
  if (is_mxfp4() && groups == 0 && experts == 0) {
    throw Error(GEMM8_BAD_VALUE, "--input is mxfp4, which only experts may be: expected --experts or --groups");
  }
  if (is_mxfp4() && (k % kMxfp4Group != 0 || (experts > 0 && n % kMxfp4Group != 0))) {
    throw Error(GEMM8_BAD_VALUE, "the problem is " + shape() + ": with mxfp4, expected " +
                                     (experts > 0 ? "N and K to be multiples" : "K to be a multiple") + " of 32");
  }
}

const char* Problem::operator_name() const {
  if (is_layer()) return mlp ? "mlp" : "moe";
  if (linear) return "linear";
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
  std::string kind = mlp ? "a gated MLP, " : linear ? "a linear layer, " : "";
  if (groups > 0) kind = std::to_string(groups) + " groups, ";
  if (batch > 0) kind = "a batch of " + std::to_string(batch) + ", ";
  if (experts > 0) kind = std::to_string(top_k) + " of " + std::to_string(experts) + " experts, ";
  return kind + input + " to " + output + ", " + scales_name() + " scales" + (bias ? ", bias" : "") +
         (norm ? ", residual and norm" : "") + (fast_accum ? ", fast_accum" : "") +
         (constant_weight ? ", constant_weight" : "") + (batch_invariant ? ", batch_invariant" : "");
}

}  // namespace gemm8::cli
