#include "problem.hpp"

namespace gemm8::cli {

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

std::optional<Plan> Problem::load_plan() const {
  return plan_path.empty() ? std::nullopt : std::optional(Plan::load(plan_path));
}

std::string Problem::shape() const { return std::to_string(m) + " x " + std::to_string(n) + " x " + std::to_string(k); }

std::string Problem::summary() const {
  return input + " to " + output + ", " + scales + " scales" + (bias ? ", bias" : "") +
         (fast_accum ? ", fast_accum" : "") + (constant_weight ? ", constant_weight" : "") +
         (batch_invariant ? ", batch_invariant" : "");
}

}  // namespace gemm8::cli
