#include "api/grouped_call.hpp"

#include "api/options.hpp"
#include "core/names.hpp"
#include "runtime/plan_file.hpp"

namespace gemm8::impl {

GroupedCall::GroupedCall(const gemm8_grouped_args* args, bool batched, Purpose purpose)
    : args_(size_checked("args", args)), operands_(purpose), device_(read(batched)) {}

gemm8_device GroupedCall::read(bool batched) {
  const NamedStack a = operands_.stack("a", args_.a, kCodes, batched);
  const auto [w, weights] = read_weights(operands_, {"w", "scale_w", "bias"}, args_.w, args_.scale_w, args_.bias, true);
  if (a.type != w.type) {
    fail(GEMM8_BAD_TYPE, "a has type ", name_of(a.type), ", but w has ", name_of(w.type), ": expected the same");
  }
  if (a.cols != w.cols || (batched && a.count != w.count)) {
    fail(GEMM8_BAD_VALUE, a, ", but ", w, ": expected ", batched ? "[B, M, K] and [B, N, K]" : "[M, K] and [E, N, K]");
  }
  const StackedScales scale_a = operands_.stacked_scales("scale_a", args_.scale_a, a);
  if (batched) {
    expect_absent("offsets", is_present(args_.offsets), "the product is batched");
  } else {
    problem_.offsets = operands_.vector("offsets", args_.offsets, only(Type::kInt32));
    if (args_.offsets.sizes[0] != w.count) {
      fail(GEMM8_BAD_VALUE, "offsets is [", args_.offsets.sizes[0], "], but ", w, ": expected [", w.count, "]");
    }
  }
  const NamedStack out = operands_.stack("out", args_.out, kFloats, batched, Access::kWrite);
  if (out.count != a.count || out.rows != a.rows || out.cols != w.rows) {
    fail(GEMM8_BAD_VALUE, out, ", but ", a, " and ", w, ": expected [", batched ? concat(a.count, ", ") : "", a.rows,
         ", ", w.rows, "]");
  }

  GemmProblem& first = problem_.first;
  first.a = a;
  first.scale_a = scale_a;
  first.out = out;
  weights.select(0, first);
  set_options(first, args_.options, w.type, first.block_scaled(), operands_.device());
  problem_.groups = w.count;
  problem_.strides = {.a = batched ? a.stride : 0,
                      .scale_a = scale_a.stride,
                      .out = batched ? out.stride : 0,
                      .w = weights.w_stride,
                      .scale_w = weights.scale_stride,
                      .bias = weights.bias_stride};
  return operands_.device();
}

ChoiceFor<GroupedGemm> GroupedCall::choose() const {
  return select(problem_, table(), device_.hardware, args_.kernel, args_.plan != nullptr ? args_.plan : startup_plan());
}

void GroupedCall::run() {
  const auto choice = choose();
  if (is_empty()) return;
  std::byte* workspace = operands_.workspace(args_.queue, choice.workspace_bytes);
  choice.kernel->launch(problem_, {device_.hardware, args_.queue.stream, workspace});
}

}  // namespace gemm8::impl
