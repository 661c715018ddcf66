// What the operators that choose among kernels share: their options and norm, the active plan, and the workspace.
#pragma once

#include <string>

#include "active_plan.hpp"
#include "arrays.hpp"

namespace gemm8::python {

template <class Args>
void read_options(Call& call, Args& args) {
  if (call.flag("fast_accum")) args.options |= GEMM8_FAST_ACCUM;
  if (call.flag("constant_weight")) args.options |= GEMM8_CONSTANT_WEIGHT;
  if (call.flag("batch_invariant")) args.options |= GEMM8_BATCH_INVARIANT;
  if (const auto kernel = call.text("kernel")) args.kernel = kernel->data();
}

inline gemm8_norm read_norm(Call& call, const Array& x) {
  const Array weight(call, "norm.weight", kFloats, Presence::kOptional);
  gemm8_norm norm{};
  norm.epsilon = call.number("norm.epsilon").value_or(0);
  norm.offset = call.number("norm.offset").value_or(0);
  const Array residual(call, "residual", kFloats, Presence::kOptional);
  const Array sum(call, "sum", kFloatsOrCodes, Presence::kOptional);
  if (residual && !weight) call.refuse("ValueError", "residual is given without norm: expected both, or only norm");
  expect_one_device(x, {&weight, &residual});
  weight.expect_shape({x.sizes().last(1)});
  residual.expect_shape({x.sizes()});
  norm.weight = weight.vector();
  norm.residual = residual.matrix();
  norm.sum = sum.matrix();
  return norm;
}

template <class Args>
void run(Call& call, Args& args, gemm8_status (*operation)(const Args*),
         gemm8_status (*workspace)(const Args*, size_t*),
         gemm8_status (*tune)(const Args*, gemm8_plan*, gemm8_tuning*)) {
  const ActivePlan active = active_plan();
  args.plan = active.plan.get();
  args.queue = call.queue(args.out.device);
  if (active.tuning && args.kernel == nullptr) call.check(tune(&args, active.plan.get(), nullptr));

  const auto attempt = [&] {
    size_t bytes = 0;
    call.check(workspace(&args, &bytes));
    call.reserve(args.queue, args.out.device, bytes);
    return operation(&args);
  };
  // Between the query and the call, another thread may enter a kernel that needs more.
  const gemm8_status status = attempt();
  call.check(status == GEMM8_SMALL_WORKSPACE ? attempt() : status);
}

// Answers with one name a line.
template <class Args>
void list_candidates(Call& call, Args args, gemm8_status (*visit)(const Args*, gemm8_candidate_visitor, void*)) {
  const ActivePlan active = active_plan();
  args.plan = active.plan.get();
  std::string names;
  const auto collect = [](const gemm8_candidate* candidate, void* lines) {
    if (candidate->declined == nullptr) static_cast<std::string*>(lines)->append(candidate->name).push_back('\n');
  };
  call.check(visit(&args, collect, &names));
  call.answer(names);
}

}  // namespace gemm8::python
